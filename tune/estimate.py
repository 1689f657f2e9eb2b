"""The modelled time of one call: a sample of its tiles is run on the stand-in cores, and scaled to the whole."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from heapq import nlargest
from math import ceil
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.workloads import scatter
from triton_qsa.core.attention.arguments import AttentionCall, Blocks, TokenSlots
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.kernels.attention.tiling import Tiling, tiling
from tune import inspect_ir
from tune.schedule import rates
from tune.schedule.core import Core
from tune.schedule.execute import execute
from tune.schedule.timing import replay
from tune.standin_device import Launch

DIM = 256
SAMPLED_JOBS = 6  # (tile, KV head) pairs.
WORKSPACE_IN_L2 = 64 * 2**20  # Bytes of L2 that the pool can't count on.
_CYCLES = attrgetter("cycles")


class LoweringError(Exception):
    pass


@dataclass
class Estimate:
    modelled_us: float = 0
    serial_us: float = 0  # With no overlap between the pipes of a cube core and of one vector core.
    slow_copy_us: float = 0  # At rates.CAUTIOUS_COPY_NS a copy.
    tile_share: float = 0
    kernels: Counter[str] = field(default_factory=Counter)  # Microseconds.
    pipes: Counter[str] = field(default_factory=Counter)  # Microseconds busy, by kernel, core and pipe.


@dataclass(eq=False)
class Call:
    launches: list[Launch]  # The list of an open `standin_device`.
    op: str
    blocks: Blocks
    heads: tuple[int, int]
    scattered: bool = False

    def __post_init__(self) -> None:
        self.unions, self.pool_bytes_from_hbm = cache(self._unions), cache(self._pool_bytes_from_hbm)

    @property
    def pages(self) -> int:
        return int(self.blocks.page_table.max()) + 1

    def slots(self, rows: slice | Tensor) -> Tensor:
        slots = self.blocks.slots(rows, PAGE_SIZE, self.pages).int()  # type: ignore[arg-type]
        return scatter(slots, self.pages * PAGE_SIZE) if self.scattered else slots

    def arguments(self, rows: Tensor, device: str) -> AttentionCall:
        """Q, K and V are zero, as no branch depends on a finite value."""
        q = torch.zeros(len(rows), self.heads[0], DIM, dtype=torch.bfloat16, device=device)
        cache = torch.zeros(1, PAGE_SIZE, self.heads[1], DIM, dtype=torch.bfloat16, device=device)
        cache = cache.expand(self.pages, -1, -1, -1).contiguous()
        indices, table, requests, positions, size = self.blocks
        selection: Blocks | TokenSlots = Blocks(indices[rows], table, requests[rows], positions[rows], size)
        if self.op == "sparse_attention":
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
        room = (soc.l2_mib * 2**20 - WORKSPACE_IN_L2) // (2 * block_bytes)
        indices, table, requests, _, _ = self.blocks
        touched = torch.zeros(table.numel() * PAGE_SIZE // BLOCK_SIZE, dtype=torch.bool)
        fetched = 0
        for chunk in (indices + requests[:, None] * (len(touched) // len(table))).where(indices >= 0, 0).split(64):
            touched[chunk] = True
            if touched.sum() > room:
                fetched += int(touched.sum())
                touched.zero_()
        return (fetched + int(touched.sum())) * block_bytes


def _sample(unions: Tensor, count: int) -> Tensor:
    """With the tiles sorted by their unions and cut into equal shares, the most typical tile of each."""
    shares = unions.argsort().tensor_split(min(count, len(unions)))
    return torch.stack(
        [share[(unions[share] - unions[share].float().mean()).abs().argmin()] for share in shares]
    ).sort()[0]


def _record(call: Call, arguments: AttentionCall, config: TileConfig, cores: int) -> tuple[list[Launch], Tensor]:
    """The call's launches, and the flags that will say where the tile path served."""
    from triton_qsa.kernels.attention.launch import attend

    call.launches.clear()
    with patch("triton_qsa.kernels.common.target.cores", return_value=cores):
        done = attend(arguments, config)[2]
    return checked(call.launches), done


def checked(launches: list[Launch]) -> list[Launch]:
    for launch in launches:
        if faults := inspect_ir.faults(launch.compiled.log):
            raise LoweringError(f"{launch.kernel.__name__}: {faults[0]}")
    return list(launches)


@lru_cache(maxsize=16)
def _walk(
    call: Call, config: TileConfig, sizes: Tiling, cores: int, tiles: tuple[int, ...] | None
) -> tuple[dict[Any, tuple[int, list[list[Core]]]], float]:
    """Runs some of the tiles, or all. Returns each kernel's jobs and programs, and the tile path's share."""
    rows = torch.arange(len(call.blocks.indices))
    rows = rows if tiles is None else rows[torch.isin(rows // sizes.queries, torch.tensor(tiles))]
    with patch("triton_qsa.kernels.attention.launch.tiling", return_value=sizes):
        launches, done = _record(call, call.arguments(rows, "cpu"), config, cores)
    runs = {launch.kernel: (_jobs(launch), execute(launch)) for launch in launches}
    return runs, float(done.float().mean())


def _jobs(launch: Launch) -> int:
    """The pieces that a launch deals out to its programs in turn."""
    arguments = launch.arguments
    return int(ceil(arguments["rows"] / arguments.get("tile_rows", 1)) * arguments.get("kv_heads", 1))


def misses(launch: Launch, programs: list[list[Core]], scale: float, pool_bytes: float) -> dict[str, float]:
    """For each tensor, the share of its traffic that is a first touch, and so goes to HBM."""
    traffic: Counter[str] = Counter()
    for event in (event for cores in programs for core in cores for event in core.trace if event[1] == "copy"):
        traffic[event[3]] += event[5]
    sizes: dict[str, float] = {name: x.nbytes for name, x in launch.arguments.items() if isinstance(x, Tensor)}
    sizes |= dict.fromkeys(("k_cache", "v_cache"), pool_bytes)
    return {name: min(1, sizes.get(name, 0) / (moved * scale)) for name, moved in traffic.items() if moved}


def estimate(call: Call, config: TileConfig, soc: rates.Soc, *, cautious: bool = True) -> Estimate:
    """Without `cautious`, `slow_copy_us` is left out. The 910B's and the 910C's cores are alike, so any SoC will do."""
    rows = torch.arange(len(call.blocks.indices))
    whole, _ = _record(call, call.arguments(rows, "meta"), config, soc.cube_cores)
    group, top_k = call.heads[0] // call.heads[1], call.blocks.indices.shape[1]
    sizes = tiling(config, len(rows), group, call.heads[1], DIM, torch.bfloat16, top_k, soc.cube_cores)
    is_sample = sizes.splits == 1
    unions = call.unions(sizes.queries)
    sample = _sample(unions, max(SAMPLED_JOBS // call.heads[1], 4))
    if is_sample:
        workspace = tuple(buffer._replace(shape=(1, *buffer.shape[1:])) for buffer in sizes.workspace)
        one_core = replace(sizes, programs=1, workspace=workspace)
        runs, tile_share = _walk(call, config, one_core, 1, tuple(sample.tolist()))
    else:
        runs, tile_share = _walk(call, config, sizes, soc.cube_cores, None)

    result = Estimate(tile_share=tile_share)
    pool_bytes = call.pool_bytes_from_hbm(soc)
    chunks = iter(unions.split(sizes.chunk_tiles))
    for launch in whole:
        jobs, programs = runs[launch.kernel]
        share = launch.arguments["rows"] / len(rows)
        missed = misses(launch, programs, _jobs(launch) / jobs, pool_bytes * share)
        if is_sample and launch.kernel.__name__ == "tile_kernel":  # Its jobs cost in proportion to their unions.
            work = next(chunks).repeat_interleave(call.heads[1])
            slowest = max(int(work[program :: launch.programs].sum()) for program in range(launch.programs))
            scale = slowest / (int(unions[sample].sum()) * call.heads[1])
        else:  # The slowest program has the most jobs, which are taken to be of the sample's mean cost.
            scale = ceil(_jobs(launch) / launch.programs) / jobs if is_sample else 1
        add_launch(result, launch, programs, missed, soc, scale, slowest_only=not is_sample, cautious=cautious)
    return result


def add_launch(
    result: Estimate,
    launch: Launch,
    programs: list[list[Core]],
    missed: dict[str, float],
    soc: rates.Soc,
    scale: float,
    *,
    slowest_only: bool,
    cautious: bool = True,
) -> None:
    """Adds `scale` times the walked programs' time: the slowest's, or else all of theirs end to end."""
    usual, slow = (
        [replay(cores, ns * soc.mhz / 1000, missed) for cores in programs if ns]
        for ns in (rates.COPY_NS, cautious * rates.CAUTIOUS_COPY_NS)
    )
    if slowest_only:
        usual, slow = nlargest(1, usual, _CYCLES), nlargest(1, slow, _CYCLES)
    name, to_us = launch.kernel.__name__.removesuffix("_kernel"), scale / soc.mhz
    busy = sum((timing.busy for timing in usual), Counter[str]())
    cube, *vectors = (sum(c for p, c in busy.items() if p.startswith(core)) for core in ("cube", "vector0", "vector1"))
    modelled = rates.LAUNCH_US + sum(timing.cycles for timing in usual) * to_us
    result.modelled_us += modelled
    result.slow_copy_us += cautious * rates.LAUNCH_US + sum(timing.cycles for timing in slow) * to_us
    result.serial_us += rates.LAUNCH_US + (cube + max(vectors)) * to_us
    result.kernels.update({name: modelled})
    result.pipes.update({f"{name} {pipe}": cycles * to_us for pipe, cycles in busy.items()})
