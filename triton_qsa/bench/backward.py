"""Inputs for attention's backward pass, and what is timed on them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from triton_qsa.backends import TORCH
from triton_qsa.bench.attention import random_batch
from triton_qsa.bench.inputs import Call, Inputs, Suite, UnsuitedError
from triton_qsa.bench.workloads import Batch, as_pack, scatter
from triton_qsa.core.attention.arguments import Blocks, Documents
from triton_qsa.core.attention.reference import MAX_RELATIVE_L2, relative_l2
from triton_qsa.core.backward import reference
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.ops import compute

MAX_HEAD_ERROR = 0.05  # Of one head's gradient at one token, relative to its own size plus the mean size.


class BackwardInputs(Inputs):
    """If the requests are whole documents, they are packed, and the form that takes blocks is the packed op's."""

    def __init__(self, batch: Batch, scattered: bool = False) -> None:
        self.device, self._scattered = batch.q.device, scattered
        self._blocks: tuple[list[Tensor], int | None]
        if pack := as_pack(batch):
            self._qkv, self._blocks = pack[:3], (list(pack[3:]), None)
            self._slots = Documents.of(*pack[3:]).slots(slice(None), 1, len(batch.q)).int()
        else:
            self._qkv, self._blocks, self._slots = batch[:3], (list(batch[3:]), BLOCK_SIZE), batch.as_slots()[3]
        self.packed = bool(pack)
        if scattered:
            self._slots = scatter(self._slots.cpu(), self._qkv[1].shape[:-2].numel()).to(self.device)
        out, lse = compute.attend_slots(*self._qkv, self._slots, None, TORCH, True, False, False)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=out.dtype).to(self.device)
        self._results = [out, lse, grad, torch.zeros_like(lse)]
        self.useful_flops = 10 * out[0].numel() * int((self._slots >= 0).sum())
        super().__init__(len(out))

    def call(self, backend: str, blocks: bool) -> Call:
        if blocks and self._scattered:
            raise UnsuitedError("it takes blocks, and these are single slots")
        selection = self._blocks if blocks else ([self._slots], None)
        return partial(compute.differentiate, *self._qkv, self._results, *selection, None, backend)

    def check_packed_forward(self, backend: str) -> None:
        """No trial of the forward pass has a pack, as only those who train need one."""
        out, _ = compute.attend_pack(*self._qkv, *self._blocks[0], None, backend, False, False, False)
        if not relative_l2(out, self._results[0].cpu().double()) < MAX_RELATIVE_L2:
            raise RuntimeError("the output of packed_sparse_attention differs from the torch backend's")

    def error(self, result: Sequence[Tensor]) -> float:
        return relative_l2(result[0][self.sampled_rows], self._expected[0])

    def mismatch(self, result: Sequence[Tensor]) -> str | None:
        if (fault := super().mismatch(result)) or self._whole is None:
            return fault
        for name, own, right in zip(("dk", "dv"), result[1:], self._of_caches, strict=True):
            if len(wrong := self._wrong_rows([own.flatten(0, -3)], right.flatten(0, -3)).nonzero()):
                return f"{name} of slot {int(wrong[0])} differs from the torch backend's"
        return None

    def _take_sample(self) -> None:
        """The reference knows dk and dv only if the sample has every row."""
        rows, (q, k, v) = self.sampled_rows, self._qkv
        found = reference.gradients((q[rows], k, v), self._slots[rows].tolist(), [self._results[2][rows]])
        self._expected = found if len(rows) == len(q) else found[:1]

    def _sample_fault(self, result: Sequence[Tensor]) -> str | None:
        return reference.mismatch([result[0][self.sampled_rows], *result[1:]], self._expected)

    def _by_torch(self) -> Tensor:
        dq: Tensor
        dq, *self._of_caches = self.call(TORCH, blocks=False)()
        return dq

    def _wrong_rows(self, result: Sequence[Tensor], whole: Tensor) -> Tensor:
        errors, sizes = (x.float().norm(dim=2) for x in (result[0] - whole, whole))
        return (~(errors <= MAX_HEAD_ERROR * (sizes + sizes.mean()))).any(1)


def _make_inputs(shape: Shape, blocks: Blocks, scattered: bool, device: torch.device) -> BackwardInputs:
    return BackwardInputs(random_batch(shape, blocks, device), scattered)


SUITE = Suite(
    _make_inputs,
    ours={
        "block backward": lambda backend, inputs: inputs.call(backend, blocks=True),
        "token backward": lambda backend, inputs: inputs.call(backend, blocks=False),
    },
    peers={},
)
