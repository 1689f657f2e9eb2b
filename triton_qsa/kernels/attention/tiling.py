"""How a call is cut into tiles, chunks and splits, and the workspace that this needs. The host knows all of it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch
from msgspec.structs import replace

from triton_qsa.core.attention.config import CODE_PADDING, MAX_QUERIES, WIDE_STEP_TOKENS, TileConfig
from triton_qsa.core.sizes import BLOCK_SIZE, DRAFT_ROWS, power_of_two, sort_size
from triton_qsa.kernels.common.workspace import Buffer

WORKSPACE_BYTES = 66 * 2**20  # The tile kernel's.
TOTAL_BYTES = 115 * 2**20  # With the plan's, or later the row kernel's. A long call also has its LSE and flags.
MAX_ENTRIES_PER_ROW = 1280  # Caps a union, so that 8,192 of the widest rows are planned in a few chunks.
DENSE = 13  # Reading 16 blocks in place costs about as much as gathering so many, with 20 cubes.

ROW_SEGMENT = 512  # The most columns whose slots a vector core of the row kernel finds at a time.
ROW_HEADS = 16  # The smallest product that a cube or a tensor core does.
ROW_RUN = 16  # A program of the row kernel looks at so many `done` flags in a row, which fill a line of its cache.


def padded_rows(queries: int, group: int) -> int:
    """The (query, head) rows that the tile kernels are compiled for."""
    return power_of_two(queries * group, 64)


def heads_at_a_time(group: int) -> int:
    return min(power_of_two(group, 2), 16)


def fill_cores(config: TileConfig, rows: int, kv_heads: int, cores: int) -> tuple[int, int, float]:
    """The rows in a tile, the cores that each of its KV heads may be split over, and the largest share worth a tile.

    Tiles shrink until the cores' last turn is full. A multiple of DRAFT_ROWS keeps a request's draft rows together.
    """
    turns = ceil(ceil(rows / config.queries) * kv_heads / cores)
    queries = min(config.queries, rows, DRAFT_ROWS * ceil(rows * kv_heads / (turns * cores * DRAFT_ROWS)))
    spare_cores = cores // (ceil(rows / queries) * kv_heads)
    return queries, spare_cores, 1.0 if spare_cores > 1 else config.max_share  # The row path would leave them idle.


@dataclass(frozen=True)
class Tiling:
    queries: int  # Rows in a tile.
    chunk_tiles: int  # Tiles that are planned and computed at a time.
    segments: int  # The most in a union.
    splits: int  # Programs that share a union.
    programs: int
    max_share: float
    dense: int

    # What the kernels are compiled for, as powers of two. None of these depends on the number of rows.
    rows: int  # (query, head) pairs in a tile.
    lanes: int  # Queries in a tile.
    heads: int  # Query heads that are handled at a time.
    blocks: int  # Blocks in a row.

    plan: tuple[Buffer, ...]
    workspace: tuple[Buffer, ...]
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
        Buffer("references", (programs, 8, rows), torch.float32),  # For both halves of four jobs.
        Buffer("sums", (programs, 8, rows), torch.float32),
        Buffer("acc", (programs, 6, rows, dim), torch.float32),  # For two jobs' halves, and two for `add_product`.
    )


class Pipeline(NamedTuple):
    """What a kernel that works on tiles needs beside their plan."""

    workspace: Callable[[int, int, int, int, int, torch.dtype], tuple[Buffer, ...]]
    most_bytes: int
    may_split: bool


FORWARD = Pipeline(_workspace, WORKSPACE_BYTES, may_split=True)


def _plan(tiles: int, queries: int, capacity: int, blocks: int, cores: int) -> tuple[Buffer, ...]:
    """`plan.sort` describes the first, and `plan.union` the rest. A cube has two vector cores to plan on."""
    return (
        Buffer("codes", (min(tiles, 2 * cores), queries, blocks + CODE_PADDING), torch.float32),
        Buffer("cursors", (min(tiles, 2 * cores), 32), torch.int32),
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


def tiling(
    config: TileConfig, rows: int, group: int, kv_heads: int, dim: int, dtype: torch.dtype, top_k: int, cores: int,
    pipeline: Pipeline = FORWARD, most_rows: int = MAX_QUERIES,
) -> Tiling:
    """`most_rows` limits a tile as `config.queries` does, but compiles no other kernel."""
    tile_rows, lanes = padded_rows(config.queries, group), power_of_two(config.queries, 16)
    segment, room = config.segment, config.chunk_mib * 2**20
    per_program = sum(buffer.nbytes for buffer in pipeline.workspace(1, tile_rows, lanes, segment, dim, dtype))
    cores = min(cores, pipeline.most_bytes // per_program)
    room = min(room, TOTAL_BYTES - cores * per_program)

    limited = replace(config, queries=min(config.queries, most_rows))
    queries, spare_cores, max_share = fill_cores(limited, rows, kv_heads, cores)
    most = max(config.queries * MAX_ENTRIES_PER_ROW, DRAFT_ROWS * (top_k + 1))  # Small tiles hold unshared rows.
    entries = min(queries * (top_k * max_share + 1), most)
    segments = ceil(entries / (segment // BLOCK_SIZE))
    capacity = segments * segment // BLOCK_SIZE
    blocks = sort_size(top_k)
    tile_bytes, code_bytes = 4 * (2 * capacity + 2), 4 * (queries * (blocks + CODE_PADDING) + 32)
    # Each of the plan's programs has codes, and there are no more of them than tiles.
    fitting = max(room // (tile_bytes + code_bytes), (room - 2 * cores * code_bytes) // tile_bytes, 1)
    tiles = min(ceil(rows / queries), fitting)
    # Only one chunk may be split.
    splits = max(min(spare_cores, segments), 1) if pipeline.may_split and tiles * queries >= rows else 1
    programs = min(cores, tiles * kv_heads * splits)
    dense = ceil(DENSE * min(20 / cores, 1))  # The cubes limit reading in place, and the shared L2 gathering.

    return Tiling(
        queries=queries, chunk_tiles=tiles, segments=segments, splits=splits, programs=programs, max_share=max_share,
        dense=dense, rows=tile_rows, lanes=lanes, heads=heads_at_a_time(group), blocks=blocks,
        plan=_plan(tiles, queries, capacity, blocks, cores),
        workspace=pipeline.workspace(programs, tile_rows, lanes, segment, dim, dtype),
        parts=_parts(splits, rows, group * kv_heads, dim) if splits > 1 else (),
    )


@dataclass(frozen=True)
class RowSizes:
    splits: int  # Programs that share a row.
    share: int  # The columns that each of them takes.
    segment: int  # The columns that go through the pipeline at a time.
    programs: int
    workspace: tuple[Buffer, ...]
    parts: tuple[Buffer, ...]


def _row_workspace(programs: int, segment: int, dim: int, dtype: torch.dtype) -> tuple[Buffer, ...]:
    """What the row kernel's stages pass to each other. The second size is the number of banks."""
    return (
        Buffer("packed_k", (programs, 2, segment, dim), dtype),
        Buffer("packed_v", (programs, 4, segment, dim), dtype),
        Buffer("bias", (programs, 4, segment + ROW_HEADS), torch.int32),
        Buffer("scores", (programs, 2, ROW_HEADS, segment), torch.float32),
        Buffer("weights", (programs, 2, ROW_HEADS, segment), dtype),
        Buffer("stats", (programs, 4, 2, ROW_HEADS), torch.float32),  # A segment's maxima and sums.
        Buffer("products", (programs, 2, ROW_HEADS, dim), torch.float32),
        Buffer("acc_stats", (programs, 1, 2, ROW_HEADS), torch.float32),  # The same two for all the segments so far.
        Buffer("acc", (programs, 1, ROW_HEADS, dim), torch.float32),
    )


def row_sizes(
    rows: int, q_heads: int, kv_heads: int, dim: int, dtype: torch.dtype, columns: int, cores: int, vector_cores: int,
    may_split: bool,
) -> RowSizes:
    longest = ROW_SEGMENT * vector_cores
    cores = min(cores, TOTAL_BYTES // sum(buffer.nbytes for buffer in _row_workspace(1, longest, dim, dtype)))
    steps = max(ceil(columns / WIDE_STEP_TOKENS), 1)
    each = ceil(steps / max(cores // (rows * kv_heads), 1)) if may_split else steps
    splits = ceil(steps / each)
    programs = min(cores, rows * kv_heads * splits)
    segment = ROW_SEGMENT if splits > 1 else longest  # A split is short, so it should fill the pipeline soon.
    return RowSizes(
        splits, each * WIDE_STEP_TOKENS, segment, programs,
        workspace=_row_workspace(programs, segment, dim, dtype),
        parts=_parts(splits, rows, q_heads, dim) if splits > 1 else (),
    )
