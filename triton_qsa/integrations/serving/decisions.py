"""What a plugin has decided, so that one layer decides for the other layers and for later batches of the same sizes."""

from collections.abc import Hashable
from typing import TypeVar

MOST = 4096  # Prefill brings new sizes without end.

_Decision = TypeVar("_Decision")


class Decisions(dict[Hashable, _Decision]):
    """A key has all that its decision depends on: sizes, dtypes and modes. A decision never holds a tensor's data."""

    def keep(self, key: Hashable, decision: _Decision) -> _Decision:
        if len(self) >= MOST:
            self.clear()
        self[key] = decision
        return decision
