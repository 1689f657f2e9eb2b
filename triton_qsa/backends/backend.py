"""What a backend declares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from triton_qsa.core.op import Case


@dataclass(frozen=True)
class Backend:
    name: str

    # For each op that it has, a function of the call and the configuration. No tensor of the call is empty.
    # Attention returns the output and the LSE, which may be anything if the call doesn't need it.
    ops: dict[str, Callable[[Any, Any], Any]]

    # Its one configuration. It is None if it has none, or if the tuning tables choose among the op's `KernelConfig`s.
    config: object

    # Why it can't compute such calls exactly, or None if it can.
    limits: Callable[[Case], str | None] = lambda _: None

    # Why this machine lacks it, if that is usual and no fault.
    absence: Callable[[], str | None] = lambda: None

    # The public functions that it serves, if not all those of its ops.
    forms: tuple[str, ...] | None = None

    # Where "auto" may choose it, and why not elsewhere. A backend that is asked for by name may run there too.
    device_types: tuple[str, ...] = ("npu", "cuda", "cpu")
    elsewhere: str = "it isn't made for {device}"

    # For each op that needs a sync with the host, what for. No graph can capture that.
    syncs_for: dict[str, str] = field(default_factory=dict)

    needs_pass: bool = False  # Whether on an NPU "auto" waits until `check` has passed it there.
    batch_invariant: bool = False  # Whether it can make a row's bits independent of the other rows.
    label: str = ""  # What the benchmark calls it, if not its name.

    @property
    def scope(self) -> str:
        return f"has {' and '.join(self.ops)} only"

    def _lack(self, case: Case) -> str | None:
        """How it lacks the case's public function."""
        if case.shape.op not in self.ops:
            return self.scope
        return None if self.forms is None or case.bucket.form in self.forms else f"has no {case.bucket.form}"

    def _sync_in_graph(self, case: Case) -> str | None:
        return self.syncs_for.get(case.shape.op) if case.capturing else None

    def gap(self, case: Case) -> str | None:
        """What it lacks for a whole part of a server's work, whatever the shapes are."""
        return self._lack(case) or ("can't serve a graph" if self._sync_in_graph(case) else None)

    def decline(self, case: Case) -> str | None:
        """Why it can't serve such calls, or None."""
        if lack := self._lack(case):
            return f"it {lack}"
        if reason := self.absence() or self.limits(case):
            return reason
        if purpose := self._sync_in_graph(case):
            return f"a graph is being captured, and {purpose} needs a sync with the host"
        if case.batch_invariant and not self.batch_invariant:
            return "the op doesn't promise that a row's bits are independent of the other rows"
        return None
