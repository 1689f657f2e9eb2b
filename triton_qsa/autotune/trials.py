"""The inputs that `check` and `tune` run, described so that a worker process can build them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from triton_qsa.bench.catalogue import PAGE_SIZE, Request
from triton_qsa.bench.selections import read_windows
from triton_qsa.bench.workloads import is_decode, make_blocks, page_window
from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.attention.config import MAX_TILE_ROWS, SORT_SIZES
from triton_qsa.core.op import Key, Shape, key_of, selection_key

SEED = 2  # Not the benchmark's, so that it never runs on what was tuned on.
LONG = Request(57_726, 7_810)

# A key can't tell decode from verify, so one workload has both.
TUNING_WORKLOADS = {
    "decode": (Request(8_000, 1),) * 4,
    "decode and verify": (Request(8_000, 1),) * 16 + (Request(8_000, 4),) * 4,
    "short chunk": (Request(16_000, 256),),
    "first chunk": (Request(0, 4_000),),
    "later chunk": (Request(8_000, 8_000),),
    "long context": (Request(56_000, 8_000),),
}
INDEXER_WORKLOADS = {
    "decode": (Request(8_000, 1),) * 4,
    "long decode": (Request(250_000, 1),) * 4,
    "decode and verify": (Request(32_000, 1),) * 16 + (Request(32_000, 4),) * 4,
    "short chunk": (Request(32_000, 256),),
    "later chunk": (Request(24_000, 8_000),),
    "long context": (Request(250_000, 8_000),),
}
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
    top_k: int = 512
    selection: str = "blocks"  # Or "slots" or "scattered", for the token op. For the indexer, "packed" or "paged".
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
    def key(self) -> Key:
        rows, context = self.size
        if self.shape.indexer:
            return selection_key(self.shape, rows, self.top_k, context // 4, self.selection == "paged")
        table_tokens = -(-context // PAGE_SIZE) * PAGE_SIZE if self.selection == "blocks" else None
        return key_of(self.shape, rows, 4 * self.top_k + 3, table_tokens)


def _both_ops(trial: Trial) -> tuple[Trial, Trial]:
    if trial.shape.indexer:
        return replace(trial, selection="packed"), replace(trial, selection="paged")
    return trial, replace(trial, selection="slots")


def tuning_trials(shape: Shape, top_k: int, tiny: bool) -> dict[Key, Trial]:
    workloads = INDEXER_WORKLOADS if shape.indexer else TUNING_WORKLOADS
    workloads, top_k = (TINY_WORKLOADS, TINY_TOP_K) if tiny else (workloads, top_k)
    trials: list[Trial] = []
    for name, requests in workloads.items():
        trial = Trial(name, shape, requests, top_k)
        if shape.indexer:
            trials.append(replace(trial, selection="paged" if is_decode(trial.size[0], len(requests)) else "packed"))
        else:
            trials += _both_ops(trial)
    return {trial.key: trial for trial in trials}


def window_trials(shape: Shape, path: Path, copies: int) -> dict[Key, Trial]:
    """For each key that the file has windows for, the one with the median number of distinct blocks."""
    by_key = defaultdict(list)
    for name, (indices, positions) in read_windows(path).items():
        # The journal knows a trial by its name, which must change with its contents.
        digest = hashlib.sha256(indices.numpy().tobytes() + positions.numpy().tobytes()).hexdigest()[:8]
        window = Window(path, name, copies, (copies * len(positions), int(positions.max()) + 1))
        distinct = len(indices.unique())
        for trial in _both_ops(Trial(f"{name} x{copies} {digest}", shape, window, indices.shape[1])):
            by_key[trial.key].append((distinct, name, trial))
    return {key: sorted(windows)[len(windows) // 2][-1] for key, windows in by_key.items()}


def proving_trials(shape: Shape, tiny: bool) -> Iterator[Trial]:
    """They reach every kernel that a configuration launches, at every width, and each way through them."""
    if tiny:
        yield from _both_ops(Trial("prefill", shape, (Request(99, 5), Request(5, 3)), TINY_TOP_K))
        return
    for top_k in SORT_SIZES:
        requests = Request(5, 257), Request(4 * top_k - 100, 300), Request(36 * top_k, 900), Request(12 * top_k, 1)
        yield from _both_ops(Trial("prefill", shape, requests, top_k))
        yield from _both_ops(Trial("decode", shape, (Request(12 * top_k, 2),), top_k, int64=True))
    if shape.indexer:
        yield from _both_ops(Trial("long", shape, (Request(300_000, 3), Request(100_000, 700))))
    else:
        yield Trial("no blocks", shape, (Request(3001, 70),), selection="scattered")


def check_trials(shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
    """For every backend."""
    if attention := [shape for shape in shapes if not shape.indexer]:
        yield from _attention_checks(attention, tiny)
    requests = (Request(40_000, 2), Request(5, 1)) if tiny else (Request(140_000, 300), Request(2000, 257))
    for shape in (shape for shape in shapes if shape.indexer):
        yield Trial("two requests", shape, requests, selection="packed")
        yield Trial("decode", shape, (Request(2500 if tiny else 140_000, 2),), selection="paged")


def _attention_checks(shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
    """Even the interpreter gets the first shape at full width."""
    first, last = shapes[0], shapes[-1]
    top_k = TINY_TOP_K if tiny else 512
    mixed = (Request(99, 5), Request(5, 5)) if tiny else (Request(6016, 1000), Request(5, 257))
    other_dtype = last._replace(dtype="float16" if last.dtype == "bfloat16" else "bfloat16")
    for trial in (
        *_both_ops(Trial("one request", first, (Request(6016, 8 if tiny else 257),))),
        *(Trial("two requests", shape, mixed, top_k) for shape in shapes[1:]),
        Trial("few rows", other_dtype, (Request(301, 10),), top_k),
        Trial("in place", last, (Request(1001, 4 if tiny else 1000),)),
        Trial("split", last, (Request(3001, 4),), selection="slots"),
    ):
        yield replace(trial, path="tile" if trial.shape.group <= MAX_TILE_ROWS else "row")
    yield Trial("no blocks", first, (Request(3001, 3),), top_k, "scattered", "row")


def full_trials(shape: Shape) -> tuple[Trial, ...]:
    return _both_ops(Trial("full", shape, (LONG,)))[: 1 if shape.indexer else 2]
