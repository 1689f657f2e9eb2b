"""Sizes at which a front end has crashed. Only the tile kernel is compiled, and only as far as linalg."""

import pytest
import torch
from msgspec.structs import replace

from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.kernels.attention import warmup
from triton_qsa.kernels.common import launcher


@pytest.mark.parametrize(("group", "dim", "segment"), [(8, 256, 512), (12, 256, 128), (1, 64, 512), (6, 256, 1024)])
def test_the_tile_kernel(launches, group, dim, segment):
    """triton-ascend 3.2.0 reads freed memory if its map of values grows at the wrong moment, as it does here."""
    from triton_qsa.kernels.attention.launch import attend

    def tile_only(kernel, *rest):
        if kernel.__name__ == "tile_kernel":
            launcher.run(kernel, *rest)

    call = next(warmup.calls(AttentionShape(group, 1, dim), [torch.int32] * 4, torch.device("meta"), 20, [512]))
    with launcher.launching_with(tile_only):
        attend(call, replace(default_config(group, "npu"), segment=segment))
    assert [(launch.arguments["splits"] > 1, launch.compiled.error) for launch in launches] == [(True, "")]
