"""Which backend serves a call, with what configuration, and why. It never tunes, and reads no tensor's data."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.backends import Backend, cann, triton
from triton_qsa.backends import torch as torch_backend
from triton_qsa.cli.shapes import options_for
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import Case, Scoring
from triton_qsa.core.attention.config import SORT_SIZES, Config, TileConfig
from triton_qsa.core.log import log_once
from triton_qsa.core.op import Key, Shape, all_keys, key_of, selection_key
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import Journal
from triton_qsa.dispatch.lookup import Suggestion
from triton_qsa.kernels.attention.tiling import row_cause

BACKENDS: dict[str, Backend] = {"triton": triton, "cann": cann, "torch": torch_backend}
VARIABLE = "TRITON_QSA_BACKEND"
_FIXED_CONFIGS = {"cann": cann.CannConfig(), "torch": torch_backend.TorchConfig()}


@dataclass(frozen=True)
class Decision:
    backend: str
    config: object  # The backend's configuration.
    source: str  # Where the choice came from.
    reasons: Mapping[str, str]  # Why each other backend lost.
    warning: str | None  # Why a configuration that should have served didn't.
    faster_peers: tuple[str, ...]  # Other projects' kernels that the table measured as faster.
    path: str | None  # "tile" or "row" for Triton's attention. On the tile path, single rows may still take the other.
    cause: str | None  # Why Triton takes the row path for the whole call, or would if it served.

    def __str__(self) -> str:
        lost = "".join(f"\n  not {name}: {reason}" for name, reason in self.reasons.items())
        path = "" if not self.path else f"\n  path: {self.path}" + (f", as {self.cause}" if self.cause else "")
        return f"{self.backend}, with {self.config} ({self.source}){path}{lost}"


class _Records(NamedTuple):
    """What `check` and `tune` have left for a device."""

    folder: Path | None
    journal: Journal | None
    problem: str | None  # Why one of them can't be read, with the remedy.


@cache
def _records(device: torch.device, folder: Path | None, problem: str | None) -> _Records:
    journal = Journal(device, folder) if folder else None
    return _Records(folder, journal, journal.problem if journal else problem)


@cache
def shape_of(q_heads: int, kv_heads: int, dim: int, dtype: torch.dtype, indexer: bool = False) -> Shape:
    return Shape(q_heads, kv_heads, dim, str(dtype).removeprefix("torch."), indexer)


def describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    width: int,
    page_table: Tensor | None,
    batch_invariant: bool,
    block_size: int = 4,
    scale: float | None = None,
) -> Case:
    device, (rows, q_heads, dim), pool = q.device, q.shape, k_cache.shape
    table_tokens = None if page_table is None else page_table.shape[1] * pool[1]
    key = key_of(shape_of(q_heads, pool[-2], dim, q.dtype), rows, width, table_tokens)
    dense_dim = k_cache.stride()[-1] == v_cache.stride()[-1] == 1
    cause = row_cause(k_cache, v_cache, q_heads // pool[-2], width, None if page_table is None else block_size, scale)
    return Case(device, key, width, dense_dim, machine.capturing(device), batch_invariant, 0, 0, cause)


def describe_scoring(scoring: Scoring) -> Case:
    (rows, heads, dim), table, longest = scoring.q.shape, scoring.page_table, scoring.longest
    key = selection_key(shape_of(heads, 1, dim, scoring.q.dtype, True), rows, scoring.top_k, longest, table is not None)
    room = max(longest * (1 if table is None else len(table)), len(scoring.keys))
    room = 1 << room.bit_length() >> 1  # Or every new count of keys would be a new case.
    dense_dim, page_size = scoring.keys.stride(-1) == 1, 0 if table is None else scoring.keys.shape[1]
    return Case(scoring.q.device, key, scoring.top_k, dense_dim, False, False, room, page_size)


def typical(device: torch.device, key: Key) -> Case:
    width = min(key.width // 4, SORT_SIZES[-1]) if key.shape.indexer else key.width + 3
    return Case(device, key, width, dense_dim=True, capturing=False, batch_invariant=False)


def decide(case: Case, backend: str) -> Decision:
    """Raises if a backend is named, in the call or the environment, and can't serve the case."""
    return _decide(case, str(backend), os.environ.get(VARIABLE), os.environ.get(lookup.VARIABLE))


def warm(
    device: torch.device, shape: Shape, backend: str, index_dtypes: Sequence[torch.dtype], top_ks: Sequence[int]
) -> None:
    configs = triton_configs(device, shape, backend)  # It raises for a named backend that can't serve.
    if not machine.interpreting():
        for config in configs:
            triton.warmup(shape, device, config, index_dtypes, [k for k in top_ks if 0 < k <= SORT_SIZES[-1]])


def triton_configs(device: torch.device, shape: Shape, backend: str) -> list[Config]:
    """Every configuration with which Triton may come to serve a shape, in a graph or outside one.

    Any of them compiles the row path too, which is all that a batch-invariant call needs.
    """
    records = _records(device, *lookup.usable_folder())
    in_graph = wanted(backend) == "auto" and machine.stack(device).device_type == "npu"  # Then CANN steps aside.
    cases = (typical(device, key)._replace(capturing=in_graph) for key in all_keys(shape))
    configs = dict.fromkeys(_choose(case, backend, records).config for case in cases)
    return [config for config in configs if isinstance(config, Config)]


def wanted(backend: str) -> str:
    """What a call's `backend` means, given the environment."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto" if backend == "auto" else backend
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"{_setting(backend)} must be one of {['auto', *BACKENDS]}, but is {name!r}")
    return name


def lacks_indexer(backend: str) -> bool:
    """Whether the variable names, for this `backend`, one that has attention only."""
    name = wanted(backend)
    return backend == "auto" and name != "auto" and not hasattr(BACKENDS[name], "select")


def _setting(backend: str) -> str:
    return VARIABLE if backend == "auto" else "backend"


@lru_cache(maxsize=4096)
def _decide(case: Case, backend: str, *_environment: str | None) -> Decision:
    records = _records(case.device, *lookup.usable_folder())
    decision = _choose(case, backend, records)
    if records.problem:
        log_once(logging.WARNING, f"The ops run, but {records.problem}.")
    elif records.folder and (absence := lookup.absence(machine.stack(case.device), records.folder)):
        log_once(logging.WARNING, absence)
    if decision.warning:
        log_once(logging.WARNING, decision.warning)
    if decision.path and case.row_cause and not case.batch_invariant and wanted(backend) == "auto":
        log_once(logging.WARNING, f"Calls with {case.key.shape} take the slow row path, as {case.row_cause}.")
    if backend == "auto":
        log_once(logging.INFO, f"{case.key.shape} on {case.device}: {decision}")
    return decision


def _choose(case: Case, backend: str, records: _Records) -> Decision:
    stack, reasons = machine.stack(case.device), _excluded(case, backend, records)
    if case.batch_invariant:
        offered = lookup.batch_invariant_suggestions(case.key.shape, stack)
    else:
        offered = list(lookup.suggestions(case.key, stack, records.folder))
    offered = [suggestion for suggestion in offered if suggestion.backend not in reasons]
    if overtaking := case.row_cause and _before_the_row_path(offered):
        offered.insert(0, overtaking)
    doubts = [_doubt(records.journal, case, suggestion, wanted(backend) == "auto") for suggestion in offered]
    place = doubts.index(None) if None in doubts else 0  # A named backend runs, whatever its record.
    winner = offered[place]
    if winner is overtaking:
        reasons.setdefault("triton", f"the whole call would take its slow row path, as {case.row_cause}")
    for suggestion, doubt in zip(offered, doubts, strict=True):
        reasons.setdefault(suggestion.backend, doubt or _beaten(suggestion, winner))
    del reasons[winner.backend]

    warning = f"The first choice, {offered[0].backend}, isn't used: {doubts[0]}." if place else None
    config = winner.candidate if winner.backend == "triton" else _FIXED_CONFIGS[winner.backend]
    lost = MappingProxyType(reasons)
    return Decision(winner.backend, config, winner.source, lost, warning, winner.faster_peers, *_path(case, config))


def _excluded(case: Case, backend: str, records: _Records) -> dict[str, str]:
    """The backends that may not serve the case, whatever the tables say, and why."""
    asked = wanted(backend)
    if asked == "auto":
        found = {name: _unsuitable(name, case, records) or BACKENDS[name].decline(case) for name in BACKENDS}
        return {name: why for name, why in found.items() if why}
    reason = f"{_setting(backend)}={asked!r} was asked for"
    if case.key.shape.indexer and lacks_indexer(backend):  # The user may be turning the Triton kernels off.
        asked, reason = "torch", f"{reason}, and {asked} has attention only"
    if why := BACKENDS[asked].decline(case):
        raise RuntimeError(f"{_setting(backend)}={asked!r} can't serve this call: {why}")
    return {name: reason for name in BACKENDS if name != asked}


def _unsuitable(name: str, case: Case, records: _Records) -> str | None:
    """Why "auto" passes over a backend, even if it could run."""
    device_type = machine.stack(case.device).device_type
    if name == "cann" and not case.key.shape.indexer and device_type != "npu":
        return f"it needs an NPU, and the tensors are on {case.device}"
    if name == "triton" and device_type == "cpu":
        return "here it only runs in Triton's interpreter, which is slow"
    return records.problem if name == "triton" and device_type == "npu" else None  # There it needs a pass.


def _before_the_row_path(offered: Sequence[Suggestion]) -> Suggestion | None:
    """CANN, unless a table ranks the row path itself above it. The tile path's place says nothing of the row path."""
    first = next((s for s in offered if s.backend == "cann" or s.row_path), None)
    return first if first and first.backend == "cann" else None


def _path(case: Case, config: object) -> tuple[str | None, str | None]:
    """`Decision.path` and `Decision.cause`."""
    if not isinstance(config, TileConfig):
        return None, case.row_cause
    if config.queries and not case.row_cause:
        return "tile", None
    return "row", case.row_cause or ("batch_invariant is set" if case.batch_invariant else "the table chose queries=0")


def _doubt(journal: Journal | None, case: Case, suggestion: Suggestion, needs_pass: bool) -> str | None:
    """A kernel that hangs or faults inside a server can't be caught, so on an NPU it must have passed elsewhere."""
    shape, candidate = case.key.shape, suggestion.candidate
    if candidate != "torch" and journal and (fault := journal.fault(shape, candidate)):
        return f"it failed on this stack ({fault})"
    untried = suggestion.backend == "triton" and not (journal and journal.passed(shape, candidate))
    if untried and needs_pass and machine.stack(case.device).device_type == "npu":
        return f"it hasn't passed on this stack yet. Run `triton-qsa check{options_for(shape)}`, then restart"
    return None


def _beaten(loser: Suggestion, winner: Suggestion) -> str:
    if loser.source == winner.source and loser.us and winner.us:
        return f"the table has {loser.us:g} us for it, and {winner.us:g} us for {winner.backend}"
    return f"{winner.backend} comes first"
