"""Launches one call of attention: the plan, the tile path, and then the row path for the rows that are left."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, new_result
from triton_qsa.core.attention.config import STEP_TOKENS, TileConfig
from triton_qsa.core.attention.paths import page_gap, row_cause
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.combine import combine_kernel
from triton_qsa.kernels.attention.fused import fused_tile_kernel
from triton_qsa.kernels.attention.plan.union import plan_kernel
from triton_qsa.kernels.attention.rows.fused import fused_row_kernel
from triton_qsa.kernels.attention.rows.staged import row_kernel
from triton_qsa.kernels.attention.tile import tile_kernel
from triton_qsa.kernels.attention.tiling import ROW_RUN, ROW_SEGMENT, heads_at_a_time, row_sizes, tiling
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import allocate

_NO_PAGE_TABLE = dict(page_table=None, request_ids=None, positions=None, requests=0, table_width=0, table_stride=0)


def attend(call: AttentionCall, config: TileConfig) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, the LSE, and a flag per (row, KV head) that is set where the tile path served, if it ran."""
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    out, lse = new_result(call.q)
    inputs, selection, done = _inputs(call), _selection(call), None
    with target.launching_on(out.device):
        if _may_tile(call, config):
            done = out.new_empty((len(out), inputs["kv_heads"]), dtype=torch.int32)
            _tile_path(call, config, inputs, selection, out, lse, done)
        _row_path(call, config, inputs, selection, out, lse, done)
    return out, lse, done


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _selection(call: AttentionCall) -> dict[str, Any]:
    """The arguments from which the plan and the row path read each row's selection."""
    selection, indices = call.selection, _dense_rows(call.selection.indices)
    paging: dict[str, Any] = _NO_PAGE_TABLE
    if isinstance(selection, Blocks):
        table = _dense_rows(selection.page_table)
        paging = dict(page_table=table, request_ids=_dense_rows(selection.request_ids),
                      positions=_dense_rows(selection.positions),
                      requests=table.shape[0], table_width=table.shape[1], table_stride=table.stride(0))
    return dict(paging, indices=indices, width=indices.shape[1], index_stride=indices.stride(0),
                pool_slots=call.pool_slots)


def _strides(x: Tensor) -> list[int]:
    """A stride that is never stepped is 0, so that its value compiles nothing new."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _inputs(call: AttentionCall) -> dict[str, Any]:
    """The arguments that both paths' kernels take: the caches, the scale, the head shape, and every stride."""
    (_, q_heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    q = _dense_rows(call.q)
    q_row, q_head, _ = _strides(q)
    k_page, k_slot, k_head, k_dim = _strides(call.k_cache)
    v_page, v_slot, v_head, v_dim = _strides(call.v_cache)
    if page_size == 1:
        k_slot, v_slot = k_page, v_page
    return dict(
        q=q, k_cache=call.k_cache, v_cache=call.v_cache, scale=call.scale, group=q_heads // kv_heads, kv_heads=kv_heads,
        q_row_stride=q_row, q_head_stride=q_head, page_size=page_size, DIM=dim,
        k_page_gap=page_gap(call.k_cache), k_slot_stride=k_slot, k_head_stride=k_head, k_dim_stride=k_dim,
        v_page_gap=page_gap(call.v_cache), v_slot_stride=v_slot, v_head_stride=v_head, v_dim_stride=v_dim,
    )


def _may_tile(call: AttentionCall, config: TileConfig) -> bool:
    q, k_cache, v_cache, selection, scale = call[:5]
    block_size = selection.block_size if isinstance(selection, Blocks) else None
    group = q.shape[1] // k_cache.shape[2]
    return config.queries > 0 and not row_cause(k_cache, v_cache, group, selection.width, block_size, scale)


def _from_row(start: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a later chunk of the rows."""
    by_row = "q", "out", "lse", "done", "indices", "request_ids", "positions"
    return {name: x[start:] if name in by_row and x is not None else x for name, x in arguments.items()}


def _tile_path(
    call: AttentionCall, config: TileConfig, inputs: dict[str, Any], selection: dict[str, Any],
    out: Tensor, lse: Tensor, done: Tensor,
) -> None:
    q, group, kv_heads, page_size = call.q, inputs["group"], inputs["kv_heads"], inputs["page_size"]
    (rows, _, dim), cores = q.shape, target.cores(q.device)
    sizes = tiling(config, rows, group, kv_heads, dim, q.dtype, call.selection.width // BLOCK_SIZE, cores)
    plan, workspace, parts = allocate(sizes.plan, q), allocate(sizes.workspace, q), allocate(sizes.parts, q)
    planning = dict(
        plan, **selection, done=done, tile_rows=sizes.queries, kv_heads=kv_heads, capacity=plan["entries"].shape[1],
        max_share=sizes.max_share, max_context=0.0 if page_size % STEP_TOKENS else config.max_context,
        page_size=page_size, LANES=sizes.lanes, BLOCKS=sizes.blocks, **target.VECTOR_OPTIONS,
    )
    tiles = dict(
        inputs, **_results(out, lse, done, parts), entries=plan["entries"], members=plan["members"],
        lengths=plan["lengths"], tile_rows=sizes.queries, segments=sizes.segments, splits=sizes.splits,
        ROWS=sizes.rows, LANES=sizes.lanes, SEGMENT=config.segment,
    )

    planners = min(cores * target.VECTOR_PROGRAMS_PER_CORE, len(plan["codes"]))
    chunk_rows = sizes.chunk_tiles * sizes.queries
    for start in range(0, rows, chunk_rows):
        count = min(chunk_rows, rows - start)
        own_planning, own_tiles = (_from_row(start, own) if start else own for own in (planning, tiles))
        launch(plan_kernel, planners, rows=count, **own_planning)
        if config.staged:
            launch(tile_kernel, sizes.programs, rows=count, **own_tiles, **workspace, paged=plan["paged"],
                   HEADS=sizes.heads, **target.TILE_OPTIONS | config.options)
        else:
            launch(fused_tile_kernel, ceil(count / sizes.queries) * kv_heads * sizes.splits, rows=count, **own_tiles,
                   **{"num_warps": sizes.rows // 16, "num_stages": 2} | config.options)
    if parts:
        _combine(inputs, out, lse, parts, done=done, scale=call.scale, lengths=plan["lengths"],
                 tile_rows=sizes.queries, SEGMENT=config.segment)


def _row_path(
    call: AttentionCall, config: TileConfig, inputs: dict[str, Any], selection: dict[str, Any],
    out: Tensor, lse: Tensor, done: Tensor | None,
) -> None:
    (rows, q_heads, dim), cores = out.shape, target.cores(out.device)
    sizes = row_sizes(config.staged, rows, q_heads, inputs["kv_heads"], dim, out.dtype, call.selection.width,
                      cores * target.ROW_PROGRAMS_PER_CORE, not config.queries and not call.batch_invariant)
    parts = allocate(sizes.parts, out)
    block_size = call.selection.block_size if isinstance(call.selection, Blocks) else 0
    arguments = dict(inputs, **selection, **_results(out, lse, done, parts), rows=rows, splits=sizes.splits,
                     share=sizes.share, block_size=block_size, table_page_size=inputs["page_size"], run=ROW_RUN)
    if done is None:  # Flags that are never read save compiling another kernel.
        arguments.update(done=lse.view(torch.int32), run=1)
    if config.staged:
        launch(row_kernel, sizes.programs, **arguments, **allocate(sizes.workspace, out), SEGMENT=ROW_SEGMENT,
               **target.TILE_OPTIONS)
    else:
        launch(fused_row_kernel, sizes.programs, **arguments, **target.ROW_OPTIONS)
    if parts:
        _combine(inputs, out, lse, parts, done=None, scale=1.0, lengths=None, tile_rows=0, SEGMENT=0)


def _results(out: Tensor, lse: Tensor, done: Tensor | None, parts: dict[str, Tensor]) -> dict[str, Any]:
    """Where a kernel writes. If its jobs are split, `combine_kernel` writes the result."""
    if parts:
        return dict(out=parts["accs"], lse=parts["row_maxes"], row_sums=parts["row_sums"], done=None)
    return dict(out=out, lse=lse, row_sums=None, done=done)


def _combine(inputs: dict[str, Any], out: Tensor, lse: Tensor, parts: dict[str, Tensor], **own: Any) -> None:
    (splits, rows, _, dim), group, kv_heads = parts["accs"].shape, inputs["group"], inputs["kv_heads"]
    launch(combine_kernel, min(target.cores(out.device) * target.VECTOR_PROGRAMS_PER_CORE, rows * kv_heads),
           out=out, lse=lse, **parts, rows=rows, group=group, kv_heads=kv_heads, splits=splits,
           HEADS=heads_at_a_time(group), DIM=dim, **own, **target.VECTOR_OPTIONS)
