"""What the GPU's kernels share."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import BLOCK_SIZE, HUGE_INDEX, LAST_TOKEN
from triton_qsa.kernels.common.softmax import normalise, trustworthy

STEP = tl.constexpr(64)  # Tokens of a union that are multiplied at a time.
STEP_BLOCKS = tl.constexpr(STEP.value // BLOCK_SIZE.value)


@triton.jit
def clamp(index: tl.tensor) -> tl.tensor:
    """A user's index as an int32 from -1 to HUGE_INDEX."""
    return tl.minimum(tl.maximum(index, -1), HUGE_INDEX).to(tl.int32)


@triton.jit
def find_job(
    lengths: tl.tensor, rows: tl.tensor, tile_rows: tl.tensor, splits: tl.tensor, capacity: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's KV head, split, first row and number of rows, and its first entry and number of steps.

    Programs that run together share a KV head, and so the L2 cache. Later tiles have more to do, and start first.
    """
    tiles = tl.cdiv(rows, tile_rows)
    split, tile = tl.program_id(0) % splits, tiles - 1 - tl.program_id(0) // splits % tiles
    steps = tl.cdiv(tl.load(lengths + tile), STEP_BLOCKS)
    first, end = steps * split // splits, steps * (split + 1) // splits
    return ((tl.program_id(0) // splits // tiles).to(tl.int64), split, (tile * tile_rows).to(tl.int64),
            tl.minimum(rows - tile * tile_rows, tile_rows), tile * capacity + first * STEP_BLOCKS, end - first)


@triton.jit
def token_slots(last: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The slots of a step's tokens, from their entries. A block's unselected tokens repeat its last selected one."""
    return tl.minimum((last & -BLOCK_SIZE) + token % BLOCK_SIZE, last)


@triton.jit
def token_members(entries: tl.tensor, members: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The mask of the rows that selected each of a step's tokens."""
    last, queries = tl.load(entries + token // BLOCK_SIZE), tl.load(members + token // BLOCK_SIZE)
    return tl.where(token % BLOCK_SIZE <= last & LAST_TOKEN, queries, 0)


@triton.jit
def finish_tile(
    lse: tl.tensor, done: tl.tensor, used: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    scale: tl.tensor, dtype: tl.constexpr,
) -> tl.tensor:
    """Stores each row's LSE, clears `done` where it can't be trusted, and returns the output."""
    tl.store(lse, row_max * scale + tl.log(row_sum), used)
    tl.store(done, 0, used & ~trustworthy(acc, row_max, row_sum, scale))
    return normalise(acc, row_sum, dtype)


@triton.jit
def store_part(
    accs: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor, at: tl.tensor, used: tl.tensor, d: tl.tensor,
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
) -> None:
    """Leaves a split's state of the online softmax for `join_splits_kernel`."""
    tl.store(accs + at[:, None] * acc.shape[1] + d[None, :], acc, used[:, None])
    tl.store(row_maxes + at, row_max, used)
    tl.store(row_sums + at, row_sum, used)
