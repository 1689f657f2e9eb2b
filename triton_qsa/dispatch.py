"""Which backend serves a call, with what configuration, and why. It never tunes, and reads no tensor's data."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from triton_qsa import machine
from triton_qsa.backends import Backend, cann, triton
from triton_qsa.backends import torch as torch_backend
from triton_qsa.kernels.config import TileConfig
from triton_qsa.key import Key, Shape, all_keys, key_of
from triton_qsa.problem import Case
from triton_qsa.tuning import lookup
from triton_qsa.tuning.journal import Journal
from triton_qsa.tuning.lookup import Suggestion
from triton_qsa.tuning.shapes import options_for

BACKENDS: dict[str, Backend] = {"triton": triton, "cann": cann, "torch": torch_backend}
VARIABLE = "TRITON_QSA_BACKEND"
_FIXED_CONFIGS = {"cann": cann.CannConfig(), "torch": torch_backend.TorchConfig()}

logger = logging.getLogger("triton_qsa")
_journal = cache(Journal)


@dataclass(frozen=True)
class Decision:
    backend: str
    config: object  # The backend's configuration.
    source: str  # Where the choice came from.
    reasons: Mapping[str, str]  # Why each other backend lost.
    warning: str | None = None  # Why a configuration that should have served didn't.

    def __str__(self) -> str:
        lost = "".join(f"\n  not {name}: {reason}" for name, reason in self.reasons.items())
        return f"{self.backend}, with {self.config} ({self.source}){lost}"


@cache
def shape_of(q_heads: int, kv_heads: int, dim: int, dtype: torch.dtype) -> Shape:
    return Shape(q_heads, kv_heads, dim, str(dtype).removeprefix("torch."))


def describe(q: Tensor, k_cache: Tensor, v_cache: Tensor, width: int, page_table: Tensor | None) -> Case:
    device, (rows, q_heads, dim), pool = q.device, q.shape, k_cache.shape
    table_tokens = None if page_table is None else page_table.shape[1] * pool[1]
    key = key_of(shape_of(q_heads, pool[-2], dim, q.dtype), rows, width, table_tokens)
    slots = pool[0] if len(pool) == 3 else pool[0] * pool[1]
    dense_dim = k_cache.stride()[-1] == v_cache.stride()[-1] == 1
    return Case(device, key, width, slots, dense_dim, machine.capturing(device))


def typical(device: torch.device, key: Key) -> Case:
    return Case(device, key, key.width + 3, 65_536, True, False)


def decide(case: Case, backend: str) -> Decision:
    """Raises if a backend is named, in the call or the environment, and can't serve the case."""
    return _decide(case, *_wanted(backend), os.environ.get(lookup.VARIABLE))


def tile_configs(device: torch.device, shape: Shape, backend: str) -> list[TileConfig]:
    """Every configuration with which Triton may come to serve a shape, in a graph or outside one."""
    (wanted, setting), folder = _wanted(backend), lookup.user_folder()
    in_graph = wanted == "auto" and machine.stack(device).device_type == "npu"  # Then CANN steps aside.
    cases = (typical(device, key)._replace(capturing=in_graph) for key in all_keys(shape))
    configs = dict.fromkeys(_choose(case, wanted, setting, folder).config for case in cases)
    return [config for config in configs if isinstance(config, TileConfig)]


def _wanted(backend: str) -> tuple[str, str]:
    """The backend, and the setting that names it."""
    if backend == "auto":
        return os.environ.get(VARIABLE, "").strip().lower() or "auto", VARIABLE
    return str(backend), "backend"


@lru_cache(maxsize=4096)
def _decide(case: Case, wanted: str, setting: str, _folder_setting: str | None) -> Decision:
    folder = lookup.user_folder()
    decision = _choose(case, wanted, setting, folder)
    for warning in filter(None, (lookup.absence(machine.stack(case.device), folder), decision.warning)):
        _log_once(logging.WARNING, warning)
    if setting == VARIABLE:
        _log_once(logging.INFO, f"{case.key.shape} on {case.device}: {decision}")
    return decision


def _choose(case: Case, wanted: str, setting: str, folder: Path) -> Decision:
    if wanted not in ("auto", *BACKENDS):
        raise ValueError(f"{setting} must be one of {['auto', *BACKENDS]}, but is {wanted!r}")
    if wanted == "auto":
        reasons = {name: why for name in BACKENDS if (why := _unsuitable(name, case) or BACKENDS[name].decline(case))}
    elif why := BACKENDS[wanted].decline(case):
        raise RuntimeError(f"{setting}={wanted!r} can't serve this call: {why}")
    else:
        reasons = {name: f"{setting}={wanted!r} was asked for" for name in BACKENDS if name != wanted}

    journal = _journal(case.device, folder)
    offered = [s for s in lookup.suggestions(case.key, machine.stack(case.device), folder) if s.backend not in reasons]
    doubts = [_doubt(journal, case, suggestion, needs_pass=wanted == "auto") for suggestion in offered]
    place = doubts.index(None) if None in doubts else 0  # A named backend runs, whatever its record.
    winner = offered[place]
    for suggestion, doubt in zip(offered, doubts, strict=True):
        reasons.setdefault(suggestion.backend, doubt or _beaten(suggestion, winner))
    del reasons[winner.backend]

    warning = doubts[0] and f"The first choice, {offered[0].backend}, isn't used: {doubts[0]}."
    config = winner.candidate if winner.backend == "triton" else _FIXED_CONFIGS[winner.backend]
    return Decision(winner.backend, config, winner.source, MappingProxyType(reasons), warning if place else None)


def _unsuitable(name: str, case: Case) -> str | None:
    """Why "auto" passes over a backend, even if it could run."""
    device_type = machine.stack(case.device).device_type
    if name == "cann" and device_type != "npu":
        return f"it needs an NPU, and the tensors are on {case.device}"
    if name == "triton" and device_type == "cpu":
        return "here it only runs in Triton's interpreter, which is slow"
    return None


def _doubt(journal: Journal, case: Case, suggestion: Suggestion, needs_pass: bool) -> str | None:
    """A kernel that hangs or faults inside a server can't be caught, so on an NPU it must have passed elsewhere."""
    shape, candidate = case.key.shape, suggestion.candidate
    if candidate != "torch" and (fault := journal.fault(shape, candidate)):
        return f"it failed on this stack ({fault})"
    untried = suggestion.backend == "triton" and not journal.passed(shape, candidate)
    if untried and needs_pass and machine.stack(case.device).device_type == "npu":
        return f"it hasn't passed on this stack yet. Run `triton-qsa check{options_for(shape)}`, then restart"
    return None


def _beaten(loser: Suggestion, winner: Suggestion) -> str:
    if loser.source == winner.source and loser.us and winner.us:
        return f"the table has {loser.us:g} us for it, and {winner.us:g} us for {winner.backend}"
    return f"{winner.backend} comes first"


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)
