"""Vector. Each head's delta is its output times that output's gradient, summed. The softmax's derivative needs it."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import grid

LINES = tl.constexpr(32)  # (row, head) pairs at a time.


@triton.jit(do_not_specialize=["lines"])
def delta_kernel(deltas: tl.tensor, out: tl.tensor, grad: tl.tensor, lines: tl.tensor, DIM: tl.constexpr) -> None:
    """`out` and `grad` are [lines, DIM]."""
    for first in range(tl.program_id(0) * LINES, lines, tl.num_programs(0) * LINES):
        line, start = tl.arange(0, LINES), tl.cast(first, tl.int64) * DIM
        outputs = tl.load(out + start + grid(LINES, DIM, DIM), line[:, None] < lines - first, 0.0)
        upstream = tl.load(grad + start + grid(LINES, DIM, DIM), line[:, None] < lines - first, 0.0)
        tl.store(deltas + first + line, tl.sum(outputs.to(tl.float32) * upstream.to(tl.float32), 1),
                 line < lines - first)
