"""QSA's indexer: each row's best blocks. docs/api.md has the whole contract."""

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.dispatch import choice
from triton_qsa.dispatch.warmup import warm
from triton_qsa.ops import checks, compute


def select_blocks(
    index_q: Tensor, index_k: Tensor, row_starts: Tensor, row_ends: Tensor, top_k: int = 512, *, backend: str = "auto"
) -> Tensor:
    """For each row, the `top_k` keys of its range with the highest `sum over heads of relu(q . k)`, in fp32.

    Args:
        index_q: [rows, heads, dim], BF16 or FP16.
        index_k: [keys, 1, dim], one for each block.
        row_starts, row_ends: [rows], int32 or int64. A range is cut at the last key, and is empty if it starts below 0.
        backend: "auto", or "triton" or "torch" to run that one or raise.

    Returns:
        int32 [rows, top_k], relative to the row's start, ascending, then -1. Ties go to the lower index.
    """
    checks.check_scoring(index_q, index_k, None, {"row_starts": row_starts, "row_ends": row_ends}, top_k)
    return compute.select_blocks(index_q, index_k, None, row_starts, row_ends, top_k, backend)


def select_paged_blocks(
    index_q: Tensor,
    index_k: Tensor,
    page_table: Tensor,
    request_ids: Tensor,
    lengths: Tensor,
    top_k: int = 512,
    *,
    backend: str = "auto",
) -> Tensor:
    """`select_blocks` over the first `lengths` keys of each row's request, for decode and verify.

    Args:
        index_k: [pages, page_size, 1, dim].
        page_table: [requests, pages]. No key on a page outside the cache is selected.
        request_ids: [rows], each row's line of the page table. One outside it selects nothing.
        lengths: [rows], in keys. One past the page table is cut there.
    """
    checks.check_scoring(index_q, index_k, page_table, {"request_ids": request_ids, "lengths": lengths}, top_k)
    return compute.select_blocks(index_q, index_k, page_table, request_ids, lengths, top_k, backend)


def explain_indexer(
    index_q: Tensor, index_k: Tensor, top_k: int = 512, *, backend: str = "auto", page_table: Tensor | None = None
) -> choice.Decision:
    """As `explain`, for `select_blocks`, or with `page_table` for `select_paged_blocks`."""
    checks.check_scoring(index_q, index_k, page_table, {}, top_k)
    per_row = index_q.new_empty(len(index_q), dtype=torch.int32)
    return compute.decide_selection(
        IndexerCall(index_q, index_k.squeeze(-2), page_table, per_row, per_row, top_k), backend
    )


def warmup_indexer(
    heads: int,
    dim: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    top_k: int = 512,
    index_dtype: torch.dtype = torch.int32,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> None:
    """As `warmup`, for `select_blocks` and `select_paged_blocks` with this `top_k`."""
    index_dtypes = checks.check_index_dtypes(index_dtype)
    q = torch.empty(1, heads, dim, dtype=dtype, device=machine.default_device() if device is None else device)
    checks.check_scoring(q, q[:, :1], None, {}, top_k)
    checks.check_selection_values(q, 1, top_k)
    warm(q.device, IndexerShape(heads, 1, dim, machine.dtype_name(dtype)), backend, index_dtypes, [top_k])
