"""The kernels' limits and tunable sizes. Importing this needs no Triton."""

from dataclasses import dataclass
from functools import cache

DIMS = (64, 128, 256)
MAX_INDEX = 2**30
MAX_TILE_ROWS = 128  # (query, head) rows whose fp32 accumulator, at dimension 256, fills Ascend's L0C.
MAX_QUERIES = 32  # The bits of a mask.


@dataclass(frozen=True)
class TileConfig:
    queries: int  # Neighbouring rows in a tile. With fewer than 2, every row takes the row path.
    segment: int = 512  # Tokens of a union that go through the pipeline at a time.
    max_share: float = 0.9  # The largest union worth a tile, as a share of its rows' lists laid end to end.


@cache
def default_config(group: int) -> TileConfig:
    return TileConfig(queries=min(MAX_TILE_ROWS // group, MAX_QUERIES))
