"""One call's arguments and results, as the backends see them."""

from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.op import Key

MAX_INDEX = 2**30  # Positions, slots and (row, head) pairs stay under this, which leaves room in an int32.
MAX_WIDTH = 2**21  # Slots in a row: twice the longest context.


class TokenSlots(NamedTuple):
    """The token op's selection."""

    indices: Tensor

    @property
    def width(self) -> int:
        return self.indices.shape[1]

    def slots(self, rows: slice, page_size: int, pages: int) -> Tensor:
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

    def slots(self, rows: slice, page_size: int, pages: int) -> Tensor:
        """As `TokenSlots.slots`: the tokens of each row's complete blocks, then its causal tail."""
        blocks, size = self.indices[rows].long(), self.block_size
        request = self.request_ids[rows, None].long()
        length = torch.where(request < 0, 0, self.positions[rows, None].long().clamp(-1, MAX_INDEX) + 1)
        complete = length // size
        blocks = torch.cat([torch.where(blocks < complete, blocks.clamp(min=-1), -1), complete], dim=1)
        tokens = (blocks[:, :, None] * size + torch.arange(size, device=blocks.device)).flatten(1)[:, :-1]

        requests, table_width = self.page_table.shape
        logical = tokens // page_size
        page = self.page_table[request.clamp(0, requests - 1), logical.clamp(0, table_width - 1)].long()
        page = torch.where((request < requests) & (logical < table_width), page.clamp(-1, pages), pages)
        slots = torch.where((tokens >= 0) & (tokens < length), page * page_size + tokens % page_size, -1)
        return slots.masked_fill_(length > MAX_INDEX, pages * page_size)


class Problem(NamedTuple):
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

    def slots(self, rows: slice) -> Tensor:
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


class Scoring(NamedTuple):
    """A call of the indexer. `q` is [rows, heads, dim], and `keys` [keys, dim] or [pages, page_size, dim]."""

    q: Tensor
    keys: Tensor
    page_table: Tensor | None
    firsts: Tensor  # Each row's start, or with a page table its request.
    lasts: Tensor  # Its end, or its length.
    top_k: int

    @property
    def longest(self) -> int:
        """The most keys that a row can have."""
        return len(self.keys) if self.page_table is None else self.page_table.shape[1] * self.keys.shape[1]


def new_result(q: Tensor) -> tuple[Tensor, Tensor]:
    """An unwritten output and LSE."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


class Case(NamedTuple):
    """What the host knows of a call, and all that the choice of backend depends on."""

    device: torch.device
    key: Key
    width: int  # For the indexer, `top_k`.
    dense_dim: bool  # Whether both caches have a stride of 1 in their last dimension.
    capturing: bool
    batch_invariant: bool
    key_room: int = 0  # The indexer's keys, or all that its page table has room for, rounded down.
    key_page: int = 0  # The page size of the indexer's paged form.
    row_cause: str | None = None  # Why the Triton backend would send the whole call down its row path.
