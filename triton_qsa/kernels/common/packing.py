"""Puts all the buffers of a call's workspace into one allocation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.jit import TensorWrapper

from triton_qsa.kernels.common.workspace import Buffer

ALIGNMENT = 512  # In bytes, as torch's allocators for an NPU and a GPU give it.


class Packing(NamedTuple):
    starts: list[tuple[Buffer, int]]  # In bytes.
    nbytes: int


def pack(lives: Iterable[tuple[Buffer, Sequence[int]]]) -> Packing:
    """Each buffer comes with the launches that use it, in the order of first use. It may replace one that has ended."""
    starts = []
    ends: list[tuple[int, int]] = []  # Of each buffer so far: in bytes, and as a launch.
    for buffer, launches in lives:
        start = max((end for end, last in ends if last >= launches[0]), default=0)
        starts.append((buffer, start))
        ends.append((start + buffer.nbytes + -buffer.nbytes % ALIGNMENT, launches[-1]))
    return Packing(starts, max((end for end, _ in ends), default=0))


class Pointer(TensorWrapper):
    """A buffer inside an allocation. It takes a tenth of a tensor's time to make.

    Triton takes any object with `data_ptr` and `dtype` as a pointer. Its interpreter reads `base`, and under the
    profiler, triton-ascend's launcher calls `size`.
    """

    def __init__(self, memory: Tensor, buffer: Buffer, start: int) -> None:
        self.memory, self.buffer, self.start, self.dtype = memory, buffer, start, buffer.dtype

    def data_ptr(self) -> int:
        return self.memory.data_ptr() + self.start

    def size(self) -> tuple[int, ...]:
        return self.buffer.shape

    @property
    def base(self) -> Tensor:
        return self.memory[self.start // self.memory.itemsize :]


def allocate(packing: Packing, like: Tensor) -> list[Any]:
    """Unwritten, from torch's allocator."""
    memory = like.new_empty(packing.nbytes // 4, dtype=torch.int32)
    return [Pointer(memory, buffer, start) for buffer, start in packing.starts]
