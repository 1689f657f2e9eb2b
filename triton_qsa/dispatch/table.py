"""The format of a tuning table, and reading and writing one. Every value is checked, and none is executed."""

import json
from collections.abc import Iterable
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from triton_qsa.core.attention.config import Config, SelectConfig, TileConfig
from triton_qsa.core.files import replace_file
from triton_qsa.core.machine import INTERPRETER, Stack
from triton_qsa.core.op import PAGED_SELECT_OP, SELECT_OP, Key, Op, Shape

FORMAT = 1
BACKENDS = ("triton", "cann", "torch")

Candidate = Config | str  # A configuration of our kernels, or the name of another backend or of a peer.
Positive = Annotated[int, Meta(ge=1, le=2**31)]


class Result(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    backend: str
    us: Annotated[float, Meta(gt=0)] | None = None
    config: TileConfig | None = None
    selector: SelectConfig | None = None  # In place of `config`, for the indexer.
    fault: str | None = None

    def __post_init__(self) -> None:
        if (self.backend == "triton") != (self.config is not None) + (self.selector is not None):
            raise ValueError('"triton" needs a config or a selector, and no other backend takes one')

    @classmethod
    def of(cls, candidate: Candidate, us: float | None = None, fault: str | None = None) -> "Result":
        backend = candidate if isinstance(candidate, str) else "triton"
        config = candidate if isinstance(candidate, TileConfig) else None
        selector = candidate if isinstance(candidate, SelectConfig) else None
        return cls(backend, us and float(f"{us:.5g}"), config, selector, fault)

    @property
    def kernel_config(self) -> Config | None:
        return self.config or self.selector

    @property
    def candidate(self) -> Candidate:
        return self.kernel_config or self.backend


class Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    op: Op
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
                raise ValueError(f"a winner or runner-up must be one of {BACKENDS} with no fault, not {result}")
            if result.config if self.key.shape.indexer else result.selector:
                raise ValueError("the indexer takes a selector, and attention a config")

    @classmethod
    def of(cls, key: Key, **fields: Any) -> "Entry":
        fields |= key._asdict()
        q_heads, kv_heads, dim, dtype, _ = fields.pop("shape")
        return cls(q_heads=q_heads, kv_heads=kv_heads, dim=dim, dtype=dtype, **fields)

    @property
    def key(self) -> Key:
        shape = Shape(self.q_heads, self.kv_heads, self.dim, self.dtype, self.op in (SELECT_OP, PAGED_SELECT_OP))
        return Key(self.op, shape, self.rows, self.width, self.table_tokens)

    @property
    def ranking(self) -> tuple[Result, ...]:
        return (self.winner, *self.runners_up) if self.winner else self.runners_up


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    device: str
    cann: str | None  # None off Ascend, and in a table that was made without CANN.
    triton: str
    note: str = ""
    entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        device_type = self.stack.device_type
        places: dict[Key, int] = {}
        for place, entry in enumerate(self.entries):
            configs = filter(None, (result.kernel_config for result in entry.ranking))
            faults = [config.misfit(entry.key.shape.group, device_type) for config in configs]
            if places.setdefault(entry.key, place) != place:
                faults.append(f"it is for the same calls as `$.entries[{places[entry.key]}]`")
            if entry.basis == "interpreted" and self.device != INTERPRETER:
                faults.append("its times are those of Triton's interpreter")
            if fault := next(filter(None, faults), None):
                raise ValueError(f"{fault} - at `$.entries[{place}]`")

    @property
    def stack(self) -> Stack:
        return Stack(self.device, self.cann, self.triton)

    def nearest(self, key: Key) -> Entry | None:
        """Of two that are as near, the one for larger calls, so that the order of the entries doesn't matter."""
        alike = {entry.key: entry for entry in self.entries if (entry.op, entry.q_heads) == (key.op, key.shape[0])}
        best = max(alike, key=lambda own: (-own.distance(key), own), default=None)
        return alike[best] if best and best.distance(key) < inf else None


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
    by_key = {entry.key: entry for entry in (*table.entries, *entries)}
    return msgspec.structs.replace(table, entries=tuple(by_key[key] for key in sorted(by_key)))
