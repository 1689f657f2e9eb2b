"""Context-parallel prefill, with a process for each rank. SGLang's own zigzag strategy shards and gathers."""

import multiprocessing
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.standins.sglang_server import Server
from triton_qsa.backends.triton import record_paths
from triton_qsa.core.attention import reference

# isort: split
from sglang.srt.layers.cp import base, padding, zigzag

RANKS = 2
BATCHES = [(0, 13), (0, 6)], [(128, 11), (64, 4), (0, 5)]  # SGLang has another kernel for each.


def serve(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    parallel = SimpleNamespace(attn_cp_rank=rank, attn_cp_group=dist)
    strategy, results = zigzag.ZigzagCPStrategy(RANKS), []
    strategy._prefill_backend_supported = True
    with (
        patch.multiple(base, _STRATEGY=strategy, get_parallel=lambda: parallel),
        patch.object(zigzag, "get_parallel", lambda: parallel),
        patch.object(padding, "get_cp_padding_align_size", lambda: 8),
    ):
        for requests in BATCHES:
            server = Server("npu", heads=(4, 2))
            batch = server.batch("EXTEND", *requests)
            lengths = batch.seq_lens.tolist(), batch.extend_seq_lens_cpu
            batch.attn_cp_metadata = strategy.build_metadata(len(batch.positions), *lengths)
            padding.pad_logical_token_to_physical(batch.attn_cp_metadata)
            whole = server.inputs(batch)
            with server.running(), record_paths() as paths:
                server.backend.init_forward_metadata(batch)
                out = server.attend(batch, *(strategy.shard_hidden_states(x, batch) for x in whole))
            stored = server.pool.full_kv_pool.k_buffer[0][batch.out_cache_loc].flatten(1)
            error = reference.relative_l2(strategy.gather_hidden_states(out, batch), server.expected(batch, whole[3]))
            results.append((error < 0.004, torch.equal(stored, whole[1]), [bool(flags.all()) for flags in paths]))
    torch.save(results, folder / f"{rank}.pt")


def test_each_rank_attends_to_the_whole_context(plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plugin("1")
    fork = multiprocessing.get_context("fork")  # A new interpreter would spend far longer on importing SGLang.
    ranks = [fork.Process(target=serve, args=(rank, tmp_path), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join(300)
        assert torch.load(tmp_path / f"{rank}.pt") == [(True, True, [True])] * len(BATCHES)
