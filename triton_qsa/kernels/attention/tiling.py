"""How a call is cut into tiles, chunks and splits, and the scratch that this needs. The host knows all of it."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.sizes import BLOCK_SIZE, DRAFT_ROWS, power_of_two, sort_size

PIPELINE_BYTES = 60 * 2**20
MAX_ENTRIES_PER_ROW = 1280  # Caps a union, so that 8,192 of the widest rows are planned in three chunks.

Buffer = tuple[tuple[int, ...], torch.dtype]


def padded_rows(queries: int, group: int) -> int:
    """The (query, head) rows that the tile kernels are compiled for."""
    return power_of_two(queries * group, 64)


class Plan(NamedTuple):
    """The plan's buffers. `union` describes the first four, and `codes` the rest."""

    entries: Tensor
    members: Tensor
    lengths: Tensor
    paged: Tensor
    codes: Tensor
    counts: Tensor
    tails: Tensor


@dataclass(frozen=True)
class Tiling:
    queries: int  # Rows in a tile.
    chunk_tiles: int  # Tiles that are planned and computed at a time.
    segments: int  # The most in a union.
    splits: int  # Programs that share a union.
    programs: int
    max_share: float

    # What the kernels are compiled for. None of these depends on the number of rows.
    rows: int
    lanes: int
    heads: int
    blocks: int

    plan: tuple[Buffer, ...]  # In the order of `Plan`.
    pipeline: tuple[Buffer, ...]  # In the order of the tile kernel's arguments.


@lru_cache(maxsize=1024)
def tiling(
    config: TileConfig, rows: int, group: int, kv_heads: int, dim: int, dtype: torch.dtype, top_k: int, cores: int
) -> Tiling:
    tile_rows, lanes = padded_rows(config.queries, group), power_of_two(config.queries, 16)
    segment = config.segment
    banks: list[Buffer] = [
        ((2, tile_rows, dim), dtype),  # packed_q
        ((2, segment, dim), dtype),  # packed_k
        ((2, segment, dim), dtype),  # packed_v
        ((1, tile_rows, lanes), torch.bfloat16),  # one_hot
        ((2, lanes, segment), torch.bfloat16),  # bias
        ((2, tile_rows, segment), torch.float32),  # scores
        ((2, tile_rows, segment), dtype),  # weights
        ((2, tile_rows, dim), torch.float32),  # partial
        ((4, 3, tile_rows), torch.float32),  # stats
        ((2, tile_rows, dim), torch.float32),  # acc
    ]
    if config.staged:
        cores = min(cores, PIPELINE_BYTES // sum(prod(shape) * kind.itemsize for shape, kind in banks))

    # Tiles shrink until the cores' last turn is full. With few rows, their unions are then split as well.
    # A multiple of DRAFT_ROWS keeps a request's draft rows together.
    turns = ceil(ceil(rows / config.queries) * kv_heads / cores)
    queries = min(config.queries, rows, DRAFT_ROWS * ceil(rows * kv_heads / (turns * cores * DRAFT_ROWS)))
    spare_cores = cores // (ceil(rows / queries) * kv_heads)
    max_share = 1.0 if spare_cores > 1 else config.max_share  # The row path would leave them idle.
    most = max(config.queries * MAX_ENTRIES_PER_ROW, DRAFT_ROWS * (top_k + 1))  # Small tiles hold unshared rows.
    entries = min(queries * (top_k * max_share + 1), most)
    segments = ceil(entries / (segment // BLOCK_SIZE))
    capacity = segments * segment // BLOCK_SIZE
    blocks = sort_size(top_k)
    tiles = min(ceil(rows / queries), config.chunk_mib * 2**20 // (4 * (2 * capacity + 2 + queries * (blocks + 2))))
    splits = max(min(spare_cores, segments), 1) if tiles * queries >= rows else 1  # Only one chunk may be split.
    programs = min(cores, tiles * kv_heads * splits)

    plan: tuple[Buffer, ...] = (
        *[((tiles, capacity), torch.int32)] * 2,
        *[((tiles,), torch.int32)] * 2,
        ((tiles * queries + 1, blocks), torch.float32),  # The merge reads ahead.
        *[((tiles * queries,), torch.int32)] * 2,
    )
    pipeline = tuple(((programs, *shape), kind) for shape, kind in banks if config.staged)
    heads = min(power_of_two(group, 2), 16)
    compiled_for = tile_rows, lanes, heads, blocks
    return Tiling(queries, tiles, segments, splits, programs, max_share, *compiled_for, plan, pipeline)
