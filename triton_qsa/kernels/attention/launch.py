"""Launches one call of attention: the plan, the tile path, and then the row path for the rows that are left."""

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks, new_result
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.attention.paths import row_cause
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.arguments import with_dense_rows
from triton_qsa.kernels.attention.gpu import launch as gpu
from triton_qsa.kernels.common import replay, target


def attend(call: AttentionCall, config: TileConfig) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, the LSE, and a flag per (row, KV head) that is set where the tile path served, if it ran."""
    device = call.q.device
    with target.launching_on(device):
        return replay.run(_attend, with_dense_rows(call), config, target.cores(device))


def _attend(call: AttentionCall, config: TileConfig, cores: int) -> tuple[Tensor, Tensor, Tensor | None]:
    config = config.safe_on_3_2() if target.LINE_3_2 else config
    (out, lse), done = new_result(call.q), None
    paths = staged if config.staged else gpu
    if may_tile(call, config):
        done = out.new_empty((len(out), call.k_cache.shape[2]), dtype=torch.int32)
        paths.tile_path(call, config, cores, out, lse, done)
    paths.row_path(call, config, cores, out, lse, done)
    return out, lse, done


def may_tile(call: AttentionCall, config: TileConfig) -> bool:
    q, k_cache, v_cache, selection, scale = call[:5]
    block_size = selection.block_size if type(selection) is Blocks else None  # Documents have pages that suit.
    group = q.shape[1] // k_cache.shape[2]
    return config.queries > 0 and not row_cause(k_cache, v_cache, group, selection.width, block_size, scale)
