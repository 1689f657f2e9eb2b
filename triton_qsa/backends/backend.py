"""What a backend declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton_qsa.core.op import Case


@dataclass(frozen=True)
class Backend:
    name: str

    # For each op that it has, a function of the call and the configuration. No tensor of the call is empty.
    # Attention returns the output and the LSE, which may be anything if the call doesn't need it.
    ops: dict[str, Callable[[Any, Any], Any]]

    # Its one configuration, or None if the tuning tables choose among the op's `KernelConfig`s.
    config: object

    # Why it can't compute such calls exactly, or None if it can.
    limits: Callable[[Case], str | None] = lambda _: None

    # Where "auto" may choose it, and why not elsewhere. A backend that is asked for by name may run there too.
    device_types: tuple[str, ...] = ("npu", "cuda", "cpu")
    elsewhere: str = "it isn't made for {device}"

    syncs_for: str | None = None  # What it needs a sync with the host for, if anything. No graph can capture that.
    batch_invariant: bool = False  # Whether it can make a row's bits independent of the other rows.
    label: str = ""  # What the benchmark calls it, if not its name.

    @property
    def scope(self) -> str:
        return f"has {' and '.join(self.ops)} only"

    def decline(self, case: Case) -> str | None:
        """Why it can't serve such calls, or None."""
        if case.shape.op not in self.ops:
            return f"it {self.scope}"
        if reason := self.limits(case):
            return reason
        if case.capturing and self.syncs_for:
            return f"a graph is being captured, and {self.syncs_for} needs a sync with the host"
        if case.batch_invariant and not self.batch_invariant:
            return "the op doesn't promise that a row's bits are independent of the other rows"
        return None
