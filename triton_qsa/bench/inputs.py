"""What each op supplies to the benchmark and the tuner: inputs that know their result, and the calls to time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.op import Shape

SAMPLED_ROWS = 64

Call = Callable[[], Any]


class UnsuitedError(ValueError):
    """A form can't take these inputs, or a rival is absent. There is no other reason to skip one of ours."""


class Inputs(ABC):
    """A sample of the rows is held to the reference. All are held to the torch backend, if it passes the sample."""

    device: torch.device
    useful_flops: int

    def __init__(self, rows: int) -> None:
        self.sampled_rows = torch.linspace(0, rows - 1, SAMPLED_ROWS).round().long().unique()
        self._take_sample()
        whole = self._by_torch() if len(self.sampled_rows) < rows else None
        self._whole = None if whole is None or self._sample_fault([whole]) else whole

    def mismatch(self, result: Sequence[Tensor]) -> str | None:
        """What is wrong with a result, or None."""
        if (fault := self._sample_fault(result)) or self._whole is None:
            return fault
        wrong = self._wrong_rows(result, self._whole).nonzero()
        return f"row {int(wrong[0])} differs from the torch backend's" if len(wrong) else None

    def error(self, result: Sequence[Tensor]) -> float | None:
        """The sample's relative L2 error, if the op's result is not exact."""
        return None

    @abstractmethod
    def _take_sample(self) -> None:
        """Computes the reference's result for `sampled_rows`."""

    @abstractmethod
    def _sample_fault(self, result: Sequence[Tensor]) -> str | None: ...

    @abstractmethod
    def _by_torch(self) -> Tensor: ...

    @abstractmethod
    def _wrong_rows(self, result: Sequence[Tensor], whole: Tensor) -> Tensor: ...


class Suite(NamedTuple):
    """An op's part of the benchmark. Each contender takes inputs in its own form, prepared outside the timing."""

    # For a shape, a workload's selection, whether that is to be scattered, and a device.
    make_inputs: Callable[[Shape, Blocks, bool, torch.device], Inputs]
    # By the form's name, a function of the backend and the inputs. A rival backend is timed on the last, or on the
    # first if it doesn't serve them all.
    ours: Mapping[str, Callable[[str, Any], Call]]
    # By device type and name. One that isn't installed raises ImportError, and one that refuses raises ValueError.
    peers: Mapping[str, Mapping[str, Callable[[Any], Call]]]
