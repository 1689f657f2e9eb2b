"""What the backward pass's launcher allocates at full size, and how it cuts the rows."""

from dataclasses import replace

import pytest

from tests.kernels.dry_run import DryRun, empty_call
from triton_qsa.core.backward.arguments import BackwardCall
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.tiling import tiling
from triton_qsa.kernels.backward.launch import differentiate


@pytest.mark.parametrize("heads", [(24, 2), (2, 1), (64, 1)], ids=str)
@pytest.mark.parametrize(("rows", "top_k"), [(8192, 512), (32_768, 2048)])
@pytest.mark.parametrize(("device_type", "cores"), [("npu", 24), ("cuda", 132)])
def test_the_workspace_is_128_mib_at_most_beside_the_sums(monkeypatch, heads, rows, top_k, device_type, cores):
    call, dry = BackwardCall.of_zeros(empty_call("blocks", rows, heads, top_k)), DryRun(monkeypatch, cores)
    with dry:
        gradients, *_ = differentiate(call, BackwardShape(*heads).default_config(device_type))
    assert 2**20 < dry.peak - sum(x.nbytes for x in gradients) <= 128 * 2**20


def test_a_chunk_for_each_tile(triton_run, monkeypatch):
    monkeypatch.setattr(staged, "tiling", lambda *call: replace(tiling(*call), chunk_tiles=1))
    triton_run.pack([9, 14], heads=(24, 2))
