"""The kernels' limits and tunable sizes. Importing this needs no Triton."""

from dataclasses import dataclass
from functools import cache

DIMS = (64, 128, 256)
MAX_INDEX = 2**30
MAX_TILE_ROWS = 128  # (query, head) rows whose fp32 accumulator, at dimension 256, fills Ascend's L0C.
MAX_QUERIES = 31  # The bits of a mask, less one that the plan needs.
SORT_SIZES = (512, 1024, 2048)  # Blocks in a row. Wider rows take the row path.
STEP_TOKENS = 64  # Gathered or multiplied at a time. The cube reads pages in place if they hold at least as many.


@dataclass(frozen=True)
class TileConfig:
    queries: int  # The most rows in a tile. With none, every row takes the row path.
    staged: bool  # Whether tiles go through Ascend's pipeline, or through the fused kernel that suits a GPU.
    segment: int  # Tokens of a union that go through the pipeline at a time, and the least that a split gets.
    max_share: float  # The largest union worth a tile, as a share of its rows' lists laid end to end.
    max_context: float  # The longest context to read whole, as a multiple of a row's selection.


@cache
def default_config(group: int, device_type: str) -> TileConfig:
    """The interpreter gets Ascend's."""
    queries = min(MAX_TILE_ROWS // group, MAX_QUERIES)
    if device_type == "cuda":
        return TileConfig(queries, staged=False, segment=128, max_share=0.9, max_context=1.0)
    # Ascend pays by the copy, so a tile's gather of whole blocks beats the row path even with no sharing.
    return TileConfig(queries, staged=True, segment=512, max_share=1.0, max_context=2.0)
