"""The file format of recorded selections, which a server's plugin writes and `bench`, `tune` and `tune.model` read."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from triton_qsa.core.sizes import BLOCK_SIZE

MAX_POSITION = 2**24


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
        blocks[(blocks < 0) | (blocks >= (positions[:, None] + 1) // BLOCK_SIZE)] = -1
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
