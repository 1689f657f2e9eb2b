"""QSA attention over a KV pool. docs/api.md has the whole contract."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import Blocks, TokenSlots
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.sizes import BLOCK_SIZE, SORT_SIZES
from triton_qsa.dispatch import choice
from triton_qsa.dispatch.warmup import warm
from triton_qsa.ops import checks, compute


def sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    token_slots: Tensor,
    softmax_scale: float | None = None,
    *,
    backend: str = "auto",
    return_lse: bool = False,
    validate: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each row of `q` over its own slots of the caches.

    Args:
        q: [rows, q_heads, dim], BF16 or FP16.
        k_cache, v_cache: [slots, kv_heads, dim] or [pages, page_size, kv_heads, dim], with any strides.
        token_slots: [rows, width], int32 or int64, in any order. A negative slot is padding.
        softmax_scale: `dim ** -0.5` if None.
        backend: "auto", or "triton", "cann" or "torch" to run that one or raise.
        return_lse: Also return the log of the softmax's sum, fp32 [rows, q_heads].
        validate: Raise for a slot past the cache, at the cost of a sync. Otherwise its row is NaN.
        batch_invariant: Make a row's bits independent of the other rows, which rules out sharing their reads.

    Returns:
        [rows, q_heads, dim] in `q`'s dtype. A row with no slot is zero, and its LSE is -inf.
    """
    checks.check_query_and_caches(q, k_cache, v_cache, checks.FLAT_OR_PAGED)
    checks.check_slots(q, token_slots)
    checks.check_scale(softmax_scale)
    options = softmax_scale, backend, return_lse, validate, batch_invariant
    out, lse = compute.sparse_attention(q, k_cache, v_cache, token_slots, *options)
    return (out, lse) if return_lse else out


def block_sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_indices: Tensor,
    page_table: Tensor,
    request_ids: Tensor,
    positions: Tensor,
    softmax_scale: float | None = None,
    *,
    block_size: int = BLOCK_SIZE,
    backend: str = "auto",
    return_lse: bool = False,
    validate: bool = False,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each row of `q` over its selected blocks and its causal tail.

    Args:
        k_cache, v_cache: [pages, page_size, kv_heads, dim].
        block_indices: [rows, top_k] logical blocks, in any order. One that is negative, or not complete at the
            row's position, is ignored.
        page_table: [requests, pages]. A negative page is padding.
        request_ids: [rows], each row's line of the page table. A negative one makes the row zero.
        positions: [rows], each row's position in its request, from 0.
        block_size: Tokens in a block.

    The other arguments and the result are those of `sparse_attention`.
    """
    checks.check_query_and_caches(q, k_cache, v_cache, checks.PAGED)
    checks.check_blocks(q, block_indices, page_table, request_ids, positions, block_size)
    checks.check_scale(softmax_scale)
    selection = block_indices, page_table, request_ids, positions, block_size
    options = softmax_scale, backend, return_lse, validate, batch_invariant
    out, lse = compute.block_sparse_attention(q, k_cache, v_cache, *selection, *options)
    return (out, lse) if return_lse else out


def packed_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    softmax_scale: float | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Attention in a pack of documents: each token attends to its blocks and its causal tail, in its own document.

    Args:
        q: [tokens, q_heads, dim], BF16 or FP16.
        k, v: [tokens, kv_heads, dim].
        block_indices: [tokens, top_k] blocks, counted from the first token of the row's document. One that is
            negative, or not complete at the row's position, is ignored.
        cu_seqlens: [documents + 1], from 0. Document i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`.
            It is read on the host, so keep it on the CPU to save a sync.

    Returns:
        [tokens, q_heads, dim] in `q`'s dtype. A token past the last document is zero.
    """
    checks.check_pack(q, k, v, block_indices, cu_seqlens)
    checks.check_scale(softmax_scale)
    options = softmax_scale, backend, False, False, False
    return compute.packed_sparse_attention(q, k, v, block_indices, cu_seqlens, *options)[0]


def explain(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    token_slots: Tensor,
    softmax_scale: float | None = None,
    *,
    backend: str = "auto",
    page_table: Tensor | None = None,
    block_size: int = BLOCK_SIZE,
    batch_invariant: bool = False,
) -> choice.Decision:
    """Which backend `sparse_attention` would use for these arguments, with what configuration and path, and why.

    With `page_table`, it is the decision of `block_sparse_attention`, and `token_slots` is its `block_indices`.
    Only shapes, strides and the device are read.
    """
    checks.check_query_and_caches(q, k_cache, v_cache, checks.FLAT_OR_PAGED if page_table is None else checks.PAGED)
    checks.check_scale(softmax_scale)
    selection: TokenSlots | Blocks
    if page_table is None:
        checks.check_slots(q, token_slots)
        selection = TokenSlots(token_slots)
    else:
        per_row = q.new_empty(len(q), dtype=torch.int32)
        checks.check_blocks(q, token_slots, page_table, per_row, per_row, block_size)
        selection = Blocks(token_slots, page_table, per_row, per_row, block_size)
    return compute.decide_attention(q, k_cache, v_cache, selection, softmax_scale, backend, batch_invariant)


def warmup(
    q_heads: int,
    kv_heads: int,
    dim: int = 256,
    dtype: torch.dtype = torch.bfloat16,
    *,
    index_dtypes: torch.dtype | Sequence[torch.dtype] = torch.int32,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> None:
    """Compiles all that both ops need for a head shape, at any row count, width and pool size.

    It does nothing unless the Triton backend would serve the shape on an NPU or a GPU.

    Args:
        index_dtypes: One dtype, or those of `block_indices` (and `token_slots`), `page_table`, `request_ids` and
            `positions`.
        device: The current NPU or GPU if None.
    """
    index_dtypes = checks.check_index_dtypes(index_dtypes)
    device = machine.default_device() if device is None else device
    q, cache = (torch.empty(1, heads, dim, dtype=dtype, device=device) for heads in (q_heads, kv_heads))
    checks.check_query_and_caches(q, cache, cache, checks.FLAT_OR_PAGED)
    warm(q.device, AttentionShape(q_heads, kv_heads, dim, machine.dtype_name(dtype)), backend, index_dtypes, SORT_SIZES)
