"""The classes of calls that are tuned and dispatched alike. Importing this needs no torch."""

from functools import lru_cache
from itertools import product
from math import inf, log2
from typing import Literal, NamedTuple

Op = Literal["block_sparse_attention", "sparse_attention", "select_blocks", "select_paged_blocks"]
BLOCK_OP: Op = "block_sparse_attention"
TOKEN_OP: Op = "sparse_attention"
SELECT_OP: Op = "select_blocks"
PAGED_SELECT_OP: Op = "select_paged_blocks"

# A size goes into the first bucket that holds it, or else the last.
ROWS = tuple(2**n for n in range(14))
WIDTHS = tuple(2**n for n in range(4, 15))
TABLE_TOKENS = tuple(2**n for n in range(10, 19))

# How many times more or fewer rows, and slots in a row, a tuned entry still speaks for.
ROWS_REACH = 8
WIDTH_REACH = 4


class Shape(NamedTuple):
    q_heads: int
    kv_heads: int
    dim: int = 256
    dtype: str = "bfloat16"
    indexer: bool = False  # Of the selection ops, which have one key head, and not of attention.

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    def __str__(self) -> str:
        return (
            f"the {self.label} indexer in {self.dtype}" if self.indexer else "({},{}) heads of {} in {}".format(*self)
        )

    @property
    def label(self) -> str:
        return f"{self.q_heads}x{self.dim}" if self.indexer else f"({self.q_heads},{self.kv_heads})"


class Key(NamedTuple):
    op: Op
    shape: Shape
    rows: int
    width: int  # Slots in a row, without its tail.
    table_tokens: int  # The page table's width times the page size. 0 for the token op, and 4 a key for the indexer.

    def distance(self, other: "Key") -> float:
        """In doublings of the sizes. It is infinite where one says nothing of the other."""
        rows, width, tokens = (abs(log2(max(a, 1) / max(b, 1))) for a, b in zip(self[2:], other[2:], strict=True))
        related = self[:2] == other[:2] and rows <= log2(ROWS_REACH) and width <= log2(WIDTH_REACH)
        return 2 * (rows + width) + tokens if related else inf  # A page table is often wider than any request.


def rank_heads(q_heads: int, kv_heads: int, tp: int) -> list[tuple[int, int]]:
    """A rank's (query, KV) heads under SGLang's tensor parallelism.

    Where ranks outnumber the KV heads, prefill on an NPU trades rows for all the query heads of the rank's KV head.
    """
    if q_heads % tp or q_heads % kv_heads or (kv_heads % tp and tp % kv_heads):
        raise ValueError(f"{q_heads} query heads and {kv_heads} KV heads can't be split over {tp} ranks")
    return [(q_heads // tp, kv_heads // tp)] if tp <= kv_heads else [(q_heads // tp, 1), (q_heads // kv_heads, 1)]


def _bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next((bucket for bucket in buckets if bucket >= size), buckets[-1])


@lru_cache(maxsize=4096)
def key_of(shape: Shape, rows: int, width: int, table_tokens: int | None) -> Key:
    """Of the token op if there is no page table."""
    sizes = _bucket(rows, ROWS), _bucket(width // 4 * 4, WIDTHS)
    if table_tokens is None:
        return Key(TOKEN_OP, shape, *sizes, 0)
    return Key(BLOCK_OP, shape, *sizes, _bucket(table_tokens, TABLE_TOKENS))


@lru_cache(maxsize=4096)
def selection_key(shape: Shape, rows: int, top_k: int, keys: int, paged: bool) -> Key:
    return key_of(shape, rows, 4 * top_k, 4 * keys)._replace(op=PAGED_SELECT_OP if paged else SELECT_OP)


def all_keys(shape: Shape) -> list[Key]:
    if shape.indexer:
        return [
            Key(op, shape, *sizes)
            for op in (SELECT_OP, PAGED_SELECT_OP)
            for sizes in product(ROWS, WIDTHS, TABLE_TOKENS)
        ]
    return [key_of(shape, *sizes) for sizes in product(ROWS, WIDTHS, (None, *TABLE_TOKENS))]
