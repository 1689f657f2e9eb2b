"""Start-up, and what stays with vLLM-Ascend."""

import sys
from importlib.machinery import ModuleSpec

import pytest
import torch

from tests.standins.vllm_server import DIM, INDEX_DIM, INDEX_HEADS, Server, vllm_ascend
from tests.support import DEVICE, change, passes
from triton_qsa.core import machine, peers
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape, attention_bucket
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.table import Entry, Result
from triton_qsa.integrations.vllm import install

SHAPE = AttentionShape(6, 1, DIM)


def right(server, prefill):
    batch = server.batch((70, 5 if prefill else 1), prefill=prefill)
    return reference.relative_l2(server.forward(batch), server.expected(batch)) < 0.004


def test_it_waits_for_vllm_ascend_and_wraps_each_holder_once(first_import):
    imported, places, after_one_unwrapping = first_import
    holders = {holder.__name__.rpartition(".")[2] for holder, name in places if name == "qsa_gbsa_attention"}
    assert (imported, holders, after_one_unwrapping) == ([], {"qsa", "gbsa", "attention_dispatch", "hisparse"}, set())


def test_switched_off_it_wraps_nothing(plugin):
    plugin("0")
    assert not plugin.wrapped()


@pytest.mark.parametrize(
    ("module", "name"),
    [("gbsa", "qsa_gbsa_attention"), ("lightning_indexer", "pack_qsa_group_indices_npu")],
)
def test_a_changed_signature_stops_start_up(plugin, monkeypatch, module, name):
    with monkeypatch.context() as patch:
        patch.setattr(getattr(vllm_ascend(), module), name, lambda query, sinks: query)
        with pytest.raises(RuntimeError, match=rf"plugin supports 0.35.0rc1: .*{name} takes \(query sinks\)"):
            plugin("all")
    assert not plugin.wrapped()


def test_a_version_with_no_qsa_stops_start_up(plugin, monkeypatch, tmp_path):
    spec = ModuleSpec("vllm_ascend", None)
    spec.submodule_search_locations = [str(tmp_path)]
    monkeypatch.setattr(install, "find_spec", lambda _: spec)
    with pytest.raises(RuntimeError, match=r"qwen4_exp\.qsa is missing"):
        plugin("1")


@pytest.mark.parametrize(("swap", "backend", "variable"), [("2", None, "VLLM"), ("1", "fast", "BACKEND")])
def test_a_bad_setting_stops_start_up(plugin, swap, backend, variable):
    with pytest.raises(ValueError, match=f"TRITON_QSA_{variable} must be"):
        plugin(swap, backend)


def test_vllms_own_log_gets_one_line_and_each_shape_is_warmed_once(plugin, npu, lines, monkeypatch):
    warmed = []
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    change(monkeypatch, "triton", limits=lambda _: None)
    monkeypatch.setattr("triton_qsa.backends.triton.warmup", lambda shape, *_: warmed.append(shape))
    shapes = [passes(SHAPE), passes(IndexerShape(INDEX_HEADS, 1, INDEX_DIM))]
    plugin("all", None)
    for _ in range(2):
        Server()
    (line,) = lines("swaps")
    assert "vLLM-Ascend 0.35.0rc1's QSA kernels for prefill, decode, indexer (backend auto); tuning: shipped" in line
    assert warmed == shapes


def test_calls_have_the_index_dtypes_that_were_warmed(plugin, problems):
    plugin("all", "torch")
    server = Server()
    assert right(server, prefill=1)
    server.forward(server.batch((75, 1)), draft=True)
    assert {tuple(x.dtype for x in call.selection[:4]) for call in problems} == {(*[torch.int32] * 3, torch.int64)}


def test_auto_uses_our_kernels_only_once_they_have_passed(plugin, npu, gbsa_calls, lines):
    plugin("all", None)
    server = Server()
    assert right(server, prefill=1)
    assert (npu.calls, gbsa_calls, sys.modules["torch_npu"].calls) == ([], ["indexer", "unions", "gbsa"], [])
    assert ["Run `triton-qsa check" in line for line in lines("leaves some")] == [True, True]
    passes(SHAPE)
    plugin.unload()
    plugin("all", None)
    assert right(server, prefill=1)
    assert (len(npu.calls), gbsa_calls[3:]) == (1, ["indexer"])


def test_rolling_back_to_cann_leaves_decode_and_its_warm_up_to_vllm_ascend(plugin, npu, gbsa_calls, lines):
    plugin("prefill,decode", "cann")
    server = Server()
    assert all(right(server, prefill) for prefill in (1, 0))
    assert (len(sys.modules["torch_npu"].calls), gbsa_calls.count("gbsa"), len(lines("can't serve a graph"))) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(("peer_us", "ours"), [(50, False), (150, True)])
def test_the_union_op_keeps_what_it_was_measured_to_win(plugin, npu, gbsa_calls, peer_us, ours):
    results = {"winner": Result.of(default_config(6, "npu"), 100), "peers": (Result.of(peers.UNION_GBSA, peer_us),)}
    entry = Entry.of(attention_bucket(passes(SHAPE), 5, 55, 256), basis="measured", **results)
    lookup.store(machine.stack(DEVICE), lookup.user_folder(), [entry])
    plugin("prefill,decode", None)
    assert right(Server(), prefill=1)
    assert (len(npu.calls), "unions" in gbsa_calls) == (ours, not ours)
    assert right(Server(), prefill=0)
    assert len(npu.calls) == ours + 1


@pytest.mark.parametrize("swap", ["prefill", "decode"])
def test_an_int8_cache_stays_with_one_line(plugin, triton_calls, lines, monkeypatch, swap):
    """Its prefill comes the same way as its decode."""
    plugin(swap)
    server, scales = Server(), []
    batch, gbsa = server.batch((70, 1)), server.modules.gbsa
    server.selection(batch).fill_(-1)
    monkeypatch.setattr(gbsa, "quantize_qsa_query", lambda q: (q, None))
    monkeypatch.setattr(gbsa, "generic_block_sparse_attention_metadata", lambda *_, **__: None)
    monkeypatch.setattr(gbsa, "generic_block_sparse_attention", lambda q, *_, **k: (scales.append(k) or q, None))
    index, cache = batch.index, server.k.to(torch.int8)
    rows = server.selection(batch), batch.main.block_table, index.token_to_req, index.logical_positions, index.seq_lens
    for _ in range(2):
        own = {"key_scales": torch.ones(len(cache), 1, 128), "v_scale": torch.ones(1, DIM), "p_scale": torch.ones(1)}
        gbsa.qsa_int8_c8_attention(batch.q, cache, cache, *rows, torch.empty_like(batch.q), **own)
    (line,) = lines("leaves")
    assert ("attention to vLLM-Ascend: the KV cache is torch.int8" in line, triton_calls) == (True, [])
    assert scales[1]["k_dequant_scale"] is own["key_scales"]


@pytest.mark.parametrize(
    "keys", [torch.zeros(1, 32, 1, 132, dtype=torch.int8), (torch.zeros(1, dtype=torch.uint8),) * 2]
)
def test_a_quantised_index_cache_stays(plugin, lines, keys):
    plugin("indexer")
    server = Server()
    batch, select = server.batch((70, 1)), server.modules.qsa.qsa_select_paged_tokens_lightning_v2
    with pytest.raises(ImportError, match="cann_ops_transformer"):  # Which only their own function imports.
        select(batch.index_q, keys, batch.index, 52, 4)
    assert len(lines("leaves the selection to vLLM-Ascend: the index keys are torch.")) == 1
