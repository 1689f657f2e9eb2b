"""One call of attention, as dispatch and the backends see it."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.attention.op import BLOCK_OP, AttentionShape, attention_bucket, tuned_rows
from triton_qsa.core.attention.paths import PAGED_MODULE, paged_cause, row_cause
from triton_qsa.core.op import Case
from triton_qsa.core.sizes import BLOCK_SIZE, DOCUMENT_PAGE, MAX_INDEX


class TokenSlots(NamedTuple):
    """The token op's selection."""

    indices: Tensor

    @property
    def width(self) -> int:
        return self.indices.shape[1]

    def slots(self, rows: slice | Tensor, page_size: int, pages: int) -> Tensor:
        """Some rows' slots, as int64 [rows, width]: negative for padding, past the pool for a fault."""
        return self.indices[rows].long()


class Blocks(NamedTuple):
    """The block op's selection. No tensor of it is empty, unless there are no rows."""

    indices: Tensor
    page_table: Tensor
    request_ids: Tensor
    positions: Tensor
    block_size: int

    @property
    def width(self) -> int:
        return (self.indices.shape[1] + 1) * self.block_size - 1

    def slots(self, rows: slice | Tensor, page_size: int, pages: int) -> Tensor:
        """As `TokenSlots.slots`: the tokens of each row's complete blocks, then its causal tail."""
        return self.first_slots(rows, page_size, pages, self.block_size)

    def first_slots(self, rows: slice | Tensor, page_size: int, pages: int, count: int) -> Tensor:
        """The same for only the first `count` tokens of each block, and of the tail."""
        blocks, size = self.indices[rows].long(), self.block_size
        request = self.request_ids[rows, None].long()
        length = torch.where(request < 0, 0, self.positions[rows, None].long().clamp(-1, MAX_INDEX) + 1)
        complete = length // size
        blocks = torch.cat([torch.where(blocks < complete, blocks.clamp(min=-1), -1), complete], dim=1)
        tokens = (blocks[:, :, None] * size + torch.arange(count, device=blocks.device)).flatten(1)[:, : self.width]

        requests, table_width = self.page_table.shape
        logical = tokens // page_size
        page = self.page_table[request.clamp(0, requests - 1), logical.clamp(0, table_width - 1)].long()
        page = torch.where((request < requests) & (logical < table_width), page.clamp(-1, pages), pages)
        slots = torch.where((tokens >= 0) & (tokens < length), page * page_size + tokens % page_size, -1)
        return slots.masked_fill_(length > MAX_INDEX, pages * page_size)


class Documents(Blocks):
    """The packed op's selection, in caches of [tokens, 1, kv_heads, dim].

    It is the block op's, on pages that overlap: page p is the DOCUMENT_PAGE tokens from token p on. So each document
    starts a page, wherever it lies in the pack, and nothing is copied to align its blocks.
    """

    @classmethod
    def of(cls, indices: Tensor, bounds: Tensor) -> "Documents":
        """`bounds` is on the host, and has been checked. The rows past its last are in no document."""
        device, longest = indices.device, max(bounds.diff().tolist(), default=0)
        bounds = bounds.to(device, torch.int32, non_blocking=True)
        tokens = torch.arange(len(indices), dtype=torch.int32, device=device)
        document = torch.searchsorted(bounds, tokens, right=True, out_int32=True) - 1
        table = bounds[:, None] + torch.arange(0, longest + 1, DOCUMENT_PAGE, dtype=torch.int32, device=device)
        return cls(indices, table, document.where(tokens < bounds[-1], -1), tokens - bounds[document], BLOCK_SIZE)

    def first_slots(self, rows: slice | Tensor, page_size: int, pages: int, count: int) -> Tensor:
        slots = super().first_slots(rows, DOCUMENT_PAGE, pages, count)
        return torch.where(slots < 0, -1, slots // DOCUMENT_PAGE + slots % DOCUMENT_PAGE)


class AttentionCall(NamedTuple):
    """`q` is [rows, q_heads, dim], and the caches are [pages, page_size, kv_heads, dim]."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    selection: TokenSlots | Blocks
    scale: float
    needs_lse: bool
    batch_invariant: bool = False

    @property
    def pool_slots(self) -> int:
        return self.k_cache.shape[0] * self.k_cache.shape[1]

    def slots(self, rows: slice | Tensor) -> Tensor:
        return self.selection.slots(rows, self.k_cache.shape[1], self.k_cache.shape[0])

    def row_chunks(self, elements: int) -> list[slice]:
        """Cuts the rows so that each chunk's slots number about `elements`."""
        step = max(1, elements // max(1, self.selection.width))
        return [slice(start, start + step) for start in range(0, self.q.shape[0], step)]

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """K and V at slots inside the pool, as [*slots.shape, kv_heads, dim]."""
        page_size = self.k_cache.shape[1]
        index = slots // page_size, slots % page_size
        return self.k_cache[index], self.v_cache[index]

    def settle_edge_rows(self, out: Tensor, lse: Tensor, slots: Tensor) -> None:
        """Overwrites the rows with no slot (zero and -inf) and those with one past the pool (NaN).

        Any other infinite LSE is of scores that overflowed. It becomes NaN, or a merge would take its row as empty.
        """
        overflowed = lse.abs() == torch.inf
        out.masked_fill_(overflowed[..., None], torch.nan)
        lse.masked_fill_(overflowed, torch.nan)
        empty = (slots < 0).all(dim=1, keepdim=True)
        outside = (slots >= self.pool_slots).any(dim=1, keepdim=True)
        out.masked_fill_(empty[..., None], 0).masked_fill_(outside[..., None], torch.nan)
        lse.masked_fill_(empty, -torch.inf).masked_fill_(outside, torch.nan)


def new_result(q: Tensor) -> tuple[Tensor, Tensor]:
    """An unwritten output and LSE."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@cache
def paged_absence() -> str | None:
    """Why this machine lacks CANN's paged attention op, or None."""
    problem = machine.import_problem(PAGED_MODULE)
    return problem and f"it comes with CANN 9.3, and {problem}"


def describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    width: int,
    page_table: Tensor | None,
    batch_invariant: bool,
    block_size: int = BLOCK_SIZE,
    scale: float | None = None,
) -> Case:
    """The case of a call, from its shapes alone. The token op has no page table."""
    device, (rows, q_heads, dim), pool = q.device, q.shape, k_cache.shape
    shape = AttentionShape(q_heads, pool[-2], dim, machine.dtype_name(q.dtype))
    if page_table is None:
        bucket = attention_bucket(shape, rows, width, None)
    else:
        requests, pages = page_table.shape
        bucket = attention_bucket(shape, tuned_rows(BLOCK_OP, shape, rows, requests), width, pages * pool[1])
    k_strides, v_strides = k_cache.stride(), v_cache.stride()
    dense_dim = k_strides[-1] == v_strides[-1] == 1
    cause = row_cause(k_cache, v_cache, q_heads // pool[-2], width, None if page_table is None else block_size, scale)
    unpaged = None
    if page_table is not None:
        unpaged = paged_absence() or paged_cause(pool, k_strides, v_strides, block_size, scale)
    return Case(device, bucket, width, dense_dim, machine.capturing(device), batch_invariant, cause, unpaged)
