"""How a call is cut into tiles, chunks and splits, and the workspace that this needs. The host knows all of it."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import torch

from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.sizes import BLOCK_SIZE, DRAFT_ROWS, power_of_two, sort_size
from triton_qsa.kernels.common.workspace import Buffer

WORKSPACE_BYTES = 60 * 2**20  # The tile kernel's.
MAX_ENTRIES_PER_ROW = 1280  # Caps a union, so that 8,192 of the widest rows are planned in three chunks.


def padded_rows(queries: int, group: int) -> int:
    """The (query, head) rows that the tile kernels are compiled for."""
    return power_of_two(queries * group, 64)


@dataclass(frozen=True)
class Tiling:
    queries: int  # Rows in a tile.
    chunk_tiles: int  # Tiles that are planned and computed at a time.
    segments: int  # The most in a union.
    splits: int  # Programs that share a union.
    programs: int
    max_share: float

    # What the kernels are compiled for, as powers of two. None of these depends on the number of rows.
    rows: int  # (query, head) pairs in a tile.
    lanes: int  # Queries in a tile.
    heads: int  # Query heads that are handled at a time.
    blocks: int  # Blocks in a row.

    plan: tuple[Buffer, ...]
    workspace: tuple[Buffer, ...]  # The tile kernel's. The fused kernel needs none.
    parts: tuple[Buffer, ...]  # The splits' results. There are none if no union is split.


def _workspace(programs: int, rows: int, lanes: int, segment: int, dim: int, dtype: torch.dtype) -> tuple[Buffer, ...]:
    """What the tile kernel's stages pass to each other. The second size is the number of banks."""
    return (
        Buffer("packed_q", (programs, 2, rows, dim), dtype),
        Buffer("packed_k", (programs, 2, segment, dim), dtype),
        Buffer("packed_v", (programs, 2, segment, dim), dtype),
        Buffer("one_hot", (programs, 1, rows, lanes), torch.bfloat16),  # Which query each row belongs to.
        Buffer("bias", (programs, 2, lanes, segment), torch.bfloat16),  # Each query's mask.
        Buffer("scores", (programs, 2, rows, segment), torch.float32),  # From `qk`.
        Buffer("weights", (programs, 2, rows, segment), dtype),  # From `softmax`.
        Buffer("partial", (programs, 2, rows, dim), torch.float32),  # From `pv`.
        Buffer("stats", (programs, 4, 3, rows), torch.float32),  # Each row's maximum, sum and decay.
        Buffer("acc", (programs, 2, rows, dim), torch.float32),
    )


def _plan(tiles: int, queries: int, capacity: int, blocks: int) -> tuple[Buffer, ...]:
    """`plan.sort` describes the first three, and `plan.union` the rest."""
    return (
        Buffer("codes", (tiles * queries + 1, blocks), torch.float32),  # The merge reads ahead.
        Buffer("counts", (tiles * queries,), torch.int32),
        Buffer("tails", (tiles * queries,), torch.int32),
        Buffer("entries", (tiles, capacity), torch.int32),
        Buffer("members", (tiles, capacity), torch.int32),
        Buffer("lengths", (tiles,), torch.int32),
        Buffer("paged", (tiles,), torch.int32),
    )


def _parts(splits: int, rows: int, q_heads: int, dim: int) -> tuple[Buffer, ...]:
    return (
        Buffer("accs", (splits, rows, q_heads, dim), torch.float32),
        Buffer("row_maxes", (splits, rows, q_heads), torch.float32),
        Buffer("row_sums", (splits, rows, q_heads), torch.float32),
    )


@lru_cache(maxsize=1024)
def tiling(
    config: TileConfig, rows: int, group: int, kv_heads: int, dim: int, dtype: torch.dtype, top_k: int, cores: int
) -> Tiling:
    tile_rows, lanes = padded_rows(config.queries, group), power_of_two(config.queries, 16)
    segment = config.segment
    if config.staged:
        per_program = sum(buffer.nbytes for buffer in _workspace(1, tile_rows, lanes, segment, dim, dtype))
        cores = min(cores, WORKSPACE_BYTES // per_program)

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

    return Tiling(
        queries=queries, chunk_tiles=tiles, segments=segments, splits=splits, programs=programs, max_share=max_share,
        rows=tile_rows, lanes=lanes, heads=min(power_of_two(group, 2), 16), blocks=blocks,
        plan=_plan(tiles, queries, capacity, blocks),
        workspace=_workspace(programs, tile_rows, lanes, segment, dim, dtype) if config.staged else (),
        parts=_parts(splits, rows, group * kv_heads, dim) if splits > 1 else (),
    )
