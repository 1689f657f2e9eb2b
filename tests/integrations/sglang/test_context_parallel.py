"""Context-parallel prefill, with a process for each rank. SGLang's own zigzag strategy shards and gathers."""

import multiprocessing
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist

from tests.standins.sglang_server import BUDGET, Server
from triton_qsa.backends.triton import record_paths
from triton_qsa.core.attention import reference

# isort: split
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer
from sglang.srt.layers.cp import base, padding, zigzag

RANKS = 2
BATCHES = [(0, 13), (0, 6)], [(128, 11), (64, 4), (0, 5)]  # SGLang has another kernel for each.


def select(server, batch, strategy):
    """SGLang's real indexer, called as the model calls it on an NPU. Its projection and its RoPE are left out."""
    indexer, rows = object.__new__(QSAIndexer), len(batch.positions)
    torch.nn.Module.__init__(indexer)
    vars(indexer).update(layer_id=0, index_n_heads=4, index_kv_heads=1, index_head_dim=128, compress_ratio=4)
    vars(indexer).update(token_topk=BUDGET, block_topk=BUDGET // 4, update_key_state_and_compress=Mock())
    indexer.project_qk = lambda states, *_, **__: (states[:, :4], states[:, 4:], False)
    states = torch.rand(rows, 5, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    own = strategy.shard_hidden_states(states, batch), strategy.shard_position_ids(batch.positions, batch)
    metadata = server.backend.forward_metadata.indexer_metadata
    logical = indexer.forward_npu(*own, batch, metadata, cp_global_rope_positions=batch.positions)
    assert torch.equal(indexer.update_key_state_and_compress.call_args.args[0], states[:, 4:])
    return logical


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
                logical = select(server, batch, strategy)
                out = server.attend(batch, *(strategy.shard_hidden_states(x, batch) for x in whole[:3]), logical)
            logical = strategy.gather_hidden_states(logical, batch)
            assert torch.equal((logical >= 0).sum(1), batch.positions + 1)  # These contexts are within the budget.
            stored = server.pool.full_kv_pool.k_buffer[0][batch.out_cache_loc].flatten(1)
            error = reference.relative_l2(strategy.gather_hidden_states(out, batch), server.expected(batch, logical))
            results.append((error < 0.004, torch.equal(stored, whole[1]), [bool(flags.all()) for flags in paths]))
    torch.save(results, folder / f"{rank}.pt")


def test_each_rank_attends_to_the_whole_context(plugin, tmp_path, monkeypatch, memory):
    monkeypatch.setattr(memory, "_check", lambda *_: None)  # SGLang's own kernel gathers the keys, with any masks.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plugin("prefill,indexer")
    fork = multiprocessing.get_context("fork")  # A new interpreter would spend far longer on importing SGLang.
    ranks = [fork.Process(target=serve, args=(rank, tmp_path), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join(300)
        assert torch.load(tmp_path / f"{rank}.pt") == [(True, True, [True])] * len(BATCHES)
