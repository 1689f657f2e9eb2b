"""The torch code that the integrations run on a server's tensors."""

from types import SimpleNamespace

import torch

from tests.npu.inside.calls import SECOND
from triton_qsa.core.recordings import read_windows
from triton_qsa.integrations.serving.recorder import Recorder
from triton_qsa.integrations.sglang import layouts


def test_sglangs_tensors_become_the_block_ops_with_no_sync_after_the_first_pass(runtime, tmp_path):
    table, logical = torch.arange(64, 192).int()[None], torch.tensor([[8, 9, 10, 11, 100, -1, -1]] * 20).int()
    metadata = SimpleNamespace(
        token_slot_table=table.to(SECOND), token_to_batch_idx=torch.zeros(20, dtype=torch.int32, device=SECOND)
    )
    batch, logical = SimpleNamespace(positions=torch.arange(100, 120, device=SECOND)), logical.to(SECOND)
    for _ in range(2):
        runtime.synchronized.clear()
        paging, blocks = layouts.paging(metadata, batch, 64, slice(2, 20), 20), layouts.blocks(logical)
    assert not runtime.synchronized
    assert (paging.page_table.tolist(), blocks.tolist()) == ([[1, 2]], [[2]] * 20)

    Recorder(tmp_path / "own.npz").offer(blocks, *paging[1:], 128, 0)
    ((recorded, positions),) = read_windows(tmp_path / "own.npz").values()
    assert (recorded.tolist(), positions.tolist()) == ([[2]] * 18, list(range(102, 120)))
