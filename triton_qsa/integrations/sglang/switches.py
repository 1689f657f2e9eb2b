"""The environment variables that turn the plugin on."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

SWAP = "TRITON_QSA_SGLANG"
NATIVE = "SGLANG_NPU_QSA_NATIVE_PREFILL"
RECORD = "TRITON_QSA_RECORD"

PARTS = ("prefill", "decode", "indexer")
TRUE = ("1", "true", "yes", "on", "t", "y")
FALSE = ("0", "false", "no", "off", "f", "n")


class Switches(NamedTuple):
    parts: tuple[str, ...]
    native_prefill: bool
    record: Path | None

    @property
    def attention(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if part != "indexer")


def read_switches(environment: Mapping[str, str]) -> Switches | None:
    """None if the plugin is off."""
    swap, native = (environment.get(name, "").strip().lower() or "0" for name in (SWAP, NATIVE))
    booleans = f"true ({', '.join(TRUE)}) or false ({', '.join(FALSE)})"
    if native not in TRUE + FALSE:
        raise ValueError(f"{NATIVE} must be {booleans}, but is {environment[NATIVE]!r}")
    names = {"prefill"} if swap in TRUE else set() if swap in FALSE else {name.strip() for name in swap.split(",")}
    if not names <= {*PARTS, "all"}:
        choices = f"{booleans}, all, or a comma-separated list of {', '.join(PARTS)}"
        raise ValueError(f"{SWAP} must be {choices}, but is {environment[SWAP]!r}")
    parts = tuple(part for part in PARTS if names & {part, "all"})
    record = environment.get(RECORD, "").strip()
    switches = Switches(parts, native in TRUE, Path(record).expanduser().absolute() if record else None)
    return switches if parts or switches.native_prefill else None
