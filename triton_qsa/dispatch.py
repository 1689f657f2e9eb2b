"""Which backend serves a call, and why."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import MappingProxyType

from torch import Tensor

from triton_qsa import machine, proof
from triton_qsa.backends import Backend, cann, torch, triton
from triton_qsa.problem import Case

BACKENDS: dict[str, Backend] = {"triton": triton, "cann": cann, "torch": torch}  # In order of preference.
VARIABLE = "TRITON_QSA_BACKEND"

logger = logging.getLogger("triton_qsa")


@dataclass(frozen=True)
class Decision:
    backend: str
    config: object  # The backend's configuration, a dataclass.
    source: str  # Where the configuration came from.
    reasons: Mapping[str, str]  # Why each other backend lost.

    def __str__(self) -> str:
        lost = "".join(f"\n  not {name}: {reason}" for name, reason in self.reasons.items())
        return f"{self.backend}, with {self.config} ({self.source}){lost}"


def describe(q: Tensor, k_cache: Tensor, v_cache: Tensor, width: int) -> Case:
    device, shape = q.device, k_cache.shape
    slots = shape[0] if len(shape) == 3 else shape[0] * shape[1]
    dense_dim = k_cache.stride()[-1] == v_cache.stride()[-1] == 1
    return Case(device, q.shape[1], shape[-2], shape[-1], width, slots, dense_dim, machine.capturing(device))


def decide(case: Case, backend: str) -> Decision:
    """Raises if a backend is named, in the call or the environment, and can't serve the case."""
    if backend == "auto":
        return _decide(case, os.environ.get(VARIABLE, "").strip().lower() or "auto", VARIABLE)
    return _decide(case, str(backend), "backend")


@lru_cache(maxsize=4096)
def _decide(case: Case, wanted: str, setting: str) -> Decision:
    if wanted == "auto":
        reasons = {name: _unsuitable(name, case) or backend.decline(case) for name, backend in BACKENDS.items()}
        winner = next(name for name, reason in reasons.items() if reason is None)
        otherwise = f"{winner} comes first"
    elif wanted in BACKENDS:
        if reason := BACKENDS[wanted].decline(case):
            raise RuntimeError(f"{setting}={wanted!r} can't serve this call: {reason}")
        reasons, winner, otherwise = {}, wanted, f"{setting}={wanted!r} was asked for"
    else:
        raise ValueError(f"{setting} must be one of {['auto', *BACKENDS]}, but is {wanted!r}")

    lost = {name: reasons.get(name) or otherwise for name in BACKENDS if name != winner}
    decision = Decision(winner, BACKENDS[winner].configure(case), "built-in default", MappingProxyType(lost))
    if setting == VARIABLE:
        _log_once(logging.INFO, f"({case.q_heads},{case.kv_heads}) heads of {case.dim} on {case.device}: {decision}")
    return decision


def _unsuitable(name: str, case: Case) -> str | None:
    """Why "auto" passes over a backend, even if it could run."""
    if name == "cann" and case.device.type != "npu":
        return f"it needs an NPU, and the tensors are on {case.device}"
    if name == "triton" and case.device.type == "cpu":
        return "on a CPU it only runs in Triton's interpreter, which is slow"
    if name == "triton" and case.device.type == "npu" and not proof.exists(case.device):
        reason = "the Triton kernels have not passed `triton-qsa check` on this device and software stack"
        _log_once(logging.WARNING, f"{reason}, so they are not used. Run it, then restart.")
        return reason
    return None


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)
