"""The modelled time of one call of the indexer, and of its baseline."""

from math import ceil
from typing import Any
from unittest.mock import patch

import torch

from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import SelectConfig
from tune.estimate import Estimate, add_launch, checked, misses
from tune.schedule import rates
from tune.schedule.execute import execute
from tune.standin_device import Launch

SAMPLED_SEGMENTS = 48  # Of the slowest program's tiles. It is always given one whole.


def _call(inputs: IndexBatch, rows: torch.Tensor) -> IndexerCall:
    if inputs.is_paged:
        q, cache, table, firsts, lasts = inputs.paged
        return IndexerCall(q[rows], cache.squeeze(2), table, firsts[rows], lasts[rows], inputs.top_k)
    q, keys, firsts, lasts = inputs.packed
    return IndexerCall(q[rows], keys.squeeze(1), None, firsts[rows], lasts[rows], inputs.top_k)


def estimate_selection(launches: list[Launch], inputs: IndexBatch, config: SelectConfig, soc: rates.Soc) -> Estimate:
    """The program with the most segments is walked, on real scores, since the search's work depends on them."""
    from triton_qsa.kernels.indexer import launch as launcher

    def record(call: IndexerCall, sizes: Any) -> list[Launch]:
        launches.clear()
        with patch.object(launcher, "layout", return_value=sizes):
            launcher.select(call, config)
        return checked(launches)

    rows = torch.arange(len(inputs.packed[0]))
    whole = _call(inputs, rows)
    sizes = launcher.layout(whole, config, soc.cube_cores)
    lengths = inputs.paged[4].where(inputs.paged[4] > inputs.top_k, 0)
    tiles = rows.split(sizes.tile_rows)
    work = torch.tensor([max(float((-(-lengths[tile] // config.segment)).sum()) / len(tile), 0.01) for tile in tiles])
    scale, programs = 1.0, sizes.programs
    if sizes.splits == 1:
        own = max((torch.arange(p, len(tiles), programs) for p in range(programs)), key=lambda t: float(work[t].sum()))
        sample = own[:: ceil(float(work[own].sum()) / SAMPLED_SEGMENTS)]
        rows, scale = torch.cat([tiles[tile] for tile in sample]), float(work[own].sum() / work[sample].sum())
        sizes = sizes._replace(programs=1)

    # Programs read the keys in step, so a turn reads them from HBM once, and only the first does if they stay in L2.
    workspace = 8 * programs * sizes.lines * config.segment
    turns = ceil(len(tiles) / programs) if whole.keys.nbytes + workspace > soc.l2_mib * 2**20 else 1
    result = Estimate()
    for launch in record(_call(inputs, rows), sizes):
        walked, own_scale = execute(launch), scale if launch.kernel.__name__ == "select_kernel" else 1.0
        missed = misses(launch, walked, own_scale, whole.keys.nbytes * turns * sizes.programs / programs)
        add_launch(result, launch, walked, missed, soc, own_scale, slowest_only=True)
    return result


def estimate_plain(launches: list[Launch], inputs: IndexBatch, soc: rates.Soc) -> Estimate:
    """Its scores and keys are taken to stay in L2, and its work to be spread evenly. Both favour it."""
    from tune.plain_selection import LINES, PIECE, score_kernel, sort_kernel

    (_, heads, dim), piece = inputs.packed[0].shape, PIECE.value
    lengths = inputs.paged[4][inputs.paged[4] > inputs.top_k].long()
    pairs, pieces = int(lengths.sum()), int((-(-lengths // piece)).sum())
    scores, zeros = torch.zeros(LINES.value * piece), torch.zeros(piece, dim, dtype=torch.bfloat16)
    launches.clear()
    score_kernel[(1,)](scores, zeros, zeros, piece, HEADS=heads, DIM=dim)
    sort_kernel[(1,)](scores.clone(), scores, 16)
    shares = pairs / (LINES.value // heads * piece) / soc.cube_cores, pieces / 16 / (2 * soc.cube_cores)
    result = Estimate()
    for launch, share in zip(checked(launches), shares, strict=True):
        add_launch(result, launch, execute(launch), {}, soc, share, slowest_only=True)
    return result


def cube_floor_us(inputs: IndexBatch, soc: rates.Soc) -> float:
    return inputs.useful_flops / 2 / 16**3 / soc.cube_cores / soc.mhz
