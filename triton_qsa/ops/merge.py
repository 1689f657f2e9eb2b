"""Joins attention that was computed in parts, as each rank does under context parallelism."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_qsa.ops import checks


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and the LSE over all the slots, from those over disjoint parts of them.

    Args:
        outputs: Each [rows, q_heads, dim]. Where its LSE is -inf, a part counts for nothing, whatever it holds.
            The same goes for +inf, with which FlashAttention 2 marks an empty row. An LSE of NaN makes the row NaN.
        lses: Each fp32 [rows, q_heads], as `return_lse` gives it.

    Returns:
        The output in the parts' dtype, and the LSE. A row with no slot in any part is zero, and its LSE is -inf.
    """
    checks.check_parts(outputs, lses)
    stacked = torch.stack(tuple(lses))
    stacked = stacked.masked_fill(stacked == torch.inf, -torch.inf)
    weights = stacked.softmax(0)  # Unlike exp(part - lse), these sum to 1 however large the scores are.
    merged = torch.zeros_like(outputs[0], dtype=torch.float32, memory_format=torch.contiguous_format)
    for output, weight, empty in zip(outputs, weights[..., None], stacked.isneginf()[..., None], strict=True):
        merged += output.masked_fill(empty, 0) * weight.masked_fill(empty, 0)  # Both, so that no NaN enters a gradient.
    return merged.to(outputs[0].dtype), stacked.logsumexp(0)
