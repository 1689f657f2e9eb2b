"""Runs a launcher at full size, on tensors that have no data. So a sync with the host raises."""

import weakref
from contextlib import nullcontext

import msgspec
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, TokenSlots
from triton_qsa.core.attention.config import default_config
from triton_qsa.kernels.attention import launch
from triton_qsa.kernels.common import packing, target

ALLOCATE = packing.allocate  # Other tests have a stand-in for it.


def empty_call(op, rows, heads, top_k):
    def meta(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q = meta(rows, heads[0], 256, dtype=torch.bfloat16)
    k, v = meta(500_000, 64, heads[1], 512, dtype=torch.bfloat16).chunk(2, -1)
    selection = {
        "blocks": Blocks(meta(rows, top_k), meta(64, 4096), meta(rows), meta(rows), 4),
        "slots": TokenSlots(meta(rows, 4 * top_k + 3)),
    }[op]
    return AttentionCall(q, k, v, selection, 1 / 16, True)


class DryRun(TorchDispatchMode):
    """Finds the peak bytes of new tensors, and lists the kernels' grids and the torch ops that do work."""

    def __init__(self, monkeypatch, cores):
        super().__init__()
        self.held, self.peak, self.grids, self.ops = 0, 0, [], []
        monkeypatch.setattr(torch.Tensor, "new_empty", torch._C.TensorBase.new_empty)  # No poison.
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda _, grid: lambda *a, **k: self.grids.append(grid))
        monkeypatch.setattr(target, "launching_on", lambda _: nullcontext())
        monkeypatch.setattr(packing, "allocate", ALLOCATE)
        monkeypatch.setattr(target, "cores", lambda _: cores)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for new in () if op.is_view or op._schema.is_mutable else tree_leaves(result):
            self.hold(new.nbytes)
            weakref.finalize(new, self.hold, -new.nbytes)
        self.ops += [op] * (not op.is_view and "empty" not in str(op))
        return result

    def hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def repeat(self, function, *arguments):
        """`ops` covers a first call, and the rest a second. The first also makes tensors that would have no data."""
        with self:
            function(*arguments)
        self.grids.clear()
        self.peak = before = self.held
        with self:
            out = tree_leaves(function(*arguments))[0]
        self.bytes = self.peak - before - out.nbytes

    def attend(self, op, rows, heads, top_k, **changes):
        config = msgspec.structs.replace(default_config(heads[0] // heads[1], "npu"), **changes)
        self.repeat(launch.attend, empty_call(op, rows, heads, top_k), config)
