"""A workspace is the memory that a call's kernels need beside its inputs and results. It lasts for that call alone."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor


class Buffer(NamedTuple):
    """One tensor of a workspace. It has the name of the kernel's parameter that takes it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def allocate(buffers: Iterable[Buffer], like: Tensor) -> dict[str, Tensor]:
    """Unwritten, from torch's allocator."""
    return {name: like.new_empty(shape, dtype=dtype) for name, shape, dtype in buffers}
