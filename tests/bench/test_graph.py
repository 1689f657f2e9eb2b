"""`bench --graph`, and the ops in a CUDA graph."""

import json

import pytest
import torch

from tests.support import DEVICE, batch
from triton_qsa import block_sparse_attention, select_paged_blocks, sparse_attention
from triton_qsa.cli import main
from triton_qsa.core import machine

COMMAND = ["bench", "--graph", "--heads", "3,1", "--indexer", "4,128", "--workload", "decode-1x4", "--runs", "2"]
on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="it needs a CUDA graph")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="this is a GPU")
def test_the_option_is_refused_with_no_gpu():
    with pytest.raises(SystemExit, match="--graph needs an NVIDIA GPU"):
        main(COMMAND)


@on_a_gpu
def test_every_op_is_timed_in_a_graph(tmp_path):
    assert main([*COMMAND, "--json", str(tmp_path / "out.json")]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    timed = {record["contender"] for record in result["records"] if record.get("p50_us")}
    assert result["graph"]
    assert timed >= {"triton select op", "triton block op", "triton token op"}


@on_a_gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_a_replay_computes_with_the_inputs_of_its_own_time(rows):
    def layer(q, k, v, blocks, table, requests, positions, slots):
        return (
            select_paged_blocks(q, k, table, requests, positions, 8, backend="triton"),
            block_sparse_attention(q, k, v, blocks, table, requests, positions, backend="triton"),
            sparse_attention(q, k, v, slots, backend="triton"),
        )

    first, second = ([*b, b.as_slots()[3]] for b in (batch((500, rows), seed=seed) for seed in (0, 1)))
    layer(*first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(*first)
    for captured, new in zip(first, second, strict=True):
        captured.copy_(new)
    graph.replay()
    torch.testing.assert_close(results, layer(*second), rtol=0, atol=0)


@on_a_gpu
def test_a_capture_is_seen():
    b = batch((500, 2))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        b.q.add_(1)
        assert machine.capturing(DEVICE)
    assert not machine.capturing(DEVICE)
