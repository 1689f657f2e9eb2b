"""The kernel that `probe` models. It can be defined only once the stand-in device is in place."""

import triton
import triton.language as tl

from triton_qsa.kernels.common.softmax import LOWEST, softmax_step


@triton.jit
def one_query_kernel(
    out: tl.tensor, q: tl.tensor, cache: tl.tensor, slots: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> None:
    """16 heads attend to gathered [K, V] rows of 512, which serve as keys and as values. RoPE is left out."""
    d = tl.arange(0, 512)[None, :]
    heads = tl.arange(0, 16)[:, None] * 512 + d
    for row in range(rows):
        queries = tl.load(q + row * 16 * 512 + heads)
        acc = tl.zeros([16, 512], tl.float32)
        row_max = tl.full([16], LOWEST, tl.float32)
        row_sum = tl.zeros([16], tl.float32)
        for start in range(0, width, 64):
            packed = tl.load(cache + tl.load(slots + row * width + start + tl.arange(0, 64))[:, None] * 512 + d)
            weights, row_max, row_sum, decay = softmax_step(tl.dot(queries, tl.trans(packed)), row_max, row_sum, 1 / 16)
            acc = acc * decay[:, None] + tl.dot(weights.to(tl.bfloat16), packed)
        tl.store(out + row * 16 * 512 + heads, (acc / row_sum[:, None]).to(tl.bfloat16))
