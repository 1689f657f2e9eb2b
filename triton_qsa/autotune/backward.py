"""How attention's backward pass is checked and tuned."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.trials import TINY_TOP_K, Trial
from triton_qsa.autotune.tunable import Axes
from triton_qsa.bench.backward import BackwardInputs
from triton_qsa.bench.catalogue import TOP_K, Request
from triton_qsa.bench.inputs import Call
from triton_qsa.core.attention.config import MAX_TILE_ROWS, STEP_TOKENS, TileConfig
from triton_qsa.core.op import Bucket, Shape
from triton_qsa.kernels.attention.tiling import padded_rows


def _pack(*documents: int) -> tuple[Request, ...]:
    return tuple(Request(0, tokens) for tokens in documents)


WORKLOADS = {"short pack": _pack(701, 320), "long pack": _pack(12_001, 3_000, 998)}


class Backward(Attention):
    workloads = WORKLOADS

    def timed_forms(self, trial: Trial) -> list[Trial]:
        """Only the one that takes blocks, which is what trainers have."""
        return [trial]

    def own_proving_trials(self, shape: Shape) -> list[Trial]:
        return [Trial("pack", shape, _pack(5, 2_501, 1, 130))]

    def check_trials(self, shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
        pack, top_k = (_pack(3, 22), TINY_TOP_K) if tiny else (_pack(3, 2_501), TOP_K // 4)
        for shape in shapes:
            yield Trial("pack", shape, pack, top_k, path="tile" if shape.group <= MAX_TILE_ROWS else "row")
        yield Trial("a prefix", shapes[0], (Request(301, 10),), top_k, "slots")

    def inputs(self, trial: Trial, device: torch.device) -> Any:
        return BackwardInputs(self.batch(trial, device))

    def call(self, trial: Trial, inputs: Any, backend: str, return_lse: bool) -> Call:
        if inputs.packed:
            inputs.check_packed_forward(backend)
        call: Call = inputs.call(backend, blocks=trial.selection == "blocks")
        return call

    def axes(self, bucket: Bucket, device_type: str) -> Axes:
        """Longer segments would need too large a workspace, and no tile is worth leaving to the row path."""
        axes = super().axes(bucket, device_type)
        kept: Axes = {name: axes[name] for name in ("max_context", "multibuffer", "num_warps") if name in axes}
        return {"queries": axes["queries"][:2], "segment": (256, 512), **kept}

    def fits_gpu(self, config: TileConfig, shape: Shape, shared_kib: int) -> bool:
        """The fused kernel's shared memory holds Q, the output's gradient, a step of K and of V, and two of weights."""
        rows = padded_rows(config.queries, shape.group)
        return config.staged or ((rows + STEP_TOKENS) * shape.dim + rows * STEP_TOKENS) * 4 // 1024 <= shared_kib
