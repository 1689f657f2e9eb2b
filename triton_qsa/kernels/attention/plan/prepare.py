"""A call's first launch."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.indexing import SPAN, narrow


@triton.jit(do_not_specialize=["rows", "kv_heads", "given_requests", "given_positions"])
def prepare_kernel(
    done: tl.tensor, rows: tl.tensor, kv_heads: tl.tensor,
    request_ids: tl.tensor, positions: tl.tensor, given_requests: tl.tensor, given_positions: tl.tensor,
) -> None:
    """Clears `done`. It also narrows the block op's per-row indices, so that no other kernel depends on their types."""
    lane = tl.arange(0, SPAN)
    for start in range(tl.program_id(0) * SPAN, rows * kv_heads, tl.num_programs(0) * SPAN):
        tl.store(done + start + lane, tl.zeros([SPAN], tl.int32), lane < rows * kv_heads - start)
    if request_ids is not None:
        for start in range(tl.program_id(0) * SPAN, rows, tl.num_programs(0) * SPAN):
            used = lane < rows - start
            tl.store(request_ids + start + lane, narrow(tl.load(given_requests + start + lane, used, 0)), used)
            tl.store(positions + start + lane, narrow(tl.load(given_positions + start + lane, used, 0)), used)
