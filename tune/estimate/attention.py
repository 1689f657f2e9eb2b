"""The modelled time of one call of attention: a sample of its tiles is run, and scaled to the whole."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from math import ceil
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.workloads import scatter
from triton_qsa.core.attention.arguments import AttentionCall, Blocks, TokenSlots
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.op import TOKEN_OP
from triton_qsa.core.backward.arguments import BackwardCall
from triton_qsa.core.backward.op import TOKEN_BACKWARD, BackwardShape
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.plan import PLAN_KERNELS
from triton_qsa.kernels.attention.tiling import FORWARD, Tiling
from tune.chip import rates
from tune.chip.core import Program
from tune.chip.run import PLAIN, best_source, execute
from tune.estimate.call import Estimate, Load, lowered, scaled, whole
from tune.standin_device import Launch

DIM = 256
TILE_KERNELS = "tile_kernel", "backward_kernel"
SAMPLED_JOBS = 4  # (tile, KV head) pairs, beside the most typical tile's.
OUTLIER = 1.5  # A union of so many times the others is sampled too, as a tile also has a fixed cost.


@dataclass(eq=False)
class Call:
    launches: list[Launch]  # The list of an open `standin_device`.
    op: str
    blocks: Blocks
    heads: tuple[int, int]
    scattered: bool = False
    source: str = field(default_factory=best_source)

    def __post_init__(self) -> None:
        self.unions, self.pool_bytes_from_hbm = cache(self._unions), cache(self._pool_bytes_from_hbm)

    @property
    def backward(self) -> bool:
        return self.op in BackwardShape.forms.values()

    @property
    def pages(self) -> int:
        return int(self.blocks.page_table.max()) + 1

    def slots(self, rows: slice | Tensor) -> Tensor:
        slots = self.blocks.slots(rows, PAGE_SIZE, self.pages).int()
        return scatter(slots, self.pages * PAGE_SIZE) if self.scattered else slots

    def arguments(self, rows: Tensor, device: str) -> AttentionCall:
        """Q, K and V are zero, as no branch depends on a finite value."""
        q = torch.zeros(len(rows), self.heads[0], DIM, dtype=torch.bfloat16, device=device)
        zeros = np.zeros((self.pages, PAGE_SIZE, self.heads[1], DIM), np.int16)  # Unlike torch's, they take no memory.
        cache = torch.from_numpy(zeros).view(torch.bfloat16).to(device)
        indices, table, requests, positions, size = self.blocks
        selection: Blocks | TokenSlots = Blocks(indices[rows], table, requests[rows], positions[rows], size)
        if self.op in (TOKEN_OP, TOKEN_BACKWARD):
            meta = torch.empty(len(rows), self.blocks.width, dtype=torch.int32, device="meta")
            selection = TokenSlots(meta if device == "meta" else self.slots(rows))
        return AttentionCall(q, cache, cache, selection, DIM**-0.5, False)

    def _unions(self, tile_rows: int) -> Tensor:
        """For each tile, about how many entries it has."""
        indices, _, requests, _, _ = self.blocks
        tiles = (indices + 2**24 * requests[:, None].long()).split(tile_rows)
        return torch.tensor([len(tile.unique()) + len(tile) for tile in tiles])

    def _pool_bytes_from_hbm(self, soc: rates.Soc) -> int:
        """Of K or of V. L2 is taken to keep what consecutive rows touch until it is full, and then to lose it all."""
        block_bytes = BLOCK_SIZE * self.heads[1] * DIM * 2
        room = soc.l2_room // (2 * block_bytes)
        indices, table, requests, _, _ = self.blocks
        touched = torch.zeros(table.numel() * PAGE_SIZE // BLOCK_SIZE, dtype=torch.bool)
        fetched = 0
        for chunk in (indices + requests[:, None] * (len(touched) // len(table))).where(indices >= 0, 0).split(64):
            touched[chunk] = True
            if touched.sum() > room:
                fetched += int(touched.sum())
                touched.zero_()
        return (fetched + int(touched.sum())) * block_bytes


def _sample(sizes: Tensor, count: int) -> Tensor:
    """With the tiles sorted by their sizes and cut into equal shares, the most typical tile of each."""
    shares = sizes.argsort().tensor_split(min(count, len(sizes)))
    typical = [share[(sizes[share] - sizes[share].float().mean()).abs().argmin()] for share in shares]
    return torch.stack(typical).sort()[0]


def _short_contexts(blocks: Blocks, tile_rows: int, max_context: float) -> Tensor:
    """In blocks, for each full tile. Up to `max_context`, they decide how it is planned and what it reads in place."""
    lasts = blocks.positions[tile_rows - 1 :: tile_rows]
    return (lasts // BLOCK_SIZE).clamp(max=int(max_context * blocks.indices.shape[1]))


def _record(call: Call, arguments: AttentionCall, config: TileConfig, cores: int) -> tuple[list[Launch], Tensor | None]:
    """The call's launches, and the flags that will say where the tile path served."""
    from triton_qsa.kernels.attention.launch import attend
    from triton_qsa.kernels.backward.launch import differentiate

    call.launches.clear()
    done = None
    with patch("triton_qsa.kernels.common.target.cores", return_value=cores):
        if call.backward:
            differentiate(BackwardCall.of_zeros(arguments), config)
        else:
            done = attend(arguments, config)[2]
    return lowered(call.launches), done


class _Walk(NamedTuple):
    runs: list[tuple[Launch, list[Program]]]
    tile_share: float


@lru_cache(maxsize=4)
def _walk(call: Call, config: TileConfig, sizes: Tiling | None, cores: int, rows: tuple[int, ...]) -> _Walk:
    with patch("triton_qsa.kernels.attention.staged.tiling", return_value=sizes):
        launches, done = _record(call, call.arguments(torch.tensor(rows), "cpu"), config, cores)
    runs = [(own, list(execute(own, PLAIN[call.source]))) for own in launches]
    if call.backward:
        done = torch.cat([own.arguments["totals"].flatten() > 0 for own in launches if "totals" in own.arguments])
    return _Walk(runs, 0.0 if done is None else float(done.float().mean()))


def _work(launch: Launch, unions: Tensor) -> Tensor:
    """Of each job of the launch. Only the tile kernel's grows with the union."""
    name, arguments = launch.kernel.__name__, launch.arguments
    if "lines" in arguments:
        from triton_qsa.kernels.backward.deltas import LINES

        return torch.ones(ceil(arguments["lines"] / LINES.value))
    tiles = ceil(arguments["rows"] / arguments.get("tile_rows", 1))
    heads = 1 if name in PLAN_KERNELS else arguments["kv_heads"]
    return (unions if name in TILE_KERNELS else torch.ones(tiles)).repeat_interleave(heads)


def _load(work: Tensor) -> Load:
    return Load(float(work.sum()), jobs=len(work))


def _deal(launch: Launch, work: Tensor) -> tuple[list[Load], int]:
    """Each program's load, and the rows that it takes at a time. Programs take their jobs, or runs of them, in turn."""
    name, arguments = launch.kernel.__name__, launch.arguments
    run = arguments.get("run", 1)
    owners = torch.arange(len(work)) // run % launch.programs
    rows = arguments["tile_rows"] if name in PLAN_KERNELS else ceil(run / arguments.get("kv_heads", 1))
    return [_load(work[owners == program]) for program in range(launch.programs)], rows


def estimate(call: Call, config: TileConfig, soc: rates.Soc, *, sample: bool = True) -> tuple[Estimate, float]:
    """With the share of rows on the tile path. The 910B's and the 910C's cores are alike, so any stand-in will do."""
    rows, (q_heads, kv_heads) = len(call.blocks.indices), call.heads
    arguments = call.arguments(torch.arange(rows), "meta")
    real, _ = _record(call, arguments, config, soc.cube_cores)
    sizes, tile_rows = None, 1  # With no tile path, each row is sampled as a tile would be.
    if config.queries:
        from triton_qsa.kernels.attention.staged import sizes_of
        from triton_qsa.kernels.backward.tile import PIPELINE

        sizes = sizes_of(arguments, config, soc.cube_cores, PIPELINE if call.backward else FORWARD)
        tile_rows = sizes.queries
    unions, pool_bytes = call.unions(tile_rows), call.pool_bytes_from_hbm(soc)

    def from_hbm(launch: Launch) -> dict[str, Any]:
        """A chunk's launch is given all the rows from its own on."""
        own = launch.arguments.get("rows") or launch.arguments["lines"] / q_heads
        shares = dict.fromkeys(("q", "out", "grad", "dq"), 2.0 * q_heads * DIM)
        shares |= dict.fromkeys(("k_cache", "v_cache"), pool_bytes / rows)
        shares["dk_dv"] = 4 * pool_bytes / rows  # In fp32.
        return {name: own * size for name, size in shares.items()}

    if not sample or any(own.arguments.get("splits", 1) > 1 for own in real) or len(unions) < 3:
        runs, tile_share = _walk(call, config, sizes, soc.cube_cores, tuple(range(rows)))
        return Estimate([(own.kernel.__name__, whole(own, ran, **from_hbm(own))) for own, ran in runs], soc), tile_share

    # One program runs the most typical tile, and then that and some more. The last tile may be short.
    full = unions[: rows // tile_rows]
    kinds = full + _short_contexts(call.blocks, tile_rows, config.max_context)
    typical, others = _sample(kinds, 1), _sample(kinds, max(SAMPLED_JOBS // kv_heads, 3))
    one_core = sizes
    if sizes:
        workspace = tuple(buffer._replace(shape=(1, *buffer.shape[1:])) for buffer in sizes.workspace)
        one_core = replace(sizes, programs=1, workspace=workspace, chunk_tiles=1 + len(others))
    samples: dict[Any, dict[Load, Program]] = {launch.kernel: {} for launch in real}
    outliers = [full.argmax()[None]] if full.max() > OUTLIER * full[others].float().mean() else []
    for number, tiles in enumerate([typical, *(torch.cat([more, typical]) for more in (others, *outliers))]):
        chosen = (tiles[:, None] * tile_rows + torch.arange(tile_rows)).flatten()
        with patch("triton_qsa.kernels.common.target.VECTOR_PROGRAMS_PER_CORE", 1):
            runs, share = _walk(call, config, one_core, 1, tuple(chosen.tolist()))
        tile_share = share if number < 2 else tile_share
        for launch, (program,) in runs:
            if number < 2 or launch.kernel.__name__ in TILE_KERNELS:
                samples[launch.kernel][_load(_work(launch, unions[tiles]))] = program

    launches: list[tuple[str, Any]] = []
    chunks = {kernel: iter(unions.split(sizes.chunk_tiles if sizes else rows)) for kernel in samples}
    for launch in real:
        loads, job_rows = _deal(launch, _work(launch, next(chunks[launch.kernel])))
        own = scaled(launch, samples[launch.kernel], loads, job_rows, **from_hbm(launch))
        launches.append((launch.kernel.__name__, own))
    return Estimate(launches, soc), tile_share
