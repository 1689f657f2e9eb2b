"""The ways to compute. `triton`, `cann` and `torch` are each a `Backend`; those with an indexer have a `select`."""

from typing import Any, Protocol

from torch import Tensor

from triton_qsa.core.attention.arguments import Case, Problem


class Backend(Protocol):
    def decline(self, case: Case) -> str | None:
        """Why it can't compute such calls exactly, or None if it can."""

    def run(self, problem: Problem, config: Any) -> tuple[Tensor, Tensor]:
        """The output and the LSE, which may be anything if it isn't needed. Nothing in the problem is empty."""
