"""Allocates scratch and launches the kernels: the plan, the tile path, then the row path for what is left."""

from math import ceil

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, new_result
from triton_qsa.core.attention.config import STEP_TOKENS, TileConfig
from triton_qsa.core.attention.paths import page_gap, row_cause
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.combine import combine_kernel
from triton_qsa.kernels.attention.fused import fused_tile_kernel
from triton_qsa.kernels.attention.plan.prepare import prepare_kernel
from triton_qsa.kernels.attention.plan.sort import sort_blocks_kernel, sort_slots_kernel
from triton_qsa.kernels.attention.plan.union import union_kernel
from triton_qsa.kernels.attention.row import row_kernel
from triton_qsa.kernels.attention.tile import tile_kernel
from triton_qsa.kernels.attention.tiling import Plan, Tiling, tiling
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.indexing import SPAN


def attend(call: AttentionCall, config: TileConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and a flag per (row, KV head) that is set where the tile path served."""
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    out, lse = new_result(call.q)
    done = out.new_empty((len(out), call.k_cache.shape[2]), dtype=torch.int32)
    with target.launching_on(out.device):
        call = _prepare(call, done)
        if _may_tile(call, config):
            _tile_path(call, config, out, lse, done)
        _row_path(call, out, lse, done)
    return out, lse, done


def _prepare(call: AttentionCall, done: Tensor) -> AttentionCall:
    """Clears `done`, and returns the call with dense rows, and with int32 requests and positions."""
    selection = call.selection._replace(indices=_dense_rows(call.selection.indices))
    per_row: list[Tensor | None] = [None] * 4
    if isinstance(selection, Blocks):
        requests, positions = done.new_empty(len(done)), done.new_empty(len(done))
        per_row = [requests, positions, _dense_rows(selection.request_ids), _dense_rows(selection.positions)]
        table = _dense_rows(selection.page_table)
        selection = selection._replace(page_table=table, request_ids=requests, positions=positions)
    programs = min(ceil(done.numel() / SPAN.value), target.cores(done.device))
    prepare_kernel[(programs,)](done, *done.shape, *per_row, **target.VECTOR_OPTIONS)
    return call._replace(q=_dense_rows(call.q), selection=selection)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _strides(x: Tensor) -> list[int]:
    """A stride that is never stepped is 0, so that its value compiles nothing new."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _cache_strides(cache: Tensor) -> tuple[int, int, int, int]:
    """The gap between pages, and the strides of a slot, a head and an element."""
    page, slot, head, element = _strides(cache)
    return page_gap(cache), page if cache.shape[1] == 1 else slot, head, element


def _addressing(call: AttentionCall) -> tuple[int, ...]:
    """The last arguments of both attention kernels."""
    q, k_cache, v_cache = call[:3]
    return *_strides(q)[:2], k_cache.shape[1], *_cache_strides(k_cache), *_cache_strides(v_cache)


def _may_tile(call: AttentionCall, config: TileConfig) -> bool:
    q, k_cache, v_cache, selection, scale = call[:5]
    block_size = selection.block_size if isinstance(selection, Blocks) else None
    group = q.shape[1] // k_cache.shape[2]
    return config.queries > 0 and not row_cause(k_cache, v_cache, group, selection.width, block_size, scale)


def _tile_path(call: AttentionCall, config: TileConfig, out: Tensor, lse: Tensor, done: Tensor) -> None:
    q = call.q
    rows, q_heads, dim = q.shape
    kv_heads = call.k_cache.shape[2]
    group, cores = q_heads // kv_heads, target.cores(q.device)
    sizes = tiling(config, rows, group, kv_heads, dim, q.dtype, call.selection.width // BLOCK_SIZE, cores)
    plan = Plan(*(q.new_empty(shape, dtype=dtype) for shape, dtype in sizes.plan))
    scratch = [q.new_empty(shape, dtype=dtype) for shape, dtype in sizes.pipeline]
    accs = row_maxes = row_sums = None
    if sizes.splits > 1:  # Then there is one chunk.
        accs, row_maxes, row_sums = (lse.new_empty(sizes.splits * rows, q_heads, *rest) for rest in ([dim], [], []))

    shape = sizes.queries, group, kv_heads
    step = sizes.chunk_tiles * sizes.queries
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        _plan(call, config, sizes, chunk, plan)
        count = chunk.stop - start
        whole = out[start:], lse[start:], done[start:], None
        results = whole if row_sums is None else (accs, row_maxes, None, row_sums)
        tensors = *results, q[start:], call.k_cache, call.v_cache, plan.entries, plan.members, plan.lengths
        scalars = call.scale, count, *shape, sizes.segments, sizes.splits, *_addressing(call)
        tile = {"ROWS": sizes.rows, "LANES": sizes.lanes, "SEGMENT": config.segment, "DIM": dim}
        if config.staged:
            tile_kernel[(sizes.programs,)](
                *tensors, plan.paged, *scratch, *scratch[-2:], *scalars, HEADS=sizes.heads, **tile,
                **target.TILE_OPTIONS | config.options,
            )
        else:
            jobs = ceil(count / sizes.queries) * kv_heads * sizes.splits
            options = {"num_warps": sizes.rows // 16, "num_stages": 2} | config.options
            fused_tile_kernel[(jobs,)](*tensors, *scalars, **tile, **options)

    if row_sums is not None:
        combine_kernel[(min(cores * target.VECTOR_PROGRAMS_PER_CORE, rows * kv_heads),)](
            out, lse, done, accs, row_maxes, row_sums, plan.lengths, call.scale, rows, *shape, sizes.splits,
            HEADS=sizes.heads, SEGMENT=config.segment, DIM=dim, **target.VECTOR_OPTIONS,
        )


def _plan(call: AttentionCall, config: TileConfig, sizes: Tiling, chunk: slice, plan: Plan) -> None:
    selection = call.selection
    indices = selection.indices[chunk]
    rows, width = indices.shape
    programs = target.cores(indices.device) * target.VECTOR_PROGRAMS_PER_CORE
    options = {"BLOCKS": sizes.blocks, **target.VECTOR_OPTIONS}
    per_row = plan.codes, plan.counts, plan.tails
    pages, page_size = call.k_cache.shape[:2]
    paging: tuple[Tensor | int | None, ...] = None, None, None, 0, 0, 0, 0
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = (selection.positions[chunk], selection.request_ids[chunk], table, table.stride(0), table.shape[1],
                  page_size.bit_length() - 1, pages)
        sort_blocks_kernel[(min(programs, rows),)](
            *per_row, indices, rows, width, indices.stride(0), len(table), *paging, **options
        )
    else:
        sort_slots_kernel[(min(programs, rows),)](
            *per_row, indices, rows, width, indices.stride(0), call.pool_slots, **options
        )
    max_context = config.max_context if page_size >= STEP_TOKENS else 0.0
    union_kernel[(min(programs, sizes.chunk_tiles),)](
        *plan, rows, sizes.queries, plan.entries.shape[1], sizes.max_share, max_context, *paging,
        LANES=sizes.lanes, **options,
    )


def _row_path(call: AttentionCall, out: Tensor, lse: Tensor, done: Tensor) -> None:
    q, selection = call.q, call.selection
    rows, q_heads, dim = q.shape
    kv_heads = call.k_cache.shape[2]
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = (table, selection.request_ids, selection.positions, selection.block_size,
                  *table.shape, table.stride(0), call.k_cache.shape[1])
    else:
        paging = None, None, None, 0, 0, 0, 0, 0
    row_kernel[(min(target.cores(q.device) * target.ROW_PROGRAMS_PER_CORE, rows * kv_heads),)](
        out, lse, done, q, call.k_cache, call.v_cache, selection.indices, call.scale,
        rows, q_heads // kv_heads, kv_heads, selection.indices.shape[1], selection.indices.stride(0),
        call.pool_slots, *paging, *_addressing(call), DIM=dim, **target.ROW_OPTIONS,
    )
