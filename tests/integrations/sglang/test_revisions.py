"""Other revisions of SGLang. Each is 1.0.1 with the differences that matter to the plugin."""

import logging

import pytest
import torch

from tests.standins.sglang_server import Server, module
from triton_qsa.core.attention import reference
from triton_qsa.integrations.sglang import NATIVE

# isort: split
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

BACKEND = module.QwenSparseAttnBackend


@pytest.fixture(autouse=True)
def version(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "7.7")


@pytest.fixture
def tutorials(plugin, monkeypatch):
    """Loads the plugin into the revision that SGLang's Ascend tutorial pins, which lacks these two."""

    def load(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.delattr(BACKEND, "_forward_extend")
            patch.delattr(BACKEND, "_fp4_kv")
            plugin(*args, **kwargs)

    return load


@pytest.mark.parametrize("branch", ["npu", "npu fia"])
def test_one_function_then_serves_every_mode(tutorials, triton_calls, sglangs_npu_calls, caplog, branch):
    caplog.set_level(logging.INFO, "triton_qsa")
    tutorials("1")
    server = Server(branch)
    for mode in ("EXTEND", (64, 5), (0, 2)), ("DECODE", (70, 1)), ("TARGET_VERIFY", (70, 4)):
        out, logical = server.forward(batch := server.batch(*mode))
        assert reference.relative_l2(out, server.expected(batch, logical)) < 0.004
    assert ([bool(flags.all()) for flags in triton_calls], sglangs_npu_calls) == ([True] * 3, [])
    warning, swap = caplog.messages[:2]
    assert "wraps _npu_sparse_attention alone" in warning
    assert "_forward_extend is missing" in warning
    assert "swaps SGLang 7.7's QSA kernels for prefill, decode (backend triton)" in swap


def test_that_function_still_joins_a_ranks_fragments(plugin, tutorials, triton_calls):
    outputs = []
    for swap in ("0", "1"):
        plugin.unload()
        tutorials(swap)
        server = Server("npu", heads=(3, 1), tp=(4, 3))
        outputs.append(server.forward(server.batch("EXTEND", (64, 10)))[0])
    torch.testing.assert_close(*outputs, atol=0.01, rtol=0.01)
    assert len(triton_calls) == 1


def test_that_function_leaves_an_unchecked_graph_to_sglang(tutorials, npu, sglangs_npu_calls, monkeypatch):
    tutorials("1", None)
    monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _: True)
    server = Server("npu")
    server.forward(server.batch("DECODE", (70, 1)))
    assert (npu.calls, len(sglangs_npu_calls)) == ([], 1)


def test_the_native_switch_needs_the_forward_mode(tutorials):
    with pytest.raises(SystemExit, match=r"_forward_extend is missing"):
        tutorials(**{NATIVE: "1"})


def test_a_part_that_cannot_be_swapped_does_not_stop_the_others(plugin, triton_calls, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(QSAIndexer, "select_decode_tokens", lambda self, q: q)
        with pytest.raises(SystemExit, match=r"select_decode_tokens takes \(self q\)"):
            plugin("indexer")
        plugin.unload()
        patch.setattr(QSAIndexer, "select_decode_tokens", lambda self, q: q)
        plugin("all")
    server = Server("npu")
    server.forward(server.batch("DECODE", (70, 1)))
    assert (len(triton_calls), "leaves the indexer to SGLang: this is SGLang 7.7" in caplog.text) == (1, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.delattr(module, "_npu_sparse_attention"), "_npu_sparse_attention is missing"),
        (
            lambda patch: patch.setattr(module, "_npu_sparse_attention", lambda q, k, v, slots, scale, mode: q),
            r"_npu_sparse_attention takes \(q k v slots scale mode\)",
        ),
        (lambda patch: patch.delattr("sglang.srt.plugins.hook_registry.HookType"), "cannot import name 'HookType'"),
    ],
)
@pytest.mark.parametrize("switch", ["TRITON_QSA_SGLANG", NATIVE])
def test_start_up_stops_if_nothing_can_be_swapped(plugin, monkeypatch, change, cause, switch):
    change(monkeypatch)
    with pytest.raises(SystemExit, match=f"this is SGLang 7.7, and the plugin supports 1.0.1: .*{cause}"):
        plugin(**{switch: "1"})
