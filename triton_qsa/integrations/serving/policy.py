"""Which calls are ours, and which stay with the server."""

import logging
from typing import NamedTuple

from torch import Tensor

from triton_qsa.backends import BACKENDS, TORCH
from triton_qsa.core import machine
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.core.log import log_once
from triton_qsa.core.op import Case
from triton_qsa.dispatch import choice
from triton_qsa.integrations.serving.switches import Switches
from triton_qsa.ops.checks import FLOATS


def ops_take(q: Tensor, cache: Tensor) -> bool:
    """Whether our ops take these dtypes."""
    return q.dtype == cache.dtype and q.dtype in FLOATS


class Server(NamedTuple):
    name: str
    package: str
    peers: frozenset[str]  # Its own kernels, by their names in a tuning table.
    matches: frozenset[str]  # Our backends that are no better than its own kernels.

    def stays(self, calls: str, reason: str, level: int = logging.WARNING) -> None:
        log_once(level, f"triton-qsa leaves {calls} to {self.name}: {reason}")

    def resorts(self, calls: str, reason: str) -> str:
        """Logs that the torch backend serves calls which the server's own kernel would refuse, and returns its name."""
        refused = f"which {self.name}'s kernel would refuse"
        log_once(logging.WARNING, f"triton-qsa uses slow, plain torch for {calls}, {refused}: {reason}")
        return TORCH

    def swapped(self, switches: Switches) -> Switches:
        """The parts asked for, less the indexer if the backend has none. A bad backend stops the server now."""
        if (scope := choice.lacking(INDEXER)) and "indexer" in switches.parts:
            self.stays("the selection", f"{choice.VARIABLE} is {choice.wanted('auto')}, which {scope}")
            return switches._replace(parts=switches.attention)
        return switches

    def can_attend(self, q: Tensor, k_cache: Tensor) -> bool:
        if ops_take(q, k_cache):
            return True
        self.stays("attention", f"the KV cache is {k_cache.dtype}, and the queries are {q.dtype}")
        return False

    def can_select(self, q: Tensor, keys: Tensor, batch_invariant: bool) -> bool:
        if batch_invariant:
            self.stays("the selection", "in batch-invariant mode, who serves must not depend on the batch's size")
        elif not ops_take(q, keys):
            self.stays("the selection", f"the index keys are {keys.dtype}, and the queries are {q.dtype}")
        else:
            return True
        return False

    def backend_for(self, case: Case, part: str, *, able: bool = True, as_timed: bool = True) -> str | None:
        """The ops' `backend` for calls of this case. If they stay with the server, it logs why and returns None.

        `able` is whether the server's own kernel takes them, and `as_timed` whether it would run as `tune` timed it.
        """
        named, level = BACKENDS.get(choice.wanted("auto")), logging.WARNING
        calls = f"some {part} with {case.shape}"
        if named and (gap := named.gap(case)):
            reason = f"{choice.VARIABLE} is {named.name}, which {gap}"
            if not able:
                return self.resorts(calls, reason)
        elif named or not able:
            return "auto"
        else:
            decision = choice.decide(case, "auto")
            if decision.backend in self.matches and machine.stack(case.device).device_type != "cpu":
                reason = "; ".join(f"not {name}, as {why}" for name, why in decision.reasons.items())
            elif as_timed and not self.peers.isdisjoint(decision.faster_peers):
                reason, level = "the tuning table measured its kernel as faster", logging.INFO
            else:
                return "auto"
        self.stays(calls, reason, level)
        return None
