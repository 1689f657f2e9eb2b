"""How the indexer is checked and tuned."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import msgspec
import torch

from triton_qsa.autotune.trials import Trial
from triton_qsa.autotune.tunable import Axes, Tunable, compiler_axes, in_every_form
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexInputs
from triton_qsa.bench.inputs import Call
from triton_qsa.bench.workloads import request_rows
from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.indexer.op import PAGED_SELECT_OP
from triton_qsa.core.op import Bucket, Shape
from triton_qsa.core.sizes import BLOCK_SIZE, is_decode

WORKLOADS = {
    "decode": (Request(8_000, 1),) * 4,
    "long decode": (Request(250_000, 1),) * 4,
    "decode and verify": (Request(32_000, 1),) * 16 + (Request(32_000, 4),) * 4,
    "short chunk": (Request(32_000, 256),),
    "later chunk": (Request(24_000, 8_000),),
    "long context": (Request(250_000, 8_000),),
}


class Indexer(Tunable):
    workloads = WORKLOADS

    def timed_forms(self, trial: Trial) -> list[Trial]:
        """The one that SGLang would call."""
        return [replace(trial, selection="paged" if is_decode(trial.size[0], len(trial.requests)) else "packed")]

    def own_proving_trials(self, shape: Shape) -> list[Trial]:
        return in_every_form(Trial("long", shape, (Request(300_000, 3), Request(100_000, 700))))

    def check_trials(self, shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
        requests = (Request(40_000, 2), Request(5, 1)) if tiny else (Request(140_000, 300), Request(2000, 257))
        for shape in shapes:
            yield Trial("two requests", shape, requests, selection="packed")
            yield Trial("decode", shape, (Request(2500 if tiny else 140_000, 2),), selection="paged")

    def inputs(self, trial: Trial, device: torch.device) -> IndexInputs:
        requests, positions = request_rows(trial.requests)
        requests = requests.long() if trial.int64 else requests
        return IndexInputs(requests, positions, trial.shape, trial.top_k, device, paged=trial.selection == "paged")

    def call(self, trial: Trial, inputs: IndexInputs, backend: str, return_lse: bool) -> Call:
        return inputs.call(backend)

    def width(self, trial: Trial) -> int:
        return trial.size[1] // BLOCK_SIZE

    def axes(self, bucket: Bucket, device_type: str) -> Axes:
        # The compilers use no unit flag for a masked store.
        options = {name: values for name, values in compiler_axes(device_type).items() if name != "unit_flag"}
        return {"segment": (8192, 4096, 2048), "lines": (16, 32, 64, 128), "step": (256, 128, 64), **options}

    def effect(self, config: SelectConfig, bucket: Bucket, cores: int) -> Hashable:
        """In the paged form, a step is always a page."""
        return msgspec.structs.replace(config, step=64) if bucket.form == PAGED_SELECT_OP else config
