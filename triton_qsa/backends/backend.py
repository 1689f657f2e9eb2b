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

    capturable: bool = True  # Whether it can run while a graph is captured.
    label: str = ""  # What the benchmark calls it, if not its name.

    @property
    def scope(self) -> str:
        return f"has {' and '.join(self.ops)} only"

    def decline(self, case: Case) -> str | None:
        """Why it can't serve such calls, or None."""
        return self.limits(case) if case.shape.op in self.ops else f"it {self.scope}"
