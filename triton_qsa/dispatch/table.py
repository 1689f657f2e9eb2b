"""The format of a tuning table, and reading and writing one. Every value is checked, and none is executed."""

import json
from collections.abc import Iterable
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from triton_qsa.backends import BACKENDS, TRITON
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.files import replace_file
from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.core.machine import INTERPRETER, Stack
from triton_qsa.core.op import Bucket, Shape

FORMAT = 1

# The format names every form of every op. An entry's `op` is one of these.
Form = Literal[
    "block_sparse_attention",
    "sparse_attention",
    "block_sparse_attention_backward",
    "sparse_attention_backward",
    "select_blocks",
    "select_paged_blocks",
]
SHAPES = {form: shape for shape in (AttentionShape, BackwardShape, IndexerShape) for form in shape.forms.values()}

Candidate = KernelConfig | str  # A configuration of our kernels, or the name of another backend or of a peer.
Positive = Annotated[int, Meta(ge=1, le=2**31)]


class Result(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    backend: str
    us: Annotated[float, Meta(gt=0)] | None = None
    config: TileConfig | None = None
    selector: SelectConfig | None = None  # In place of `config`, for the indexer.
    fault: str | None = None

    def __post_init__(self) -> None:
        if (self.backend == TRITON) != (self.config is not None) + (self.selector is not None):
            raise ValueError('"triton" needs a config or a selector, and no other backend takes one')

    @classmethod
    def of(cls, candidate: Candidate, us: float | None = None, fault: str | None = None) -> "Result":
        backend = candidate if isinstance(candidate, str) else TRITON
        config = candidate if isinstance(candidate, TileConfig) else None
        selector = candidate if isinstance(candidate, SelectConfig) else None
        return cls(backend, us and float(f"{us:.5g}"), config, selector, fault)

    @property
    def kernel_config(self) -> KernelConfig | None:
        return self.config or self.selector

    @property
    def candidate(self) -> Candidate:
        return self.kernel_config or self.backend


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    op: Form
    q_heads: Positive
    kv_heads: Positive
    dim: Positive
    dtype: Literal["bfloat16", "float16"]
    rows: Positive
    width: Positive
    table_tokens: Annotated[int, Meta(ge=0, le=2**31)]
    basis: Literal["measured", "modelled", "untuned", "interpreted"]
    note: str = ""
    winner: Result | None  # None if every candidate failed.
    runners_up: tuple[Result, ...] = ()
    peers: tuple[Result, ...] = ()  # Other projects' kernels, which dispatch doesn't call.
    failures: tuple[Result, ...] = ()

    def __post_init__(self) -> None:
        for result in self.ranking:
            if result.backend not in BACKENDS or result.fault:
                raise ValueError(f"a winner or runner-up must be one of {tuple(BACKENDS)} with no fault, not {result}")
            if result.kernel_config and not isinstance(result.kernel_config, SHAPES[self.op].config):
                raise ValueError("the indexer takes a selector, and attention a config")

    @classmethod
    def of(cls, bucket: Bucket, **fields: Any) -> "Entry":
        fields |= bucket._asdict()
        return cls(op=fields.pop("form"), **msgspec.structs.asdict(fields.pop("shape")), **fields)

    @property
    def bucket(self) -> Bucket:
        shape = SHAPES[self.op](self.q_heads, self.kv_heads, self.dim, self.dtype)
        return Bucket(self.op, shape, self.rows, self.width, self.table_tokens)

    @property
    def ranking(self) -> tuple[Result, ...]:
        return (self.winner, *self.runners_up) if self.winner else self.runners_up


class Table(Struct, frozen=True, dict=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    device: str
    cann: str | None  # None off Ascend, and in a table that was made without CANN.
    triton: str
    note: str = ""
    entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        device_type = self.stack.device_type
        places: dict[Bucket, int] = {}
        for place, entry in enumerate(self.entries):
            configs = filter(None, (result.kernel_config for result in entry.ranking))
            faults = [config.misfit(entry.bucket.shape.group, device_type) for config in configs]
            if places.setdefault(entry.bucket, place) != place:
                faults.append(f"it is for the same calls as `$.entries[{places[entry.bucket]}]`")
            if entry.basis == "interpreted" and self.device != INTERPRETER:
                faults.append("its times are those of Triton's interpreter")
            if fault := next(filter(None, faults), None):
                raise ValueError(f"{fault} - at `$.entries[{place}]`")

    @property
    def stack(self) -> Stack:
        return Stack(self.device, self.cann, self.triton)

    @cached_property
    def _by_form_and_shape(self) -> dict[tuple[str, Shape], dict[Bucket, Entry]]:
        found: dict[tuple[str, Shape], dict[Bucket, Entry]] = {}
        for entry in self.entries:
            found.setdefault(entry.bucket[:2], {})[entry.bucket] = entry
        return found

    def nearest(self, bucket: Bucket) -> Entry | None:
        """Of two that are as near, the one for larger calls, so that the order of the entries doesn't matter."""
        alike = self._by_form_and_shape.get(bucket[:2], {})
        best = max(alike, key=lambda own: (-own.distance(bucket), own), default=None)
        return alike[best] if best and best.distance(bucket) < inf else None


class TableError(ValueError):
    pass


def read(path: Path) -> Table:
    try:
        data = json.loads(path.read_bytes())
        found = data.get("format") if isinstance(data, dict) else None
        if isinstance(found, int) and found != FORMAT:
            raise ValueError(f"it has format {found}, and this triton-qsa reads format {FORMAT}")
        return msgspec.convert(data, Table)
    except (OSError, ValueError, RecursionError) as error:
        raise TableError(f"{path} is not a usable tuning table: {error}") from None


def write(path: Path, table: Table) -> None:
    """One line for each result."""

    def entry_text(entry: dict[str, Any]) -> str:
        lists = {name: entry.pop(name) for name in ("runners_up", "peers", "failures") if name in entry}
        parts = [f'"winner": {json.dumps(entry.pop("winner"))}']
        for name, results in lists.items():
            parts.append(f'"{name}": [' + ",".join(f"\n    {json.dumps(result)}" for result in results) + "]")
        return ",\n  ".join([json.dumps(entry, ensure_ascii=False)[:-1], *parts]) + "}"

    fields = msgspec.to_builtins(table)
    entries = ",".join(f"\n {entry_text(entry)}" for entry in fields.pop("entries"))
    replace_file(path, f'{json.dumps(fields, ensure_ascii=False)[:-1]}, "entries": [{entries}\n]}}\n'.encode())


def merged(table: Table, entries: Iterable[Entry]) -> Table:
    """With these entries in place of those for the same calls."""
    by_bucket = {entry.bucket: entry for entry in (*table.entries, *entries)}
    return msgspec.structs.replace(table, entries=tuple(by_bucket[bucket] for bucket in sorted(by_bucket)))
