"""Samples a server's block selections into a file that `bench`, `tune` and `tune.model` read."""

import logging
import re
from collections import Counter
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from triton_qsa.core.files import lock, replace_file
from triton_qsa.core.log import log_once, logger
from triton_qsa.core.recordings import read_arrays, windows_in
from triton_qsa.core.sizes import BLOCK_SIZE

WINDOW_ROWS = 512
LEAST_ROWS = 16
WINDOWS_PER_DOUBLING = 4  # Of the context.
STRIDE = 7  # Calls from one sample to the next. It shares no factor with the models' numbers of QSA layers.
ATTEMPTS = 16  # For each doubling.
LOCK_SECONDS = 5  # The request waits meanwhile, and the holder may be a process that has stalled.


def _doubling(context: int) -> int:
    return (context - 1).bit_length()


class Recorder:
    """It adds to the file, so ranks and restarts lose nothing of each other's."""

    def __init__(self, path: Path) -> None:
        self._path, self._calls = path, Counter[int]()
        with lock(path):  # A file that can't take windows stops the server now.
            self._read()

    def offer(self, blocks: Tensor, request_ids: Tensor, positions: Tensor, longest: int, layer_id: int) -> None:
        """`longest` is about the batch's longest context. It never raises: no recording is worth a request."""
        try:
            self._sample(blocks, request_ids, positions, longest, layer_id)
        except Exception as error:
            log_once(logging.WARNING, f"triton-qsa couldn't record selections in {self._path}: {error}")

    def _read(self) -> dict[str, Any]:
        """All that the file holds. It raises unless that is a file of windows, so that no other is overwritten."""
        if not self._path.exists():
            return {}
        windows_in(arrays := read_arrays(self._path), self._path)
        return arrays

    def _sample(self, blocks: Tensor, request_ids: Tensor, positions: Tensor, longest: int, layer_id: int) -> None:
        """It syncs with the host for a few calls, and then no more. Within the budget, there is nothing to record."""
        budget = BLOCK_SIZE * blocks.shape[1]
        if longest <= budget or len(blocks) < LEAST_ROWS:
            return
        attempt, skipped = divmod(self._calls[_doubling(longest)], STRIDE)
        self._calls[_doubling(longest)] += 1
        if skipped or attempt >= ATTEMPTS:
            return
        requests = request_ids.where(positions >= budget, -1).cpu()
        if (requests < 0).all():
            return
        rows = (requests == requests[requests >= 0].mode().values).nonzero()[-WINDOW_ROWS:, 0].to(blocks.device)
        if len(rows) < LEAST_ROWS:
            return
        self._add(blocks[rows].cpu(), positions[rows].cpu().int(), layer_id)

    def _add(self, blocks: Tensor, positions: Tensor, layer_id: int) -> None:
        context = int(positions[-1]) + 1
        with lock(self._path).acquire(LOCK_SECONDS):
            arrays = self._read()
            held = [_doubling(int(found)) for found in re.findall(r"ctx(\d+)\S*_blocks", " ".join(arrays))]
            known = arrays.setdefault(f"ctx{context}_positions", positions.numpy())
            if held.count(_doubling(context)) >= WINDOWS_PER_DOUBLING or not np.array_equal(known, positions):
                return
            arrays.setdefault(f"ctx{context}_layer{layer_id}_blocks", blocks.numpy())
            windows_in(arrays, self._path)  # One bad window would make readers refuse them all.
            np.savez(content := BytesIO(), **arrays)
            replace_file(self._path, content.getvalue())
        logger.info("triton-qsa recorded layer %d at %d tokens in %s", layer_id, context, self._path)
