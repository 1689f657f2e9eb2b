"""Sizes the indexer's tiles and scratch, and launches its kernels."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import PAGE_STEP, SelectConfig
from triton_qsa.core.sizes import DRAFT_ROWS, power_of_two, sort_size
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.indexing import SPAN
from triton_qsa.kernels.indexer.ranges import ranges_kernel
from triton_qsa.kernels.indexer.select import STATE, join_kernel, select_kernel

SCRATCH_BYTES = 124 * 2**20
JOIN_SIZE = 8192  # The most scores that fit on chip beside their temporaries.


class Layout(NamedTuple):
    tile_rows: int
    splits: int
    programs: int
    kept: int  # Room for a row's kept scores.
    lines: int


def layout(call: IndexerCall, config: SelectConfig, cores: int) -> Layout:
    rows, heads, _ = call.q.shape
    row_lines = 1 if config.summed else heads
    kept = 4 * sort_size(call.top_k)
    lines: int = config.lines
    if call.page_table is not None:
        lines = min(lines, power_of_two(DRAFT_ROWS * row_lines, 16))
    most = lines // row_lines
    per_program = 8 * (lines * config.segment + most * kept)
    cores = min(cores, SCRATCH_BYTES // per_program)
    if call.page_table is None:  # Tiles shrink until the cores' last turn is full, with a row for each vector core.
        tile_rows = min(most, 2 * ceil(rows / (2 * cores * ceil(rows / (most * cores)))))
    else:  # Only a request's own rows share keys.
        tile_rows = min(most, max(rows // len(call.page_table), 1))
    tiles = ceil(rows / tile_rows)
    spare = min(cores, SCRATCH_BYTES // (per_program + 8 * tile_rows * call.top_k)) // tiles  # With their results.
    splits = max(min(spare, ceil(call.longest / config.segment), JOIN_SIZE // call.top_k), 1)
    return Layout(tile_rows, splits, min(cores, tiles * splits), kept, lines)


def select(call: IndexerCall, config: SelectConfig) -> Tensor:
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    q, keys, table, top_k = call.q.contiguous(), call.keys, call.page_table, call.top_k
    rows, heads, dim = q.shape
    cores = target.cores(q.device)
    tile_rows, splits, programs, kept, lines = layout(call, config, cores)

    def new(size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return q.new_empty(size, dtype=dtype)

    out, starts, ends, slots = q.new_empty((rows, top_k), dtype=torch.int32), new(rows), new(rows), programs * tile_rows
    # Whole vectors are read from the products and the parts, so each has one to spare at its end.
    scratch = (new((2 * programs * lines + 1) * config.segment, torch.float32), new(slots * kept, torch.float32),
               new(slots * kept), new(slots * 2 * STATE.value))
    parts = rows * splits * top_k
    results = (out, None) if splits == 1 else (new(parts + JOIN_SIZE), new(parts, torch.float32))
    paging = (None, 0, 0, 0) if table is None else (table.contiguous(), keys.stride(0), keys.shape[1], len(keys))

    with target.launching_on(q.device):
        ranges_kernel[(min(ceil(rows / SPAN.value), cores),)](
            starts, ends, call.firsts.contiguous(), call.lasts.contiguous(), rows, call.longest,
            0 if table is None else len(table), **target.VECTOR_OPTIONS,
        )
        select_kernel[(programs,)](
            *results, q, starts, ends, *scratch, rows, tile_rows, heads, top_k, splits, keys, keys.stride(-2), *paging,
            SUMMED=config.summed, LINES=lines, STEP=config.step if table is None else PAGE_STEP,
            SEGMENT=config.segment, KEPT=kept, DIM=dim, **target.TILE_OPTIONS | config.options,
        )
        if splits > 1:
            join_kernel[(min(cores * target.VECTOR_PROGRAMS_PER_CORE, rows),)](
                out, *results, rows, top_k, splits, SIZE=JOIN_SIZE, **target.VECTOR_OPTIONS
            )
    return out
