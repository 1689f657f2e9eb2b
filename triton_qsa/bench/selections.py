"""Seeded block selections that overlap between neighbouring rows no more than a real indexer's do.

A block's importance follows Zipf's law, and each row keeps the best blocks by importance plus its own noise. The
law's exponent is fitted, for each stretch of rows, to the least sharing that has been published for real weights.
"""

import re
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# Rows in a tile: the blocks in their union, over one row's. Qwen3.8-Flash-Next at 64K tokens, from BFinn/flashrt.
UNION_RATIOS = {2: 1.30, 4: 1.72, 8: 2.28, 16: 3.08}
MARGIN = 1.01  # Keeps a sample's unions above those ratios, and not just their mean.
STRETCH = 128  # Rows that share one ranking of the blocks.
MAX_POSITION = 2**24


def _zipf(blocks: int) -> Tensor:
    return -torch.log((torch.arange(blocks) + 0.5) / blocks)


@cache
def _exponent(blocks: int, top_k: int) -> float:
    """The steepest law whose expected unions reach UNION_RATIOS, or 0 where the context is too short for that."""
    importance = _zipf(min(blocks, 8192))
    share = top_k / blocks
    flat, steep = 0.0, 8.0
    for _ in range(12):
        exponent = (flat + steep) / 2
        low, high = -20.0, 100.0
        for _ in range(20):
            threshold = (low + high) / 2
            chance = torch.sigmoid(exponent * importance - threshold)
            low, high = (threshold, high) if chance.mean() > share else (low, threshold)
        reached = all((1 - (1 - chance) ** n).mean() >= MARGIN * ratio * share for n, ratio in UNION_RATIOS.items())
        flat, steep = (exponent, steep) if reached else (flat, exponent)
    return flat


def select(positions: Tensor, top_k: int, generator: torch.Generator, *, shared: bool = True) -> Tensor:
    """int32 [rows, top_k] for one request: complete blocks in no order, then -1. Unless `shared`, they are uniform."""
    selections = []
    for stretch in positions.split(STRETCH):
        complete = (stretch[:, None] + 1) // 4
        blocks = max(int(complete.max()), top_k)
        scores = torch.rand(len(stretch), blocks, generator=generator).logit_(eps=1e-7)
        if shared:
            fitted = max(int(complete.min()) // 64 * 64, top_k)
            scores += _exponent(fitted, top_k) * _zipf(blocks)[torch.randperm(blocks, generator=generator)]
        best = scores.masked_fill_(torch.arange(blocks) >= complete, -torch.inf).topk(top_k)
        selections.append(best.indices.masked_fill_(best.values == -torch.inf, -1))
    return torch.cat(selections).int()


def read_arrays(path: Path, endings: tuple[str, ...] = ("",)) -> dict[str, np.ndarray]:
    """Those of an .npz file whose names have one of the endings. Any damage is a ValueError that names the file."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                if member := arrays.zip.testzip():  # NumPy reads only as much as an array's header asks for.
                    raise zipfile.BadZipFile(f"{member} has changed since it was written")
                return {name: np.asarray(arrays[name]) for name in arrays.files if name.endswith(endings)}
        except Exception as error:  # zipfile, each decompressor and NumPy's parser raise their own.
            if not zipfile.is_zipfile(file):
                raise ValueError(f"{path} is not an .npz file, or is cut short; write one with numpy.savez") from None
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise ValueError(f"{path} is damaged, or holds more than plain arrays ({cause})") from None


def windows_in(arrays: Mapping[str, np.ndarray], path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """The windows of one request's selections, as name: (block indices, positions). `path` is for the messages.

    A window is an integer array `..ctx<N>.._blocks` of [rows, top_k], with its [rows] positions in `ctx<N>_positions`.
    A block that the op would ignore, as it isn't complete at its row's position, becomes -1.
    """
    windows = {}
    for name in (name for name in arrays if name.endswith("_blocks")):
        if not (context := re.search(r"ctx\d+", name)):
            raise ValueError(f"{path}: {name} needs ctx<N> in its name, which pairs it with ctx<N>_positions")
        partner = f"{context[0]}_positions"
        if partner not in arrays:
            raise ValueError(f"{path}: {name} needs its positions in an array {partner}")
        blocks, positions = arrays[name], arrays[partner]
        integers = blocks.dtype.kind in "iu" and positions.dtype.kind in "iu"
        if not (integers and blocks.ndim == 2 and blocks.size and positions.shape == blocks.shape[:1]):
            found = f"{blocks.dtype} {list(blocks.shape)} and {positions.dtype} {list(positions.shape)}"
            raise ValueError(f"{path}: {name} and {partner} must be integer [rows, top_k] and [rows], not {found}")
        blocks, positions = blocks.astype(np.int64, order="C"), positions.astype(np.int64)
        if positions.min() < 0 or positions.max() >= MAX_POSITION:
            raise ValueError(f"{path}: {partner} must be from 0, and under {MAX_POSITION}")
        blocks[(blocks < 0) | (blocks >= (positions[:, None] + 1) // 4)] = -1
        if blocks.max() < 0:
            raise ValueError(
                f"{path}: {name} has nothing to attend to; each block is padding or past its row's position"
            )
        windows[name.removesuffix("_blocks")] = torch.from_numpy(blocks).int(), torch.from_numpy(positions)
    if not windows:
        raise ValueError(f"{path} has no array whose name ends in _blocks")
    return windows


def read_windows(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    return windows_in(read_arrays(path, ("_blocks", "_positions")), path)
