"""How an op describes itself to the layers above. Importing a description needs no torch.

An *op* is attention, its backward pass or the indexer. Each has a folder here, with its description, its arguments and
its reference. A *form* is one of an op's public functions.
"""

from functools import lru_cache
from itertools import product
from math import inf, log2
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from msgspec import Struct

from triton_qsa.core.config import KernelConfig
from triton_qsa.core.sizes import BLOCK_SIZE

if TYPE_CHECKING:
    import torch

# A size goes into the first bucket that holds it, or else the last.
ROWS = tuple(2**n for n in range(14))
WIDTHS = tuple(2**n for n in range(4, 15))
CONTEXTS = tuple(2**n for n in range(10, 19))

# How many times more or fewer rows, and slots in a row, a tuned entry still speaks for.
ROWS_REACH = 8
WIDTH_REACH = 4


class Shape(Struct, frozen=True, order=True):
    """An op at one head shape. Each op has a subclass, which is its description."""

    q_heads: int
    kv_heads: int
    dim: int = 256
    dtype: str = "bfloat16"

    op: ClassVar[str]  # Also the name of its folders.
    forms: ClassVar[dict[str, str]]  # The public functions, by the short names that the commands print.
    config: ClassVar[type[KernelConfig]]  # Of its Triton kernels.

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def label(self) -> str:
        """A short name, for a table's cell."""
        raise NotImplementedError

    @property
    def check_options(self) -> str:
        """The options with which `triton-qsa check` covers this shape."""
        raise NotImplementedError

    def default_config(self, device_type: str) -> KernelConfig:
        """The interpreter gets Ascend's."""
        raise NotImplementedError

    def invariant_config(self, device_type: str) -> KernelConfig | None:
        """The one for batch-invariant calls, if the op has such calls."""
        return None

    def typical_case(self, device: "torch.device", bucket: "Bucket", top_k: int | None = None) -> "Case":
        """An ordinary call in a bucket. Without `top_k`, its rows are as wide as the bucket."""
        raise NotImplementedError

    def contexts(self, form: str) -> tuple[int, ...]:
        """The buckets of a form's `table_tokens`."""
        return CONTEXTS

    def buckets(self) -> list["Bucket"]:
        every = ((form, product(ROWS, WIDTHS, self.contexts(form))) for form in self.forms.values())
        return [Bucket(form, self, *own) for form, sizes in every for own in sizes]


class Bucket(NamedTuple):
    """The calls that are tuned and dispatched alike. Its sizes are powers of two."""

    form: str
    shape: Shape
    rows: int
    width: int  # The tokens of a row's blocks.
    table_tokens: int  # The longest context that the arguments have room for, or 0 where they don't say.

    def distance(self, other: "Bucket") -> float:
        """In doublings of the sizes. It is infinite where one says nothing of the other."""
        rows, width, tokens = (abs(log2(max(a, 1) / max(b, 1))) for a, b in zip(self[2:], other[2:], strict=True))
        related = self[:2] == other[:2] and rows <= log2(ROWS_REACH) and width <= log2(WIDTH_REACH)
        return 2 * (rows + width) + tokens if related else inf  # A page table is often wider than any request.


@lru_cache(maxsize=4096)
def bucket_of(form: str, shape: Shape, rows: int, top_k: int, table_tokens: int) -> Bucket:
    sizes = (rows, ROWS), (top_k * BLOCK_SIZE, WIDTHS), (table_tokens, shape.contexts(form))
    return Bucket(form, shape, *(next((step for step in steps if step >= size), steps[-1]) for size, steps in sizes))


class Case(Struct, frozen=True):
    """What the host knows of a call, and all that the choice of a backend depends on."""

    device: "torch.device"
    bucket: Bucket
    width: int  # The exact size of a row's selection: slots for attention, and `top_k` for the indexer.
    dense_dim: bool = True  # Whether the caches have a stride of 1 in their last dimension.
    capturing: bool = False
    batch_invariant: bool = False
    row_cause: str | None = None  # Why the Triton backend would send the whole call down its row path.
    paged_cause: str | None = None  # Why CANN's paged attention op can't take the call as it lies.

    @property
    def shape(self) -> Shape:
        return self.bucket.shape
