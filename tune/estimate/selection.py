"""The modelled time of one call of the indexer, and of its baseline."""

from math import ceil
from typing import Any
from unittest.mock import patch

import torch

from triton_qsa.bench.indexer import IndexBatch
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import SelectConfig
from tune.chip import rates
from tune.chip.run import PLAIN, execute
from tune.chip.timing import Timed
from tune.estimate.call import Estimate, Load, Scaled, lowered, scaled, whole
from tune.standin_device import Launch

SAMPLED_SEGMENTS = 24  # Of the slowest program's tiles. It is always given one whole.


def _call(inputs: IndexBatch, rows: torch.Tensor) -> IndexerCall:
    if inputs.is_paged:
        q, cache, table, firsts, lasts = inputs.paged
        return IndexerCall(q[rows], cache.squeeze(2), table, firsts[rows], lasts[rows], inputs.top_k)
    q, keys, firsts, lasts = inputs.packed
    return IndexerCall(q[rows], keys.squeeze(1), None, firsts[rows], lasts[rows], inputs.top_k)


def estimate_selection(
    launches: list[Launch],
    inputs: IndexBatch,
    config: SelectConfig,
    soc: rates.Soc,
    source: str,
    *,
    sample: bool = True,
) -> Estimate:
    """The program with the most segments is walked, on real scores, since the search's work depends on them."""
    from triton_qsa.kernels.indexer import launch as launcher

    def record(call: IndexerCall, sizes: Any) -> list[Launch]:
        launches.clear()
        with patch.object(launcher, "layout", return_value=sizes):
            launcher.select(call, config)
        return lowered(launches)

    rows = torch.arange(len(inputs.packed[0]))
    call = _call(inputs, rows)
    sizes = launcher.layout(call, config, soc.cube_cores)
    lengths = inputs.paged[4].where(inputs.paged[4] > inputs.top_k, 0)
    tiles = rows.split(sizes.tile_rows)
    work = torch.tensor([max(float((-(-lengths[tile] // config.segment)).sum()) / len(tile), 0.01) for tile in tiles])

    # Programs read the keys in step, so a turn reads them from HBM once, and only the first does if they stay in L2.
    turns = ceil(len(tiles) / sizes.programs) if call.keys.nbytes > soc.l2_room else 1
    from_hbm = {"k_cache": call.keys.nbytes * turns}

    parts: list[tuple[str, Any]] = []
    for launch in record(call, sizes):
        if sample and sizes.splits == 1 and launch.kernel.__name__ == "select_kernel":
            loads = [Load(float(work[program :: sizes.programs].sum())) for program in range(sizes.programs)]
            own = torch.arange(loads.index(max(loads)), len(tiles), sizes.programs)
            shares = own.tensor_split(min(ceil(SAMPLED_SEGMENTS * len(own) / max(loads).work), len(own)))
            chosen = [int(share[len(share) // 2]) for share in shares]
            for small in record(_call(inputs, torch.cat([tiles[tile] for tile in chosen])), sizes._replace(programs=1)):
                *_, program = execute(small, PLAIN[source])
            samples = {Load(float(work[chosen].sum())): program}
            part: Any = scaled(launch, samples, loads, sizes.tile_rows, **from_hbm)
        else:
            part = whole(launch, list(execute(launch, PLAIN[source])), **from_hbm)
        parts.append((launch.kernel.__name__, part))
    return Estimate(parts, soc)


def estimate_plain(launches: list[Launch], inputs: IndexBatch, soc: rates.Soc, source: str) -> Estimate:
    """Its scores and keys are taken to stay in L2, and its work to be spread evenly. Both favour it."""
    from tune.estimate.plain_selection import LINES, PIECE, score_kernel, sort_kernel

    (_, heads, dim), piece = inputs.packed[0].shape, PIECE.value
    lengths = inputs.paged[4][inputs.paged[4] > inputs.top_k].long()
    pairs, pieces = int(lengths.sum()), int((-(-lengths // piece)).sum())
    scores, zeros = torch.zeros(LINES.value * piece), torch.zeros(piece, dim, dtype=torch.bfloat16)
    launches.clear()
    score_kernel[(1,)](scores, zeros, zeros, piece, HEADS=heads, DIM=dim)
    sort_kernel[(1,)](scores.clone(), scores, 16)
    shares = pairs / (LINES.value // heads * piece), pieces / 16
    parts: list[tuple[str, Any]] = []
    for launch, share in zip(lowered(launches), shares, strict=True):
        (program,) = execute(launch, PLAIN[source])
        loads = [Load(share / launch.wave)] * launch.wave
        parts.append((launch.kernel.__name__, Scaled({Load(1): Timed(program, {})}, loads)))
    return Estimate(parts, soc)


def cube_floor_us(inputs: IndexBatch, soc: rates.Soc) -> float:
    return inputs.useful_flops / 2 / 16**3 / soc.cube_cores / soc.mhz
