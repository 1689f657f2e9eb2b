"""Which configurations to try for one class of calls, and how the results rank. The caller supplies the times."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.op import Bucket
from triton_qsa.dispatch.table import Candidate

MARGIN = 1.02  # What each change from the base must gain, so that noise doesn't multiply the kernels to compile.


def changes(config: KernelConfig, base: KernelConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value != getattr(base, name)}


def describe(config: KernelConfig, default: KernelConfig) -> str:
    return " ".join(f"{name}={value}" for name, value in changes(config, default).items()) or "default"


@dataclass(frozen=True)
class Search:
    """Descends one field at a time. Its next step depends on the results alone, so it resumes from any of them."""

    bucket: Bucket
    base: KernelConfig
    device_type: str
    cores: int
    gpu_shared_kib: int = 0
    line_3_2: bool = False  # Of triton-ascend.

    def ranked(self, times: Mapping[Candidate, float]) -> list[Candidate]:
        def cost(candidate: Candidate) -> float:
            return times[candidate] * MARGIN ** (
                0 if isinstance(candidate, str) else len(changes(candidate, self.base))
            )

        return sorted(times, key=cost)

    def untried(self, times: Mapping[Candidate, float], failed: Collection[Candidate] = ()) -> list[KernelConfig]:
        """The neighbours of the best tiles so far that fit on chip, and would launch something new."""
        best = next((config for config in _configs(self.ranked(times)) if getattr(config, "queries", 1)), self.base)
        seen = {self._effect(config) for config in _configs([*times, *failed])}
        fields = TUNABLE[self.bucket.shape.op].axes(self.bucket, self.device_type)
        neighbours = [replace(best, **{name: value}) for name, values in fields.items() for value in values]
        found: dict[Hashable, KernelConfig] = {}
        for config in filter(self._fits, [self.base, *neighbours]):
            found.setdefault(self._effect(config), config)
        return [config for effect, config in found.items() if effect not in seen]

    def _fits(self, config: KernelConfig) -> bool:
        shape = self.bucket.shape
        if config.misfit(shape.group, self.device_type) or (self.line_3_2 and config.safe_on_3_2() != config):
            return False
        return TUNABLE[shape.op].fits_gpu(config, shape, self.gpu_shared_kib)

    def _effect(self, config: KernelConfig) -> Hashable:
        return TUNABLE[self.bucket.shape.op].effect(config, self.bucket, self.cores)


def _configs(candidates: Iterable[Candidate]) -> list[KernelConfig]:
    return [candidate for candidate in candidates if isinstance(candidate, KernelConfig)]
