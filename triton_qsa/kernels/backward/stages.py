"""The stages that only the backward pass has. `attention.stages` has the others, and explains the sizes."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.products import STEP
from triton_qsa.kernels.attention.stages import by_query, within
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, grid, slot_offsets
from triton_qsa.kernels.common.target import VECTOR_CORES, piece, vector_core

SCATTERED = tl.constexpr(16)  # Tokens whose shares are on chip at a time.


@triton.jit
def share_out(
    shares: tl.tensor, weights: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    entries: tl.tensor, page_size: tl.tensor, page_gap: tl.tensor,
    ROWS: tl.constexpr, SEGMENT: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Cube. shares = weights^T rows, which is what the tile adds to each token's dk or dv.

    If there are `entries`, they are of whole pages. The cube then adds to the sums themselves, and not to a copy.
    """
    operand = tl.load(rows + grid(ROWS, DIM, DIM))
    for pair in range(0, tokens, 2 * STEP):
        for second in tl.static_range(2):  # As in `qk`.
            token = pair + second * STEP
            product = tl.dot(tl.trans(tl.load(weights + token + grid(ROWS, STEP, SEGMENT))), operand)
            if entries is None:
                tl.store(shares + token * 2 * DIM + grid(STEP, DIM, 2 * DIM), product.to(shares.dtype.element_ty))
            else:
                first = slot_offsets(tl.load(entries + token // BLOCK_SIZE) & -BLOCK_SIZE, page_size, page_gap, 1)
                tl.atomic_add(shares + first * 2 * DIM + grid(STEP, DIM, 2 * DIM), product)


@triton.jit
def load_shares(shares: tl.tensor, token: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Vector. Those of SCATTERED tokens, in fp32, with a row for each block."""
    SIZE: tl.constexpr = BLOCK_SIZE * 2 * DIM
    return tl.load(shares + token * 2 * DIM + grid(SCATTERED // BLOCK_SIZE, SIZE, SIZE)).to(tl.float32)


@triton.jit
def add_shares(sums: tl.tensor, shares: tl.tensor, firsts: tl.tensor, token: tl.tensor) -> None:
    """Vector. `firsts` has the first slots of the segment's blocks.

    An atomic copy waits until the one before it has ended, so each takes a block's dk and dv together. A token that no
    row selected has shares of zero, so even a tail is added as a whole block.
    """
    starts = piece(firsts, token // BLOCK_SIZE, shares.shape[0]).to(tl.int64) * (shares.shape[1] // BLOCK_SIZE)
    tl.atomic_add(sums + starts[:, None] + tl.arange(0, shares.shape[1])[None, :], shares, sem="relaxed")


@triton.jit
def store_dq(
    dq: tl.tensor, acc: tl.tensor, excesses: tl.tensor, queries: tl.tensor, group: tl.tensor, kv_heads: tl.tensor,
    scale: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:
    """Vector. Unpacks a tile's dq, less what its heads' excesses added. `acc` has dscores K, and then weights K."""
    SIZE: tl.constexpr = 16  # Rows at a time.
    QUERIES: tl.constexpr = SIZE // HEADS
    excess = tl.load(excesses + tl.arange(0, ROWS), tl.arange(0, ROWS) < queries * group, 0.0)
    own_query = ((tl.arange(0, SIZE).to(tl.float32) + 0.5) * (1.0 / HEADS)).to(tl.int32)
    for query in range(vector_core() * QUERIES, queries, VECTOR_CORES * QUERIES):
        for head in range(0, group, HEADS):
            used, row = within(queries - query, group - head, QUERIES, HEADS), query * group + head
            sums = tl.load(by_query(acc + row * DIM, group * DIM, DIM, QUERIES, HEADS, DIM), used, 0.0)
            means = tl.load(by_query(acc + (ROWS + row) * DIM, group * DIM, DIM, QUERIES, HEADS, DIM), used, 0.0)
            own = tl.gather(excess, tl.minimum(tl.arange(0, SIZE) + own_query * (group - HEADS) + row, ROWS - 1), 0)
            values = (tl.reshape(sums, [SIZE, DIM]) - tl.reshape(means, [SIZE, DIM]) * own[:, None]) * scale
            target = by_query(dq + (query * kv_heads * group + head) * DIM, kv_heads * group * DIM, DIM,
                              QUERIES, HEADS, DIM)
            tl.store(target, tl.reshape(values.to(dq.dtype.element_ty), [QUERIES, HEADS, DIM]), used)
