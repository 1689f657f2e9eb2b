"""Which configurations to try for one class of calls, and how the results rank. The caller supplies the times."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import asdict, replace

from triton_qsa.core.attention.config import (
    MAX_CHUNK_MIB,
    MAX_QUERIES,
    MAX_TILE_ROWS,
    STEP_TOKENS,
    Config,
    SelectConfig,
    TileConfig,
    safe_on_3_2,
)
from triton_qsa.core.op import PAGED_SELECT_OP, Key
from triton_qsa.dispatch.table import Candidate
from triton_qsa.kernels.attention.tiling import DRAFT_ROWS, padded_rows, tiling

MARGIN = 1.02  # What each change from the base must gain, so that noise doesn't multiply the kernels to compile.


def axes(key: Key, device_type: str) -> dict[str, tuple[Any, ...]]:
    """The values to try for each field, with the fields that matter most first."""
    options: dict[str, tuple[Any, ...]] = {
        "multibuffer": (None, False),
        "unit_flag": (None, True),
        "sync_solver": (None, False),
    }
    if device_type == "cuda":
        options = {"num_warps": (None, 4, 8), "num_stages": (None, 1, 3)}
    if key.shape.indexer:
        options.pop("unit_flag", None)  # The compilers use no unit flag for a masked store.
        return {"segment": (8192, 4096, 2048), "lines": (16, 32, 64, 128), "step": (256, 128, 64), **options}
    full, half = (min(rows // key.shape.group, MAX_QUERIES) for rows in (MAX_TILE_ROWS, MAX_TILE_ROWS // 2))
    least = 1 if key.rows <= DRAFT_ROWS else DRAFT_ROWS  # Unless cores are idle, draft rows should share a gather.
    return {
        "queries": (full, half, min(half, 16), min(full, least), 0),  # Past 16, the masks are twice as high.
        "segment": (128, 256, 512, 1024),
        "max_context": (1.0, 2.0, 4.0, 8.0),
        "max_share": (0.5, 0.7, 0.9, 1.0),
        "chunk_mib": (MAX_CHUNK_MIB, MAX_CHUNK_MIB // 2, MAX_CHUNK_MIB // 4),
        **options,
    }


def shared_kib(config: TileConfig, group: int, dim: int) -> int:
    """What the fused kernel needs of a GPU's shared memory: Q, and a step of K and of V for each stage."""
    return (padded_rows(config.queries, group) + (config.num_stages or 2) * 2 * STEP_TOKENS) * dim * 2 // 1024


def changes(config: Config, base: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value != getattr(base, name)}


def describe(config: Config, default: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in changes(config, default).items()) or "default"


@dataclass(frozen=True)
class Search:
    """Descends one field at a time. Its next step depends on the results alone, so it resumes from any of them."""

    key: Key
    base: Config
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

    def untried(self, times: Mapping[Candidate, float], failed: Collection[Candidate] = ()) -> list[Config]:
        """The neighbours of the best tiles so far that fit on chip, and would launch something new."""
        best = next((config for config in _configs(self.ranked(times)) if getattr(config, "queries", 1)), self.base)
        seen = {self._effect(config) for config in _configs([*times, *failed])}
        fields = axes(self.key, self.device_type)
        neighbours = [replace(best, **{name: value}) for name, values in fields.items() for value in values]
        found: dict[Hashable, Config] = {}
        for config in filter(self._fits, [self.base, *neighbours]):
            found.setdefault(self._effect(config), config)
        return [config for effect, config in found.items() if effect not in seen]

    def _fits(self, config: Config) -> bool:
        shape = self.key.shape
        if config.misfit(shape.group, self.device_type) or (self.line_3_2 and safe_on_3_2(config) != config):
            return False
        if isinstance(config, SelectConfig):
            return True
        return config.staged or not config.queries or shared_kib(config, shape.group, shape.dim) <= self.gpu_shared_kib

    def _effect(self, config: Config) -> Hashable:
        """Equal for configurations that make the same launches for these calls."""
        if isinstance(config, SelectConfig):
            return replace(config, step=64) if self.key.op == PAGED_SELECT_OP else config  # There, a step is a page.
        if not config.queries:
            return None
        _, shape, rows, width, table_tokens = self.key
        dtype = getattr(torch, shape.dtype)
        sizes = tiling(config, rows, shape.group, shape.kv_heads, shape.dim, dtype, width // 4, self.cores)
        read_whole = min(config.max_context * width, table_tokens)
        return sizes, config.segment, config.staged, read_whole, *config.options.items()


def _configs(candidates: Iterable[Candidate]) -> list[Config]:
    return [candidate for candidate in candidates if isinstance(candidate, Config)]
