"""Sizes the indexer's tiles and workspace, and launches its kernels."""

from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import PAGE_STEP, SelectConfig
from triton_qsa.core.sizes import DRAFT_ROWS, power_of_two, sort_size
from triton_qsa.kernels.common import replay, target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import Buffer, allocate
from triton_qsa.kernels.indexer.join import join_kernel
from triton_qsa.kernels.indexer.kept import STATE
from triton_qsa.kernels.indexer.select import select_kernel

WORKSPACE_BYTES = 124 * 2**20
JOIN_SIZE = 8192  # The most grades that fit on chip beside their temporaries.
SPLIT_STEPS = 32  # So many products take about as long as joining the splits does.


class Layout(NamedTuple):
    tile_rows: int
    splits: int
    programs: int
    kept: int  # Room for a row's kept grades.
    lines: int
    step: int


def layout(call: IndexerCall, config: SelectConfig, cores: int) -> Layout:
    rows, heads, _ = call.q.shape
    row_lines = 1 if config.summed else heads
    kept = 4 * sort_size(call.top_k)
    lines: int = config.lines
    step = config.step if call.page_table is None else PAGE_STEP
    if call.page_table is not None:
        lines = min(lines, power_of_two(DRAFT_ROWS * row_lines, 16))
    most = lines // row_lines
    per_program = 8 * (lines * config.segment + most * kept)
    cores = min(cores, WORKSPACE_BYTES // per_program)
    if call.page_table is None:  # Tiles shrink until the cores' last turn is full, with a row for each vector core.
        tile_rows = min(most, 2 * ceil(rows / (2 * cores * ceil(rows / (most * cores)))))
    else:  # Only a request's own rows share keys.
        tile_rows = min(most, max(rows // len(call.page_table), 1))
    tiles = ceil(rows / tile_rows)
    spare = min(cores, WORKSPACE_BYTES // (per_program + 8 * tile_rows * call.top_k)) // tiles  # With their results.
    shares = ceil(call.longest / min(config.segment, SPLIT_STEPS * step))
    splits = max(min(spare, shares, JOIN_SIZE // call.top_k), 1)
    return Layout(tile_rows, splits, min(cores, tiles * splits), kept, lines, step)


def _workspace(sizes: Layout, segment: int) -> tuple[Buffer, ...]:
    live_rows = sizes.programs * sizes.tile_rows
    return (
        # Two banks for each program. Whole vectors are read from them, so one more segment follows.
        Buffer("products", ((2 * sizes.programs * sizes.lines + 1) * segment,), torch.float32),
        Buffer("kept_grades", (live_rows * sizes.kept,), torch.int32),
        Buffer("kept_indices", (live_rows * sizes.kept,), torch.int32),
        Buffer("states", (live_rows * STATE.value,), torch.int32),
    )


def _parts(size: int) -> tuple[Buffer, ...]:
    """The splits' results. A whole vector is read from the indices, so they have one to spare."""
    return Buffer("part_indices", (size + JOIN_SIZE,), torch.int32), Buffer("part_grades", (size,), torch.int32)


def select(call: IndexerCall, config: SelectConfig) -> Tensor:
    q, keys, table, firsts, lasts, top_k = call
    table = table if table is None else table.contiguous()
    dense = IndexerCall(q.contiguous(), keys, table, firsts.contiguous(), lasts.contiguous(), top_k)
    with target.launching_on(q.device):
        return replay.run(_select, dense, config, target.cores(q.device))[0]


def _select(call: IndexerCall, config: SelectConfig, cores: int) -> tuple[Tensor]:
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    q, keys, table, firsts, lasts, top_k = call
    (rows, heads, dim), sizes = q.shape, layout(call, config, cores)

    out = q.new_empty((rows, top_k), dtype=torch.int32)
    workspace = allocate(_workspace(sizes, config.segment), q)
    parts = allocate(_parts(rows * sizes.splits * top_k), q) if sizes.splits > 1 else {}
    paging: dict[str, Any] = dict(page_table=None, page_stride=0, page_size=0, pages=0, requests=None)
    if table is not None:
        paging = dict(page_table=table, page_stride=keys.stride(0), page_size=keys.shape[1],
                      pages=len(keys), requests=len(table))

    launch(select_kernel, sizes.programs, out=parts.get("part_indices", out), out_grades=parts.get("part_grades"),
           q=q, firsts=firsts, lasts=lasts, limit=call.longest,
           k_cache=keys, key_stride=keys.stride(-2), **paging, **workspace, products_again=workspace["products"],
           rows=rows, tile_rows=sizes.tile_rows, top_k=top_k, splits=sizes.splits, HEADS=heads, DIM=dim,
           SUMMED=config.summed, LINES=sizes.lines, STEP=sizes.step, SEGMENT=config.segment, KEPT=sizes.kept,
           **target.TILE_OPTIONS | config.options)
    if parts:
        launch(join_kernel, min(cores * target.VECTOR_PROGRAMS_PER_CORE, rows), out=out, **parts,
               rows=rows, top_k=top_k, splits=sizes.splits, SIZE=JOIN_SIZE, **target.VECTOR_OPTIONS)
    return (out,)
