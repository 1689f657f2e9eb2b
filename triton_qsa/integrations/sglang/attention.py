"""Serves a call of SGLang's attention kernel with one of our ops, or leaves it to SGLang."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from triton_qsa.backends import BACKENDS, TORCH
from triton_qsa.core.attention.arguments import AttentionCall, Blocks, TokenSlots, describe
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.integrations.serving.decisions import Decisions
from triton_qsa.integrations.serving.policy import ops_take
from triton_qsa.integrations.sglang import layouts
from triton_qsa.integrations.sglang.policy import NATIVE_BACKEND, SGLANG, sglang_attends
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

Op = Callable[..., Any]  # It takes the op's tensors, and then the scale.


class Terms(NamedTuple):
    """What decides who serves a call, apart from its tensors."""

    part: str
    batch_invariant: bool
    in_graph: bool
    native: bool = False  # Whether only SGLang's switch for native prefill asks for it.
    misfit: str | None = None  # Why we take it only where SGLang's own kernel would refuse it.
    zigzag: bool = False  # Whether it is context-parallel prefill.

    @property
    def block_size(self) -> int:
        """A misfit's tokens each go to the block op as a block."""
        return 1 if self.misfit else BLOCK_SIZE


class Attention:
    def __init__(self, on_new_call: Callable[[Tensor, Tensor], None] = lambda _q, _k: None) -> None:
        """`on_new_call` gets the query and the K cache of each new kind of call, unless that is in a graph."""
        self._on_new_call, self._ops = on_new_call, Decisions[Op | None]()

    def run(
        self, terms: Terms, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float | None,
        paging: layouts.Paging | tuple[()] = (),
    ) -> Tensor | None:  # fmt: skip
        """`indices` are slots, or blocks if there is `paging`. It returns None to leave the call to SGLang."""
        scale, shape = scale or None, q.shape
        key = terms, shape, q.dtype, k.shape, k.dtype, indices.shape, scale, paging and paging[0].shape
        try:
            op = self._ops[key]
        except KeyError:
            op = self._ops.keep(key, self._choose(terms, q, k, v, indices, scale, paging))
        if not op:
            return None
        if len(shape) == 3:
            return op(q, k, v, indices, *paging, scale)
        return layouts.unfold(op(layouts.fold(q, k), k, v, indices, *paging, scale), q, k)

    def _choose(
        self, terms: Terms, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float | None,
        paging: layouts.Paging | tuple[()],
    ) -> Op | None:  # fmt: skip
        size, invariant = terms.block_size, terms.batch_invariant
        width = (indices.shape[1] + 1) * size - 1 if paging else indices.shape[1]
        able = sglang_attends(q, k, width, terms.zigzag) or not k.is_floating_point()  # We can't read FP4 either.
        if able and terms.misfit:
            SGLANG.stays("attention", terms.misfit)
            return None
        if not (able or ops_take(q, k)):
            SGLANG.resorts("attention", f"the KV cache is {k.dtype}, and the queries are {q.dtype}")
            return partial(_in_any_dtype, size, invariant)
        if not SGLANG.can_attend(q, k):
            return None

        own_q = layouts.fold(q, k)
        if not terms.in_graph:
            self._on_new_call(own_q, k)
        case = describe(own_q, k, v, width, paging[0] if paging else None, invariant, size, scale)
        case, backend = replace(case, capturing=terms.in_graph), None
        if not terms.native:  # SGLang would run each of q's fragments on its own.
            backend = SGLANG.backend_for(case, terms.part, able=able, as_timed=q.ndim == 3)
        elif not (reason := BACKENDS[NATIVE_BACKEND].decline(case)):
            backend = NATIVE_BACKEND
        elif able:
            SGLANG.stays(f"some prefill with {case.shape}", reason)
        else:
            backend = SGLANG.resorts(f"some prefill with {case.shape}", reason)
        if not backend:
            return None
        op = partial(block_sparse_attention, block_size=size) if paging else sparse_attention
        return partial(op, backend=backend, batch_invariant=invariant)


class _CastingCall(AttentionCall):
    """Torch can't mask FP8."""

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        k, v = super().gather(slots)
        return k.float(), v.float()


def _in_any_dtype(block_size: int, batch_invariant: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """The torch backend computes in fp32, so it takes dtypes that the public ops refuse. An NPU's caches are paged."""
    indices, *paging, scale = rest
    selection = Blocks._make((indices, *paging, block_size)) if paging else TokenSlots(indices)
    call = _CastingCall(q, k, v, selection, scale or q.shape[2] ** -0.5, False, batch_invariant)
    return BACKENDS[TORCH].ops[ATTENTION](call, BACKENDS[TORCH].config)[0]
