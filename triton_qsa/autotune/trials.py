"""The inputs that `check` and `tune` run, described so that a worker process can build them."""

from dataclasses import dataclass
from pathlib import Path

from triton_qsa.bench.catalogue import TOP_K, Request
from triton_qsa.bench.workloads import make_blocks, page_window
from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.attention.op import tuned_rows
from triton_qsa.core.op import Bucket, Shape, bucket_of
from triton_qsa.core.recordings import read_windows

SEED = 2  # Not the benchmark's, so that it never runs on what was tuned on.
LONG = Request(57_726, 7_810)

# For Triton's interpreter, which takes seconds over one row of full width.
TINY_WORKLOADS = {"tiny decode": (Request(70, 1),) * 2, "tiny chunk": (Request(90, 12),)}
TINY_TOP_K = 16


@dataclass(frozen=True)
class Window:
    """A user's selections."""

    path: Path
    name: str
    copies: int
    size: tuple[int, int]  # As `Trial.size`.


@dataclass(frozen=True)
class Trial:
    name: str
    shape: Shape
    source: tuple[Request, ...] | Window
    top_k: int = TOP_K
    selection: str = "blocks"  # One of the shape's `forms`, or "scattered" for slots that are in no blocks.
    path: str | None = None  # What the default configuration must take for most rows.
    int64: bool = False  # For all the indices. Otherwise only the positions are.

    def __str__(self) -> str:
        return f"{self.name}, {self.selection}, top {self.top_k}"

    def blocks(self) -> Blocks:
        if isinstance(self.source, Window):
            return page_window(*read_windows(self.source.path)[self.source.name], self.source.copies)
        return make_blocks(self.source, top_k=self.top_k, seed=SEED)

    @property
    def size(self) -> tuple[int, int]:
        """The rows, and the longest context."""
        if isinstance(self.source, Window):
            return self.source.size
        return sum(request.rows for request in self.source), max(map(sum, self.source))

    @property
    def requests(self) -> tuple[Request, ...]:
        assert not isinstance(self.source, Window)
        return self.source

    @property
    def bucket(self) -> Bucket:
        rows, context = self.size
        form = self.shape.forms["slots" if self.selection == "scattered" else self.selection]
        requests = self.source.copies if isinstance(self.source, Window) else len(self.source)
        return bucket_of(form, self.shape, tuned_rows(form, self.shape, rows, requests), self.top_k, context)
