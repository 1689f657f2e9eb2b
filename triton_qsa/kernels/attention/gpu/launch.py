"""Launches one call of attention on a GPU: the plan and the tile path, and then the row path for the rows left."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.sizes import BLOCK_SIZE, sort_size
from triton_qsa.kernels.attention.arguments import Arguments, from_row, inputs_of, selection_of
from triton_qsa.kernels.attention.gpu import plan
from triton_qsa.kernels.attention.gpu.common import STEP_BLOCKS
from triton_qsa.kernels.attention.gpu.fused import fused_tile_kernel
from triton_qsa.kernels.attention.gpu.join import MAX_SPLITS, join_splits_kernel
from triton_qsa.kernels.attention.gpu.rows import HEADS, split_row_kernel
from triton_qsa.kernels.attention.tiling import fill_cores, padded_rows
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.target import BASE_OPTIONS

PLAN_CHUNK = 2048  # Keys that are handled at a time. It holds the widest row.
PLAN_PROGRAMS_PER_CORE = 6
ROW_TOKENS = 64  # In a step of the row path, and the least that a split gets.
ROW_JOBS_PER_CORE = 4


@contextmanager
def _results(
    out: Tensor, lse: Tensor, done: Tensor | None, splits: int, scale: float, group: int
) -> Iterator[Arguments]:
    """Where the kernel that is launched inside is to write. If it is split, its parts are joined afterwards."""
    if splits == 1:
        yield dict(out=out, lse=lse, row_sums=None, splits=1)
        return
    accs, row_maxes, row_sums = (lse.new_empty(*lse.shape, splits, size) for size in (out.shape[2], 1, 1))
    yield dict(out=accs, lse=row_maxes, row_sums=row_sums, splits=splits)
    launch(join_splits_kernel, lse.numel(), out=out, lse=lse, done=done, accs=accs, row_maxes=row_maxes,
           row_sums=row_sums, scale=scale, group=group, splits=splits, DIM=out.shape[2], num_warps=4, **BASE_OPTIONS)


def planned_chunks(
    call: AttentionCall, config: TileConfig, cores: int, done: Tensor
) -> Iterator[tuple[int, int, int, Arguments]]:
    """Plans each chunk of the rows in turn. Yields its first row and jobs, the splits to fill the SMs, and its plan."""
    (rows, kv_heads), top_k = done.shape, call.selection.width // BLOCK_SIZE
    selection, page_size = selection_of(call), inputs_of(call)["page_size"]
    queries, spare_cores, max_share = fill_cores(config, rows, kv_heads, cores)
    capacity = STEP_BLOCKS.value * ceil(queries * (top_k * max_share + 1) / STEP_BLOCKS.value)
    splits = max(min(spare_cores, ceil(capacity * BLOCK_SIZE / config.segment), MAX_SPLITS.value), 1)

    tiles = min(ceil(rows / queries), config.chunk_mib * 2**20 // (8 * capacity))
    keys = PLAN_CHUNK * ceil(queries * sort_size(top_k) / PLAN_CHUNK)
    planners = min(tiles, cores * PLAN_PROGRAMS_PER_CORE)
    union = dict(entries=done.new_empty(tiles, capacity), members=done.new_empty(tiles, capacity),
                 lengths=done.new_empty(tiles), capacity=capacity, tile_rows=queries)
    scratch = dict(keys=done.new_empty(planners, keys), bitmap=done.new_empty(planners, plan.WORDS.value),
                   ranks=done.new_empty(planners, plan.WORDS.value))
    padded = padded_rows(config.queries, call.q.shape[1] // kv_heads)
    for start in range(0, rows, tiles * queries):
        count = min(tiles * queries, rows - start)
        launch(plan.bitmap_plan_kernel, planners, **union, **scratch, **from_row(start, selection), rows=count,
               done=done[start:], kv_heads=kv_heads, max_share=max_share, page_size=page_size,
               BLOCKS=sort_size(top_k), CHUNK=PLAN_CHUNK, num_warps=8, maxnreg=80, **BASE_OPTIONS)
        yield start, ceil(count / queries) * kv_heads, splits, dict(union, rows=count, ROWS=padded)


def tile_path(call: AttentionCall, config: TileConfig, cores: int, out: Tensor, lse: Tensor, done: Tensor) -> None:
    inputs = inputs_of(call)
    for start, jobs, splits, union in planned_chunks(call, config, cores, done):
        chunk = slice(start, start + union["rows"])
        options = BASE_OPTIONS | {"num_warps": union["ROWS"] // 16, "num_stages": 2} | config.options
        with _results(out[chunk], lse[chunk], done[chunk], splits, call.scale, inputs["group"]) as results:
            launch(fused_tile_kernel, jobs * splits, **results, done=done[chunk], **from_row(start, inputs), **union,
                   **options)


def row_path(
    call: AttentionCall, _config: TileConfig, cores: int, out: Tensor, lse: Tensor, done: Tensor | None
) -> None:
    inputs, tiled, wanted = inputs_of(call), done is not None, cores * ROW_JOBS_PER_CORE
    jobs = len(out) * inputs["kv_heads"] * ceil(inputs["group"] / HEADS.value)
    steps = max(ceil(call.selection.width / ROW_TOKENS), 1)
    most = 1 if tiled or call.batch_invariant else min(ceil(wanted / jobs), MAX_SPLITS.value)
    splits = ceil(steps / ceil(steps / most))
    block_size = call.selection.block_size if isinstance(call.selection, Blocks) else 0
    with _results(out, lse, None, splits, 1.0, inputs["group"]) as results:
        launch(split_row_kernel, min(jobs, wanted) if tiled else jobs * splits, **results, done=done, rows=len(out),
               **inputs, **selection_of(call), block_size=block_size, TOKENS=ROW_TOKENS, num_warps=4, num_stages=1,
               **BASE_OPTIONS)
