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

from triton_qsa.backends import BACKENDS, TORCH, TRITON, is_rival
from triton_qsa.backends.backend import Backend
from triton_qsa.core import machine
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.log import log_once
from triton_qsa.core.op import Case
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import Journal
from triton_qsa.dispatch.lookup import Suggestion
from triton_qsa.dispatch.table import Candidate, Result

VARIABLE = "TRITON_QSA_BACKEND"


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


class Records(NamedTuple):
    """What `check` and `tune` have left for a device."""

    folder: Path | None
    journal: Journal | None
    problem: str | None  # Why one of them can't be read, with the remedy.


@cache
def _records(device: torch.device, folder: Path | None, problem: str | None) -> Records:
    journal = Journal(device, folder) if folder else None
    return Records(folder, journal, journal.problem if journal else problem)


def read_records(device: torch.device) -> Records:
    return _records(device, *lookup.usable_folder())


def decide(case: Case, backend: str) -> Decision:
    """Raises if a backend is named, in the call or the environment, and can't serve the case."""
    return _decide(case, str(backend), os.environ.get(VARIABLE), os.environ.get(lookup.VARIABLE))


def wanted(backend: str) -> str:
    """What a call's `backend` means, given the environment."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto" if backend == "auto" else backend
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"{_setting(backend)} must be one of {['auto', *BACKENDS]}, but is {name!r}")
    return name


def lacking(op: str) -> str | None:
    """If the variable names a backend that has no such op, what that backend has instead."""
    backend = BACKENDS.get(wanted("auto"))
    return backend.scope if backend and op not in backend.ops else None


def _setting(backend: str) -> str:
    return VARIABLE if backend == "auto" else "backend"


@lru_cache(maxsize=4096)
def _decide(case: Case, backend: str, *_environment: str | None) -> Decision:
    records = read_records(case.device)
    decision = choose(case, backend, records)
    if records.problem:
        log_once(logging.WARNING, f"The ops run, but {records.problem}.")
    elif records.folder and (absence := lookup.absence(machine.stack(case.device), records.folder)):
        log_once(logging.WARNING, absence)
    if decision.warning:
        log_once(logging.WARNING, decision.warning)
    if decision.path and case.row_cause and not case.batch_invariant and wanted(backend) == "auto":
        log_once(logging.WARNING, f"Calls with {case.shape} take the slow row path, as {case.row_cause}.")
    if backend == "auto":
        log_once(logging.INFO, f"{case.shape} on {case.device}: {decision}")
    return decision


def choose(case: Case, backend: str, records: Records) -> Decision:
    """As `decide`, with no cache and no log."""
    stack, reasons = machine.stack(case.device), _excluded(case, backend, records)
    if case.batch_invariant:
        offered = lookup.batch_invariant_suggestions(case.shape, stack)
    else:
        offered = list(lookup.suggestions(case.bucket, stack, records.folder))
    offered = [suggestion for suggestion in offered if suggestion.backend not in reasons]
    if overtaking := case.row_cause and _before_the_row_path(offered):
        offered.insert(0, overtaking)
    doubts = [_doubt(records.journal, case, s.candidate, wanted(backend) == "auto") for s in offered]
    place = doubts.index(None) if None in doubts else 0  # A named backend runs, whatever its record.
    winner = offered[place]
    if winner is overtaking:
        reasons.setdefault(TRITON, f"the whole call would take its slow row path, as {case.row_cause}")
    for suggestion, doubt in zip(offered, doubts, strict=True):
        reasons.setdefault(suggestion.backend, doubt or _beaten(suggestion, winner))
    del reasons[winner.backend]

    warning = f"The first choice, {offered[0].backend}, isn't used: {doubts[0]}." if place else None
    config = winner.candidate if winner.backend == TRITON else BACKENDS[winner.backend].config
    lost = MappingProxyType(reasons)
    return Decision(winner.backend, config, winner.source, lost, warning, winner.faster_peers, *_path(case, config))


def _excluded(case: Case, backend: str, records: Records) -> dict[str, str]:
    """The backends that may not serve the case, whatever the tables say, and why."""
    asked = wanted(backend)
    if asked == "auto":
        found = {name: _unsuitable(own, case, records) for name, own in BACKENDS.items()}
        return {name: why for name, why in found.items() if why}
    reason = f"{_setting(backend)}={asked!r} was asked for"
    if backend == "auto" and (scope := lacking(case.shape.op)):  # The user may be turning the Triton kernels off.
        asked, reason = TORCH, f"{reason}, and {asked} {scope}"
    if why := BACKENDS[asked].decline(case):
        raise RuntimeError(f"{_setting(backend)}={asked!r} can't serve this call: {why}")
    return {name: reason for name in BACKENDS if name != asked}


def _unsuitable(backend: Backend, case: Case, records: Records) -> str | None:
    """Why "auto" passes over a backend."""
    device_type = machine.stack(case.device).device_type
    if case.shape.op in backend.ops and device_type not in backend.device_types:
        return backend.elsewhere.format(device=case.device)
    needs_pass = backend.needs_pass and device_type == "npu"
    if needs_pass and records.problem and not is_rival(backend.name):
        return records.problem
    if (why := backend.decline(case)) or not (needs_pass and is_rival(backend.name)):
        return why
    # A rival has one configuration, so its record speaks for every suggestion.
    return records.problem or _doubt(records.journal, case, backend.name, True)


def _before_the_row_path(offered: Sequence[Suggestion]) -> Suggestion | None:
    """A rival, unless a table ranks the row path itself above it. The tile path's rank says nothing of that."""
    first = next((s for s in offered if is_rival(s.backend) or s.row_path), None)
    return first if first and is_rival(first.backend) else None


def _path(case: Case, config: object) -> tuple[str | None, str | None]:
    """`Decision.path` and `Decision.cause`."""
    if not isinstance(config, TileConfig):
        return None, case.row_cause
    if config.queries and not case.row_cause:
        return "tile", None
    return "row", case.row_cause or ("batch_invariant is set" if case.batch_invariant else "the table chose queries=0")


def _doubt(journal: Journal | None, case: Case, candidate: Candidate, needs_pass: bool) -> str | None:
    """A kernel that hangs or faults inside a server can't be caught, so on an NPU it must have passed elsewhere."""
    shape, backend = case.shape, BACKENDS[Result.of(candidate).backend]
    if candidate != TORCH and journal and (fault := journal.fault(shape, candidate)):
        return f"it failed on this stack ({fault})"
    untried = backend.needs_pass and not (journal and journal.passed(shape, candidate))
    if untried and needs_pass and machine.stack(case.device).device_type == "npu":
        return f"it hasn't passed on this stack yet. Run `triton-qsa check{shape.check_options}`, then restart"
    return None


def _beaten(loser: Suggestion, winner: Suggestion) -> str:
    if loser.source == winner.source and loser.us and winner.us:
        return f"the table has {loser.us:g} us for it, and {winner.us:g} us for {winner.backend}"
    return f"{winner.backend} comes first"
