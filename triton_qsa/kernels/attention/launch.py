"""Launches one call of attention: the plan, the tile path, and then the row path for the rows that are left."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, new_result
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.paths import page_gap, row_cause
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.combine import combine_kernel
from triton_qsa.kernels.attention.fused import fused_tile_kernel
from triton_qsa.kernels.attention.plan.launch import make_plan, prepare
from triton_qsa.kernels.attention.row import row_kernel
from triton_qsa.kernels.attention.tile import tile_kernel
from triton_qsa.kernels.attention.tiling import tiling
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import allocate

_NO_PAGE_TABLE = dict(page_table=None, request_ids=None, positions=None,
                      block_size=0, requests=0, table_width=0, table_stride=0, table_page_size=0)


def attend(call: AttentionCall, config: TileConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and a flag per (row, KV head) that is set where the tile path served."""
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    out, lse = new_result(call.q)
    done = out.new_empty((len(out), call.k_cache.shape[2]), dtype=torch.int32)
    with target.launching_on(out.device):
        call = prepare(call, done)
        inputs = _inputs(call)
        if _may_tile(call, config):
            _tile_path(call, config, inputs, out, lse, done)
        _row_path(call, inputs, out, lse, done)
    return out, lse, done


def _strides(x: Tensor) -> list[int]:
    """A stride that is never stepped is 0, so that its value compiles nothing new."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _inputs(call: AttentionCall) -> dict[str, Any]:
    """The arguments that both paths' kernels take: the caches, the scale, the head shape, and every stride."""
    (_, q_heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    q_row, q_head, _ = _strides(call.q)
    k_page, k_slot, k_head, k_dim = _strides(call.k_cache)
    v_page, v_slot, v_head, v_dim = _strides(call.v_cache)
    if page_size == 1:
        k_slot, v_slot = k_page, v_page
    return dict(
        k_cache=call.k_cache, v_cache=call.v_cache, scale=call.scale, group=q_heads // kv_heads, kv_heads=kv_heads,
        q_row_stride=q_row, q_head_stride=q_head, page_size=page_size, DIM=dim,
        k_page_gap=page_gap(call.k_cache), k_slot_stride=k_slot, k_head_stride=k_head, k_dim_stride=k_dim,
        v_page_gap=page_gap(call.v_cache), v_slot_stride=v_slot, v_head_stride=v_head, v_dim_stride=v_dim,
    )


def _may_tile(call: AttentionCall, config: TileConfig) -> bool:
    q, k_cache, v_cache, selection, scale = call[:5]
    block_size = selection.block_size if isinstance(selection, Blocks) else None
    group = q.shape[1] // k_cache.shape[2]
    return config.queries > 0 and not row_cause(k_cache, v_cache, group, selection.width, block_size, scale)


def _tile_path(
    call: AttentionCall, config: TileConfig, inputs: dict[str, Any], out: Tensor, lse: Tensor, done: Tensor
) -> None:
    q, group, kv_heads = call.q, inputs["group"], inputs["kv_heads"]
    (rows, _, dim), cores = q.shape, target.cores(q.device)
    sizes = tiling(config, rows, group, kv_heads, dim, q.dtype, call.selection.width // BLOCK_SIZE, cores)
    plan, workspace, parts = allocate(sizes.plan, q), allocate(sizes.workspace, q), allocate(sizes.parts, q)

    chunk_rows = sizes.chunk_tiles * sizes.queries
    for start in range(0, rows, chunk_rows):
        count = min(chunk_rows, rows - start)
        make_plan(call, config, sizes, slice(start, start + count), plan)
        results: dict[str, Any]
        if parts:  # Unions are split. Then there is one chunk, and `combine_kernel` writes the result.
            results = dict(out=parts["accs"], lse=parts["row_maxes"], row_sums=parts["row_sums"], done=None)
        else:
            results = dict(out=out[start:], lse=lse[start:], row_sums=None, done=done[start:])
        tiles = dict(
            q=q[start:], entries=plan["entries"], members=plan["members"], lengths=plan["lengths"],
            rows=count, tile_rows=sizes.queries, segments=sizes.segments, splits=sizes.splits,
            ROWS=sizes.rows, LANES=sizes.lanes, SEGMENT=config.segment,
        )
        if config.staged:
            launch(tile_kernel, sizes.programs, **results, **inputs, **tiles, paged=plan["paged"], HEADS=sizes.heads,
                   **workspace, old_stats=workspace["stats"], old_acc=workspace["acc"],
                   **target.TILE_OPTIONS | config.options)
        else:
            launch(fused_tile_kernel, ceil(count / sizes.queries) * kv_heads * sizes.splits, **results, **inputs,
                   **tiles, **{"num_warps": sizes.rows // 16, "num_stages": 2} | config.options)

    if parts:
        launch(combine_kernel, min(cores * target.VECTOR_PROGRAMS_PER_CORE, rows * kv_heads),
               out=out, lse=lse, done=done, **parts, lengths=plan["lengths"], scale=call.scale,
               rows=rows, tile_rows=sizes.queries, group=group, kv_heads=kv_heads, splits=sizes.splits,
               HEADS=sizes.heads, SEGMENT=config.segment, DIM=dim, **target.VECTOR_OPTIONS)


def _row_path(call: AttentionCall, inputs: dict[str, Any], out: Tensor, lse: Tensor, done: Tensor) -> None:
    selection, indices = call.selection, call.selection.indices
    paging: dict[str, Any] = _NO_PAGE_TABLE
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = dict(page_table=table, request_ids=selection.request_ids, positions=selection.positions,
                      block_size=selection.block_size, requests=table.shape[0], table_width=table.shape[1],
                      table_stride=table.stride(0), table_page_size=inputs["page_size"])
    launch(row_kernel, min(target.cores(out.device) * target.ROW_PROGRAMS_PER_CORE, done.numel()),
           out=out, lse=lse, done=done, q=call.q, **inputs, pool_slots=call.pool_slots,
           indices=indices, rows=indices.shape[0], width=indices.shape[1], index_stride=indices.stride(0),
           **paging, **target.ROW_OPTIONS)
