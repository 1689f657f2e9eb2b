"""The limits and tunable sizes of the attention kernels."""

from functools import cache
from typing import Annotated, Literal

from msgspec import Meta

from triton_qsa.core.config import KernelConfig

MAX_TILE_ROWS = 128  # (query, head) rows whose fp32 accumulator, at dimension 256, fills Ascend's L0C.
MAX_QUERIES = 31  # The bits of a mask, less one that the plan needs.
MAX_CHUNK_MIB = 56  # The plan gets less where the whole workspace would otherwise come near to 128 MiB.
STEP_TOKENS = 64  # Gathered at a time. The cube reads pages in place if they hold a multiple of this.
CODE_PADDING = 256  # Unused codes after each of the plan's sorted rows, as the merge reads so far ahead.
WIDE_STEP_TOKENS = 128  # Multiplied at a time, once they are gathered.


class TileConfig(KernelConfig, frozen=True):
    # The most rows in a tile. With none, every row takes the row path.
    queries: Annotated[int, Meta(ge=0, le=MAX_QUERIES)]
    # Whether tiles go through Ascend's pipeline, or through the fused kernel that suits a GPU.
    staged: bool
    # Tokens of a union that go through the pipeline at a time, and the least that a split gets.
    segment: Literal[128, 256, 512, 1024]
    # The largest union worth a tile, as a share of its rows' lists laid end to end.
    max_share: Annotated[float, Meta(gt=0, le=1)]
    # The longest context to plan from bitmaps, and to read whole where it is dense, as a multiple of a row's selection.
    max_context: Annotated[float, Meta(ge=0, le=MAX_QUERIES)]
    # The plan's workspace, which sets how many rows are planned and computed at a time.
    chunk_mib: Annotated[int, Meta(ge=1, le=MAX_CHUNK_MIB)] = MAX_CHUNK_MIB

    def misfit(self, group: int, device_type: str) -> str | None:
        if self.queries * group > MAX_TILE_ROWS:
            return f"{self.queries} queries of {group} heads are over the {MAX_TILE_ROWS} rows that fit on chip"
        if device_type == "npu" and not self.staged:
            return "only the staged kernel fits Ascend's memories"
        return super().misfit(group, device_type)


@cache
def default_config(group: int, device_type: str) -> TileConfig:
    queries = min(MAX_TILE_ROWS // group, MAX_QUERIES)
    if device_type == "cuda":
        return TileConfig(queries, staged=False, segment=128, max_share=0.9, max_context=1.0)
    # Ascend pays by the copy, so a tile's gather of whole blocks beats the row path even with no sharing.
    return TileConfig(queries, staged=True, segment=512, max_share=1.0, max_context=8.0)
