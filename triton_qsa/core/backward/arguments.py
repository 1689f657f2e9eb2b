"""One call of the backward pass, as the backends see it, and what they return."""

from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, new_result
from triton_qsa.core.sizes import BLOCK_SIZE


class BackwardCall(NamedTuple):
    forward: AttentionCall
    out: Tensor
    lse: Tensor
    grad: Tensor  # Of the output.
    grad_lse: Tensor

    @classmethod
    def of_zeros(cls, forward: AttentionCall) -> "BackwardCall":
        out, lse = (x.zero_() for x in new_result(forward.q))
        return cls(forward, out, lse, out.clone(), lse)


class Gradients(NamedTuple):
    """`sums` is fp32 [kv_heads, slots + BLOCK_SIZE, 2, dim], with dk before its scale, and then dv.

    Its spare slots take what is meant for padding, and for the rest of a block that the caches end in.
    """

    dq: Tensor
    sums: Tensor

    @classmethod
    def zeros(cls, call: AttentionCall) -> "Gradients":
        kv_heads, dim = call.k_cache.shape[2:]
        sums = call.q.new_zeros(kv_heads, call.pool_slots + BLOCK_SIZE, 2, dim, dtype=torch.float32)
        return cls(call.q.new_zeros(call.q.shape), sums)

    def finish(self, scale: float, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv, for caches of that shape. It uses up the sums."""
        self.sums[:, :, 0] *= scale
        dk, dv = (self.dq.new_empty(shape) for _ in "kv")
        for result, total in zip((dk, dv), self.sums.unbind(2), strict=True):
            result.flatten(0, -3).copy_(total[:, :-BLOCK_SIZE].transpose(0, 1))
        return self.dq, dk, dv
