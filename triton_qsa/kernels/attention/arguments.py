"""The arguments that attention's kernels take from a call's own tensors, on any device."""

from typing import Any

from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, Documents
from triton_qsa.core.attention.paths import page_gap
from triton_qsa.core.sizes import DOCUMENT_PAGE

Arguments = dict[str, Any]

_NO_PAGE_TABLE = dict(page_table=None, request_ids=None, positions=None, requests=0, table_width=0, table_stride=0)


def _dense_rows(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) and x.stride()[-1] != 1 else x


def with_dense_rows(call: AttentionCall) -> AttentionCall:
    """The kernels take a stride for the last dimension of the caches alone, so another tensor may need a copy."""
    selection = type(call.selection)(*map(_dense_rows, call.selection))
    return AttentionCall(_dense_rows(call.q), call.k_cache, call.v_cache, selection, *call[4:])


def selection_of(call: AttentionCall) -> Arguments:
    """The arguments from which the plan and the row path read each row's selection."""
    selection, indices = call.selection, call.selection.indices
    paging: Arguments = _NO_PAGE_TABLE
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = dict(page_table=table, request_ids=selection.request_ids, positions=selection.positions,
                      requests=table.shape[0], table_width=table.shape[1], table_stride=table.stride(0))
    return dict(paging, indices=indices, width=indices.shape[1], index_stride=indices.stride(0),
                pool_slots=call.pool_slots * (1 - slot_gap(call)))


def _strides(x: Tensor) -> list[int]:
    """A stride that is never stepped is 0, so that its value compiles nothing new."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def slot_gap(call: AttentionCall) -> int:
    """The slots between one page's end and the next one's start. It is negative for a pack, whose pages overlap."""
    return 1 - DOCUMENT_PAGE if isinstance(call.selection, Documents) else 0


def inputs_of(call: AttentionCall) -> Arguments:
    """The arguments that both paths' kernels take: the caches, the scale, the head shape, and every stride."""
    (_, q_heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    q_row, q_head, _ = _strides(call.q)
    k_page, k_slot, k_head, k_dim = _strides(call.k_cache)
    v_page, v_slot, v_head, v_dim = _strides(call.v_cache)
    if page_size == 1:
        k_slot, v_slot = k_page, v_page
    k_gap, v_gap = page_gap(call.k_cache), page_gap(call.v_cache)
    if gap := slot_gap(call):
        page_size, k_gap, v_gap = DOCUMENT_PAGE, gap * k_slot, gap * v_slot
    return dict(
        q=call.q, k_cache=call.k_cache, v_cache=call.v_cache, scale=call.scale, group=q_heads // kv_heads,
        kv_heads=kv_heads, q_row_stride=q_row, q_head_stride=q_head, page_size=page_size, DIM=dim,
        k_page_gap=k_gap, k_slot_stride=k_slot, k_head_stride=k_head, k_dim_stride=k_dim,
        v_page_gap=v_gap, v_slot_stride=v_slot, v_head_stride=v_head, v_dim_stride=v_dim,
    )


def from_row(start: int, arguments: Arguments) -> Arguments:
    """The arguments for a later chunk of the rows."""
    by_row = "q", "out", "lse", "done", "indices", "request_ids", "positions"
    if not start:
        return arguments
    return {name: x[start:] if name in by_row and x is not None else x for name, x in arguments.items()}
