"""The ways to compute. Each module here is a `Backend`, and those that take the indexer have a `select` too."""

from typing import Any, Protocol

from torch import Tensor

from triton_qsa.problem import Case, Problem


class Backend(Protocol):
    def decline(self, case: Case) -> str | None:
        """Why it can't compute such calls exactly, or None if it can."""

    def run(self, problem: Problem, config: Any) -> tuple[Tensor, Tensor]:
        """The output and the LSE, which may be anything if it isn't needed. Nothing in the problem is empty."""
