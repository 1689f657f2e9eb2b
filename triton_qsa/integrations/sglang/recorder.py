"""Samples a server's block selections into a file that `bench`, `tune` and `tune.model` read."""

from collections import Counter
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from triton_qsa.bench.selections import read_windows
from triton_qsa.files import lock, replace_file
from triton_qsa.integrations.sglang.layouts import Paging
from triton_qsa.log import logger

WINDOW_ROWS = 512
CALLS_PER_DOUBLING = 4  # Of the context.
MAX_WINDOWS = 32


class Recorder:
    """It adds to the file, so ranks and restarts lose nothing of each other's."""

    def __init__(self, path: Path) -> None:
        with lock(path):  # A file that can't take windows stops the server now.
            if path.exists():
                read_windows(path)
        self._path, self._calls = path, Counter[int]()

    def offer(self, blocks: Tensor, paging: Paging, page_size: int, layer_id: int) -> None:
        """It syncs with the host for a few calls, and then no more."""
        doubling = (paging.page_table.shape[1] * page_size).bit_length()
        if self._calls[doubling] >= CALLS_PER_DOUBLING or not len(blocks):
            return
        self._calls[doubling] += 1
        requests = paging.request_ids.cpu()
        if (request := requests.mode().values) < 0:
            return
        rows = (requests == request).nonzero()[-WINDOW_ROWS:, 0].to(blocks.device)
        blocks, positions = blocks[rows].cpu(), paging.positions[rows].cpu()
        try:
            self._add(torch.where(blocks < (positions[:, None] + 1) // 4, blocks, -1), positions.int(), layer_id)
        except (OSError, ValueError) as error:
            logger.warning("triton-qsa couldn't record selections in %s: %s", self._path, error)

    def _add(self, blocks: Tensor, positions: Tensor, layer_id: int) -> None:
        context = f"ctx{int(positions[-1]) + 1}"
        with lock(self._path):
            arrays = dict(np.load(BytesIO(self._path.read_bytes()))) if self._path.exists() else {}
            full = sum(name.endswith("_blocks") for name in arrays) >= MAX_WINDOWS
            if full or not np.array_equal(arrays.setdefault(f"{context}_positions", positions.numpy()), positions):
                return
            arrays.setdefault(f"{context}_layer{layer_id}_blocks", blocks.numpy())
            np.savez(content := BytesIO(), **arrays)
            replace_file(self._path, content.getvalue())
