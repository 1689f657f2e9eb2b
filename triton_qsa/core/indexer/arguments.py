"""One call of the indexer, as dispatch and the backends see it."""

from typing import NamedTuple

from torch import Tensor

from triton_qsa.core.indexer.op import IndexerCase, IndexerShape, indexer_bucket
from triton_qsa.core.machine import dtype_name


class IndexerCall(NamedTuple):
    """`q` is [rows, heads, dim], and `keys` [keys, dim] or [pages, page_size, dim]."""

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

    def case(self) -> IndexerCase:
        (rows, heads, dim), table, longest = self.q.shape, self.page_table, self.longest
        shape = IndexerShape(heads, 1, dim, dtype_name(self.q.dtype))
        room = max(longest * (1 if table is None else len(table)), len(self.keys))
        return IndexerCase(
            self.q.device,
            indexer_bucket(shape, rows, self.top_k, longest, paged=table is not None),
            self.top_k,
            dense_dim=self.keys.stride(-1) == 1,
            room=1 << room.bit_length() >> 1,  # Or every new count of keys would be a new case.
            page_size=0 if table is None else self.keys.shape[1],
        )
