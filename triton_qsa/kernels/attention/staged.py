"""Launches the kernels for Ascend, whose stages pass their results to each other through a workspace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks
from triton_qsa.core.attention.config import STEP_TOKENS, TileConfig
from triton_qsa.core.attention.op import rows_per_request
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.arguments import Arguments, from_row, inputs_of, selection_of
from triton_qsa.kernels.attention.combine import combine_kernel
from triton_qsa.kernels.attention.plan.union import plan_kernel
from triton_qsa.kernels.attention.rows.staged import row_kernel
from triton_qsa.kernels.attention.tile import tile_kernel
from triton_qsa.kernels.attention.tiling import (
    FORWARD,
    ROW_RUN,
    Pipeline,
    Tiling,
    heads_at_a_time,
    row_sizes,
    tiling,
)
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import allocate


def sizes_of(call: AttentionCall, config: TileConfig, cores: int, pipeline: Pipeline) -> Tiling:
    """In verify, each request gets a tile of its own. A tile that ends inside a request gathers its blocks again."""
    (rows, q_heads, dim), kv_heads, selection = call.q.shape, call.k_cache.shape[2], call.selection
    each = rows_per_request(rows, len(selection.page_table)) if isinstance(selection, Blocks) else None
    return tiling(config, rows, q_heads // kv_heads, kv_heads, dim, call.q.dtype, selection.width // BLOCK_SIZE,
                  cores, pipeline, each if each and each > 1 else config.queries)


def planned_chunks(
    call: AttentionCall, config: TileConfig, cores: int, sizes: Tiling, done: Tensor
) -> Iterator[tuple[int, Arguments]]:
    """Plans each chunk of the rows in turn. Yields its first row, and what a pipeline's kernel takes of its plan."""
    (rows, kv_heads), plan, page_size = done.shape, allocate(sizes.plan, done), inputs_of(call)["page_size"]
    planning = dict(
        plan, **selection_of(call), done=done, tile_rows=sizes.queries, kv_heads=kv_heads, page_size=page_size,
        capacity=plan["entries"].shape[1], max_context=0.0 if page_size % STEP_TOKENS else config.max_context,
        max_share=sizes.max_share, dense=sizes.dense, LANES=sizes.lanes, BLOCKS=sizes.blocks, **target.VECTOR_OPTIONS,
    )
    planners = min(cores * target.VECTOR_PROGRAMS_PER_CORE, len(plan["codes"]))
    chunk_rows = sizes.chunk_tiles * sizes.queries
    for start in range(0, rows, chunk_rows):
        count = min(chunk_rows, rows - start)
        launch(plan_kernel, planners, rows=count, **from_row(start, planning))
        yield start, dict(entries=plan["entries"], members=plan["members"], lengths=plan["lengths"],
                          paged=plan["paged"], rows=count, tile_rows=sizes.queries, segments=sizes.segments,
                          ROWS=sizes.rows, LANES=sizes.lanes, HEADS=sizes.heads)


def tile_path(call: AttentionCall, config: TileConfig, cores: int, out: Tensor, lse: Tensor, done: Tensor) -> None:
    inputs, sizes = inputs_of(call), sizes_of(call, config, cores, FORWARD)
    workspace, parts = allocate(sizes.workspace, out), allocate(sizes.parts, out)
    tiles = inputs | _results(out, lse, done, parts)
    for start, plan in planned_chunks(call, config, cores, sizes, done):
        launch(tile_kernel, sizes.programs, **from_row(start, tiles), **plan, **workspace, splits=sizes.splits,
               SEGMENT=config.segment, **target.TILE_OPTIONS | config.options)
    if parts:
        _combine(inputs, cores, out, lse, parts, done=done, scale=call.scale, lengths=plan["lengths"],
                 tile_rows=sizes.queries, SEGMENT=config.segment)


def row_path(
    call: AttentionCall, config: TileConfig, cores: int, out: Tensor, lse: Tensor, done: Tensor | None
) -> None:
    (rows, q_heads, dim), inputs = out.shape, inputs_of(call)
    sizes = row_sizes(rows, q_heads, inputs["kv_heads"], dim, out.dtype, call.selection.width, cores,
                      target.VECTOR_CORES.value, not config.queries and not call.batch_invariant)
    parts = allocate(sizes.parts, out)
    block_size = call.selection.block_size if isinstance(call.selection, Blocks) else 0
    arguments = dict(inputs, **selection_of(call), **_results(out, lse, done, parts), rows=rows, splits=sizes.splits,
                     share=sizes.share, block_size=block_size, table_page_size=inputs["page_size"], run=ROW_RUN)
    if done is None:  # Flags that are never read save compiling another kernel.
        arguments.update(done=lse.view(torch.int32), run=1)
    launch(row_kernel, sizes.programs, **arguments, **allocate(sizes.workspace, out), SEGMENT=sizes.segment,
           **target.TILE_OPTIONS)
    if parts:
        _combine(inputs, cores, out, lse, parts, done=None, scale=1.0, lengths=None, tile_rows=0, SEGMENT=0)


def _results(out: Tensor, lse: Tensor, done: Tensor | None, parts: dict[str, Tensor]) -> Arguments:
    """Where a kernel writes. If its jobs are split, `combine_kernel` writes the result."""
    if parts:
        return dict(out=parts["accs"], lse=parts["row_maxes"], row_sums=parts["row_sums"], done=None)
    return dict(out=out, lse=lse, row_sums=None, done=done)


def _combine(inputs: Arguments, cores: int, out: Tensor, lse: Tensor, parts: dict[str, Tensor], **own: Any) -> None:
    (splits, rows, _, dim), group, kv_heads = parts["accs"].shape, inputs["group"], inputs["kv_heads"]
    launch(combine_kernel, min(cores * target.VECTOR_PROGRAMS_PER_CORE, rows * kv_heads),
           out=out, lse=lse, **parts, rows=rows, group=group, kv_heads=kv_heads, splits=splits,
           HEADS=heads_at_a_time(group), DIM=dim, **own, **target.VECTOR_OPTIONS)
