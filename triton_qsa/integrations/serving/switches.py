"""The environment variables that turn a plugin on. Servers read them in every process, so this imports little."""

import os
from pathlib import Path
from typing import NamedTuple

RECORD = "TRITON_QSA_RECORD"

PARTS = ("prefill", "decode", "indexer")
TRUE = ("1", "true", "yes", "on", "t", "y")
FALSE = ("0", "false", "no", "off", "f", "n")
_BOOLEANS = f"true ({', '.join(TRUE)}) or false ({', '.join(FALSE)})"


class Switches(NamedTuple):
    parts: tuple[str, ...]
    record: Path | None

    @property
    def attention(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if part != "indexer")

    def swaps(self, part: str, batch_invariant: bool) -> bool:
        """A mixed batch decodes through prefill, so a row's bits are its own only if both have the same kernel."""
        return part in self.parts or bool(batch_invariant and self.attention)


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower() or "0"


def read_flag(name: str) -> bool:
    if _value(name) not in TRUE + FALSE:
        raise ValueError(f"{name} must be {_BOOLEANS}, but is {os.environ[name]!r}")
    return _value(name) in TRUE


def read_switches(name: str) -> Switches:
    """`name` is the server's own variable."""
    swap = _value(name)
    named = {"prefill"} if swap in TRUE else set() if swap in FALSE else {part.strip() for part in swap.split(",")}
    if not named <= {*PARTS, "all"}:
        choices = f"{_BOOLEANS}, all, or a comma-separated list of {', '.join(PARTS)}"
        raise ValueError(f"{name} must be {choices}, but is {os.environ[name]!r}")
    record = os.environ.get(RECORD, "").strip()
    parts = tuple(part for part in PARTS if named & {part, "all"})
    return Switches(parts, Path(record).expanduser().absolute() if record else None)
