"""What the custom ops do. The types and shapes of their arguments have been checked.

The attention ops return an output and an LSE, which means nothing unless it was asked for.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from triton_qsa.backends import BACKENDS
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import AttentionCall, Blocks, Documents, TokenSlots, describe, new_result
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.backward.arguments import BackwardCall, Gradients
from triton_qsa.core.backward.op import BACKWARD, BLOCK_BACKWARD, TOKEN_BACKWARD, backward_case
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.core.op import Case
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.dispatch import choice
from triton_qsa.ops import checks, library

_SLOTS_AT_A_TIME = 2**22
_NO_PAGE = 2**31 - 1  # Past every pool.


def _validate(call: AttentionCall) -> None:
    for rows in call.row_chunks(_SLOTS_AT_A_TIME):
        slots = call.slots(rows)
        for row, column in (slots >= call.pool_slots).nonzero()[:1].tolist():
            if isinstance(call.selection, Blocks):
                cause = f"needs a page that is outside page_table or past the cache's {len(call.k_cache)} pages"
            else:
                cause = f"of token_slots has slot {int(slots[row, column])}, past the cache's {call.pool_slots} slots"
            raise ValueError(f"row {rows.start + row} {cause}")


def _case(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    selection: TokenSlots | Blocks,
    softmax_scale: float | None,
    batch_invariant: bool,
) -> Case:
    """A pack has no pages of the user's, so it is dispatched as the token op is."""
    width, page_table, block_size = selection.width, None, BLOCK_SIZE
    if type(selection) is Blocks:
        page_table, block_size = selection.page_table, selection.block_size
    checks.check_attention_values(q, k_cache.shape[:-2].numel(), width, block_size, softmax_scale)
    return describe(q, k_cache, v_cache, width, page_table, batch_invariant, block_size, softmax_scale)


def decide_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    selection: TokenSlots | Blocks,
    softmax_scale: float | None,
    backend: str,
    batch_invariant: bool,
) -> choice.Decision:
    return choice.decide(_case(q, k_cache, v_cache, selection, softmax_scale, batch_invariant), backend)


def decide_selection(call: IndexerCall, backend: str) -> choice.Decision:
    checks.check_selection_values(call.q, call.longest, call.top_k)
    return choice.decide(call.case(), backend)


def _call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, selection: TokenSlots | Blocks, scale: float | None, *options: bool
) -> AttentionCall:
    if k_cache.ndim == 3:
        k_cache, v_cache = k_cache.unsqueeze(1), v_cache.unsqueeze(1)
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    return AttentionCall(q, k_cache, v_cache, selection, scale, *options)


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    selection: TokenSlots | Blocks,
    softmax_scale: float | None,
    backend: str,
    return_lse: bool,
    validate: bool,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor]:
    decision = decide_attention(q, k_cache, v_cache, selection, softmax_scale, backend, batch_invariant)
    call = _call(q, k_cache, v_cache, selection, softmax_scale, return_lse, batch_invariant)
    if validate:
        _validate(call)

    if selection.indices.numel() and k_cache.numel():
        out, lse = BACKENDS[decision.backend].ops[ATTENTION](call, decision.config)
    else:  # Nothing can be read, so every row is an edge row.
        out, lse = new_result(q)
        for rows in call.row_chunks(_SLOTS_AT_A_TIME):
            call.settle_edge_rows(out[rows], lse[rows], call.slots(rows))
    return out, lse


def _some_column(block_indices: Tensor) -> Tensor:
    """Backends clamp their indices into the blocks and into the page table, so each needs an element."""
    return block_indices if block_indices.shape[1] else block_indices.new_full((len(block_indices), 1), -1)


def _blocks(indices: Tensor, page_table: Tensor, request_ids: Tensor, positions: Tensor, block_size: int) -> Blocks:
    page_table = page_table if page_table.numel() else page_table.new_full((1, 1), _NO_PAGE)
    return Blocks(_some_column(indices), page_table, request_ids, positions, block_size)


def _documents(block_indices: Tensor, cu_seqlens: Tensor) -> Documents:
    if machine.capturing(block_indices.device):
        raise RuntimeError("a graph can't capture packed_sparse_attention, as it reads cu_seqlens on the host")
    bounds = cu_seqlens.cpu()
    checks.check_bounds(bounds.tolist(), len(block_indices))
    return Documents.of(_some_column(block_indices), bounds)


# An op's arguments are Q, K and V, then those of its selection, and then five options.
def attend_slots(q: Tensor, k: Tensor, v: Tensor, token_slots: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, TokenSlots(token_slots), *options)


def attend_blocks(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, _blocks(*rest[:-5]), *rest[-5:])


def attend_pack(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, _documents(*rest[:-5]), *rest[-5:])


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    results: list[Tensor],
    selected: list[Tensor],
    block_size: int | None,
    softmax_scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """`results` has the output, the LSE and their gradients. `selected` has the tensors of any op's selection."""
    selection: TokenSlots | Blocks
    if block_size is not None:
        indices, page_table, request_ids, positions = selected
        selection = _blocks(indices, page_table, request_ids, positions, block_size)
    else:
        selection = TokenSlots(*selected) if len(selected) == 1 else _documents(*selected)
    form = TOKEN_BACKWARD if isinstance(selection, TokenSlots) else BLOCK_BACKWARD
    decision = choice.decide(backward_case(_case(q, k, v, selection, softmax_scale, False), form), backend)
    call = BackwardCall(_call(q, k, v, selection, softmax_scale, True), *results)
    if not (selection.indices.numel() and k.numel()):  # Every row is zero, or NaN.
        return call.out.clone(), k.new_zeros(k.shape), v.new_zeros(v.shape)
    gradients: Gradients = BACKENDS[decision.backend].ops[BACKWARD](call, decision.config)
    return gradients.finish(call.forward.scale, k.shape)


def select(
    q: Tensor, keys: Tensor, page_table: Tensor | None, firsts: Tensor, lasts: Tensor, top_k: int, backend: str
) -> Tensor:
    call = IndexerCall(q, keys.squeeze(-2), page_table, firsts, lasts, top_k)
    decision = decide_selection(call, backend)
    if not (top_k and q.numel() and keys.numel() and (page_table is None or page_table.numel())):
        return q.new_full((q.shape[0], top_k), -1, dtype=torch.int32)
    return BACKENDS[decision.backend].ops[INDEXER](call, decision.config)


def fake_selection(q: Tensor, _keys: Any, _table: Any, _firsts: Any, _lasts: Any, top_k: int, _backend: str) -> Tensor:
    return q.new_empty((q.shape[0], top_k), dtype=torch.int32)


def fake_attention(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return new_result(q)


def fake_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


_Result = TypeVar("_Result")


def _caller(op: Callable[..., _Result], kernel: Callable[..., _Result]) -> Callable[..., _Result]:
    def call(q: Tensor, k: Tensor, v: Tensor | None, *rest: Any) -> _Result:
        # Torch's dispatcher would more than double a call's Python, so it is used only when something is watching.
        traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch.jit.is_tracing()
        traced = traced or torch.autograd.profiler._is_profiler_enabled
        gradient = q.requires_grad or k.requires_grad or (v is not None and v.requires_grad)
        if gradient and op is not library.select_blocks and torch.is_grad_enabled():
            rest = *rest[:-3], True, *rest[-2:]  # The backward pass reads the LSE.
        return (op if traced or gradient or type(q) is not Tensor or q.is_meta else kernel)(q, k, v, *rest)

    return call


sparse_attention = _caller(library.sparse_attention, attend_slots)
block_sparse_attention = _caller(library.block_sparse_attention, attend_blocks)
packed_sparse_attention = _caller(library.packed_sparse_attention, attend_pack)
select_blocks = _caller(library.select_blocks, select)
