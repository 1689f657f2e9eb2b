"""Allocates scratch and launches the kernels: keys, union, tile path, then the row path for what is left."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from triton_qsa.kernels import target
from triton_qsa.kernels.config import MAX_INDEX, TileConfig
from triton_qsa.kernels.keys import KEY_PADDING, block_keys_kernel, slot_keys_kernel
from triton_qsa.kernels.row import row_kernel
from triton_qsa.kernels.tile import tile_kernel
from triton_qsa.kernels.union import union_kernel
from triton_qsa.problem import Blocks, Problem, TokenSlots

# Scratch stays under 128 MiB: these two, and the few MiB that Ascend's compiler adds for the row path.
PIPELINE_BYTES = 60 * 2**20
PLAN_BYTES = 60 * 2**20

SORT_SIZES = (512, 1024, 2048)  # Blocks in a row. Wider rows take the row path.
MAX_ENTRIES_PER_ROW = 1280  # Caps a union, so that 8,192 of the widest rows are planned in three chunks.
MIN_SCALE = 1e-20  # Masks are added before scaling, and must outweigh any score after it.


@dataclass(frozen=True)
class Pool:
    """How the kernels address the caches. A stride that is never stepped is 0, so that it compiles nothing new."""

    page_size: int
    strides: tuple[int, ...]  # Page, slot, head and dim, for K and then V.

    @classmethod
    def of(cls, k_cache: Tensor, v_cache: Tensor) -> "Pool":
        pages, page_size = k_cache.shape[:2]
        k, v = _strides(k_cache), _strides(v_cache)
        if page_size == 1:
            return cls(pages, (0, k[0], *k[2:], 0, v[0], *v[2:]))
        if pages == 1 or (k[0] == page_size * k[1] and v[0] == page_size * v[1]):
            return cls(pages * page_size, (0, *k[1:], 0, *v[1:]))
        return cls(page_size, (*k, *v))


def attend(problem: Problem, config: TileConfig) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and a flag per (row, KV head) that is set where the tile path served."""
    selection = problem.selection
    selection = type(selection)(*(_dense_rows(x) if isinstance(x, Tensor) else x for x in selection))  # type: ignore[arg-type]
    problem = problem._replace(q=_dense_rows(problem.q), selection=selection)
    pool = Pool.of(problem.k_cache, problem.v_cache)
    out, lse = problem.new_result()
    done = out.new_zeros((len(out), problem.k_cache.shape[2]), dtype=torch.int32)
    with target.launching_on(out.device):
        if _may_tile(problem, pool, config):
            _tile_path(problem, pool, config, out, lse, done)
        _row_path(problem, pool, out, lse, done)
    return out, lse, done


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _strides(x: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _blocks_per_row(selection: TokenSlots | Blocks) -> int:
    return selection.width // 4


def _may_tile(problem: Problem, pool: Pool, config: TileConfig) -> bool:
    """Whether the call has neighbours, and blocks of four tokens that lie evenly spaced in the pool."""
    selection, page_size = problem.selection, problem.k_cache.shape[1]
    if isinstance(selection, Blocks) and (selection.block_size != 4 or page_size < 4 or page_size.bit_count() > 1):
        return False
    return (
        min(len(problem.q), config.queries) > 1
        and _blocks_per_row(selection) <= SORT_SIZES[-1]
        and (pool.page_size % 4 == 0 or pool.page_size == problem.pool_slots)
        and problem.scale >= MIN_SCALE
    )


def _tile_path(problem: Problem, pool: Pool, config: TileConfig, out: Tensor, lse: Tensor, done: Tensor) -> None:
    q, selection = problem.q, problem.selection
    rows, q_heads, dim = q.shape
    kv_heads = problem.k_cache.shape[2]
    group = q_heads // kv_heads
    tile_rows = max(next_power_of_2(config.queries * group), 64)
    lanes = max(next_power_of_2(config.queries), 16)

    blocks = _blocks_per_row(selection)
    sort_size = next(size for size in SORT_SIZES if size >= blocks)
    key_stride = sort_size + KEY_PADDING.value
    entries_per_row = min((blocks + 1) * config.max_share, MAX_ENTRIES_PER_ROW)
    segments = cdiv(int(config.queries * entries_per_row) + 1, config.segment // 4)
    capacity = segments * config.segment // 4
    tiles = min(cdiv(rows, config.queries), PLAN_BYTES // (8 * capacity + 4 * config.queries * (key_stride + 1) + 4))
    chunk_rows = tiles * config.queries
    keys, counts, entries, members, lengths = (
        q.new_empty(size, dtype=torch.int32)
        for size in (chunk_rows * key_stride, chunk_rows, tiles * capacity, tiles * capacity, tiles)
    )

    layout = _pipeline_layout(q.dtype, tile_rows, lanes, config.segment, dim)
    cores = target.cores(q.device)
    plan_programs = cores * target.PLAN_PROGRAMS_PER_CORE
    program_bytes = sum(prod(shape) * dtype.itemsize for shape, dtype in layout)
    programs = min(cores, tiles * kv_heads, PIPELINE_BYTES // program_bytes)
    scratch = [q.new_empty((programs, *shape), dtype=dtype) for shape, dtype in layout]

    for start in range(0, rows, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        count = min(chunk_rows, rows - start)
        indices = selection.indices[chunk]
        if isinstance(selection, Blocks):
            table, requests, page_size = selection.page_table, selection.request_ids[chunk], problem.k_cache.shape[1]
            block_keys_kernel[(min(plan_programs, count),)](
                keys, counts, indices, requests, selection.positions[chunk], count, blocks, indices.stride(0),
                len(table), min(table.shape[1] * page_size, MAX_INDEX), BLOCKS=sort_size, **target.PLAN_OPTIONS,
            )
            paging = requests, table, table.stride(0), table.shape[1], page_size.bit_length() - 1, len(problem.k_cache)
        else:
            slot_keys_kernel[(min(plan_programs, count),)](
                keys, counts, indices, count, selection.width, indices.stride(0), problem.pool_slots,
                BLOCKS=sort_size, **target.PLAN_OPTIONS,
            )
            paging = None, None, 0, 0, 0, 0  # type: ignore[assignment]
        union_kernel[(min(plan_programs, tiles),)](
            entries, members, lengths, keys, counts, count, config.queries, key_stride, capacity, config.max_share,
            *paging, LANES=lanes, **target.PLAN_OPTIONS,
        )
        tile_kernel[(programs,)](
            out[chunk], lse[chunk], done[chunk], q[chunk], problem.k_cache, problem.v_cache,
            entries, members, lengths, *scratch, problem.scale, count, config.queries, group, kv_heads, segments,
            *_strides(q)[:2], pool.page_size, *pool.strides,
            ROWS=tile_rows, LANES=lanes, HEADS=min(max(next_power_of_2(group), 2), 16), SEGMENT=config.segment,
            DIM=dim, **target.TILE_OPTIONS,
        )


def _pipeline_layout(
    dtype: torch.dtype, rows: int, lanes: int, segment: int, dim: int
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """One program's scratch, in the order of the tile kernel's arguments. The first size counts banks."""
    return [
        ((2, rows, dim), dtype),  # packed_q
        ((2, segment, dim), dtype),  # packed_k
        ((2, segment, dim), dtype),  # packed_v
        ((1, rows, lanes), torch.bfloat16),  # one_hot
        ((2, lanes, segment), torch.bfloat16),  # bias
        ((2, rows, segment), torch.float32),  # scores
        ((2, rows, segment), dtype),  # weights
        ((4, 3, rows), torch.float32),  # stats
        ((2, rows, dim), torch.float32),  # partial
        ((2, rows, dim), torch.float32),  # acc
    ]


def _row_path(problem: Problem, pool: Pool, out: Tensor, lse: Tensor, done: Tensor) -> None:
    q, selection = problem.q, problem.selection
    rows, q_heads, dim = q.shape
    kv_heads = problem.k_cache.shape[2]
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = (table, selection.request_ids, selection.positions, selection.block_size,
                  *table.shape, table.stride(0), problem.k_cache.shape[1])
    else:
        paging = None, None, None, 0, 0, 0, 0, 0
    row_kernel[(min(target.cores(q.device) * target.ROW_PROGRAMS_PER_CORE, rows * kv_heads),)](
        out, lse, done, q, problem.k_cache, problem.v_cache, selection.indices, problem.scale,
        rows, q_heads // kv_heads, kv_heads, selection.indices.shape[1], selection.indices.stride(0),
        problem.pool_slots, *paging, *_strides(q)[:2], pool.page_size, *pool.strides, DIM=dim, **target.ROW_OPTIONS,
    )
