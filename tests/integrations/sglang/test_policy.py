"""Start-up, and what stays with SGLang."""

import logging
import sys
from unittest.mock import MagicMock

import pytest
import torch

from tests.standins.sglang_server import DIM, Server, module
from tests.support import DEVICE, change, passes
from triton_qsa.core import machine
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape, attention_bucket
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.table import Entry, Result
from triton_qsa.integrations.serving import startup
from triton_qsa.integrations.sglang import NATIVE, attention, policy

PREFILL, DECODE = ("EXTEND", (64, 5), (0, 2)), ("DECODE", (70, 1))


def right(server, batch):
    batch = server.batch(*batch)
    out, logical = server.forward(batch)
    return reference.relative_l2(out, server.expected(batch, logical)) < 0.004


def lines(caplog, word):
    return [message for message in caplog.messages if word in message]


def test_a_bad_backend_stops_start_up(plugin):
    with pytest.raises(SystemExit, match="TRITON_QSA_BACKEND must be one of"):
        plugin("1", "fast")


def test_one_line_says_what_was_swapped_and_with_which_table(plugin, npu, caplog):
    caplog.set_level(logging.INFO, "triton_qsa")
    plugin("all", None)
    for _ in range(2):
        Server("npu")
    (line,) = lines(caplog, "swaps")
    assert "SGLang 1.0.1's QSA kernels for prefill, decode, indexer (backend auto)" in line
    assert "tuning: shipped table Ascend910_9362-triton3.6.json, then built-in default" in line


def test_a_new_backend_warms_its_own_shape_and_the_folded_one(plugin, npu, monkeypatch):
    warmed = []
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    change(monkeypatch, "triton", limits=lambda _: None)
    monkeypatch.setattr(
        "triton_qsa.backends.triton.warmup", lambda shape, _, __, types, top_ks: warmed.append((shape, types))
    )
    shapes = passes(AttentionShape(3, 1, DIM)), passes(AttentionShape(12, 1, DIM))
    plugin("1", None)
    for _ in range(2):
        Server("npu", heads=(3, 1), tp=(4, 0))
    assert warmed == [(shape, (torch.int32, torch.int32, torch.int32, torch.int64)) for shape in shapes]


def test_a_backend_whose_device_is_just_npu_warms_the_ranks_own(plugin, npu, monkeypatch):
    own, warmed = torch.device("meta", 3), []
    monkeypatch.setattr(machine, "default_device", lambda: own)
    monkeypatch.setattr(startup, "warm_attention", lambda *arguments: warmed.append(arguments[-1]))
    monkeypatch.setattr("triton_qsa.integrations.sglang.hooks.get_parallel", lambda: MagicMock(attn_tp_size=1))
    plugin("1", None)
    runner = Server("npu").backend.runner
    runner.device = "npu"
    module.QwenSparseAttnBackend(runner)
    assert warmed == [torch.device("cpu"), own]


def test_prefill_has_the_index_dtypes_that_were_warmed(plugin, problems):
    plugin("1", "torch")
    assert right(Server("npu"), PREFILL)
    assert [x.dtype for x in problems[0].selection[:4]] == [torch.int32, torch.int32, torch.int32, torch.int64]


@pytest.mark.parametrize(("peer_us", "ours"), [(50, False), (150, True)])
def test_sglangs_kernel_keeps_what_it_was_measured_to_win(plugin, npu, sglangs_npu_calls, peer_us, ours):
    shape = passes(AttentionShape(6, 1, DIM))
    peers = Result.of("sgl_kernel_npu attention", peer_us), Result.of("sgl_kernel_npu qsa_prefill", 1)
    winner = Result.of(default_config(6, "npu"), 100)
    entry = Entry.of(attention_bucket(shape, 7, 2051, 256), basis="measured", winner=winner, peers=peers)
    lookup.store(machine.stack(DEVICE), lookup.user_folder(), [entry])
    for backend, expected in (None, ours), ("triton", True):
        plugin.unload()
        plugin("all", backend)
        npu.calls.clear()
        sglangs_npu_calls.clear()
        server = Server("npu")
        assert right(server, PREFILL)
        assert (len(npu.calls), len(sglangs_npu_calls)) == (expected, not expected)
        assert right(server, DECODE)
        assert len(npu.calls) == expected + 1


def test_an_unchecked_npu_gets_cann_and_in_a_graph_sglang(plugin, npu, sglangs_npu_calls, monkeypatch, caplog):
    plugin("all", None)
    server, cann_calls = Server("npu"), sys.modules["torch_npu"].calls
    assert right(server, PREFILL)
    assert (len(cann_calls), sglangs_npu_calls) == (1, [])
    server.capture(1)
    for capturing in False, True:  # SGLang warms a graph up before it captures it.
        monkeypatch.setattr(machine, "capturing", lambda _, capturing=capturing: capturing)
        server.replay(server.batch(*DECODE))
    assert (len(cann_calls), len(sglangs_npu_calls), npu.calls) == (1, 2, [])
    (line,) = lines(caplog, "leaves")
    assert "Run `triton-qsa check" in line


def test_a_ranks_fragments_that_stay_get_sglangs_own_slots(plugin, sglangs_npu_calls):
    outputs = []
    for native in ("0", "1"):  # With no torch_npu, the CANN backend declines.
        plugin.unload()
        plugin(**{NATIVE: native})
        server = Server("npu", heads=(3, 1), tp=(4, 3))
        outputs.append(server.forward(server.batch("EXTEND", (64, 10)))[0])
    assert torch.equal(*outputs)
    assert len(sglangs_npu_calls) == 8


def test_the_native_switch_gives_plain_extend_to_cann(plugin, cann_calls, sglangs_npu_calls, triton_calls, monkeypatch):
    plugin(**{NATIVE: "1"})
    server = Server("npu")
    assert right(server, PREFILL)
    assert (len(cann_calls), sglangs_npu_calls) == (1, [])
    for batch in ("MIXED", (64, 3), (9, 1)), DECODE, ("TARGET_VERIFY", (70, 4)), ("DRAFT_EXTEND_V2", (66, 3)):
        assert right(server, batch)
    monkeypatch.setattr(machine, "capturing", lambda _: True)
    assert right(server, PREFILL)
    assert (len(cann_calls), len(sglangs_npu_calls), triton_calls) == (1, 5, [])


def test_an_fp8_cache_stays_with_one_line(plugin, triton_calls, caplog):
    plugin("all")
    server = Server("cpu", cache_dtype=torch.float8_e4m3fn)
    assert all(right(server, batch) for batch in (PREFILL, DECODE, PREFILL))
    (line,) = lines(caplog, "leaves attention to SGLang")
    assert ("the KV cache is torch.float8_e4m3fn" in line, triton_calls) == (True, [])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("_fp4_kv", lambda _: (), "the KV cache is FP4"), ("_kv_shard_pool", object(), "shards the KV cache")],
)
def test_what_the_pool_does_not_describe_stays(plugin, triton_calls, caplog, name, value, reason):
    plugin("1")
    server = Server("npu")
    batch = server.batch(*PREFILL)
    with server.running():
        server.backend.init_forward_metadata(batch)
        setattr(server.backend, name, value)
        for _ in range(2):
            server.attend(batch, *server.inputs(batch))
    assert (len(lines(caplog, reason)), triton_calls) == (1, [])


@pytest.mark.parametrize("backend", [None, "cann"])
@pytest.mark.parametrize("heads", [(16, 2), (8, 1), (2, 1)])
def test_heads_that_sgl_kernel_npu_refuses_are_never_left_to_it(
    plugin, npu, problems, sglangs_npu_calls, monkeypatch, heads, backend
):
    plugin("prefill,decode", backend)
    server = Server("npu", heads)
    assert right(server, PREFILL)
    server.capture(1)
    monkeypatch.setattr(machine, "capturing", lambda _: True)
    out, logical = server.replay(batch := server.batch(*DECODE))
    assert reference.relative_l2(out, server.expected(batch, logical)) < 0.004
    assert (len(sys.modules["torch_npu"].calls), len(problems), sglangs_npu_calls, npu.calls) == (1, 1, [], [])


@pytest.mark.parametrize(("heads", "ours"), [((6, 1), False), ((8, 1), True)])
def test_blocks_of_8_tokens_stay_only_where_sglang_takes_them(plugin, npu, problems, sglangs_npu_calls, heads, ours):
    plugin("prefill,decode", "torch")
    server = Server("npu", heads, block_size=8)
    assert all(right(server, batch) for batch in (PREFILL, DECODE))
    assert (len(problems), len(sglangs_npu_calls)) == (2 * ours, 2 * (not ours))


def test_such_blocks_are_ours_at_a_cuda_kernel_too(plugin, npu, problems):
    """On an NPU, context-parallel prefill calls one."""
    plugin("1", "torch")
    assert right(Server("cuda", (8, 1), block_size=8), PREFILL)
    assert len(problems) == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_a_cache_that_neither_kernel_takes_gets_torch(plugin, npu, problems, sglangs_npu_calls, caplog, dtype):
    plugin("prefill,decode", None)
    server = Server("npu", cache_dtype=dtype)
    assert all(right(server, batch) for batch in (PREFILL, DECODE))
    assert (len(problems), sglangs_npu_calls, len(lines(caplog, "plain torch for attention"))) == (2, [], 1)


def test_the_native_switch_leaves_sglang_nothing_that_it_refuses(plugin, npu, problems, sglangs_npu_calls, monkeypatch):
    monkeypatch.setattr(machine, "capturing", lambda _: True)
    plugin(backend=None, **{NATIVE: "1"})
    assert right(Server("npu", (8, 1)), PREFILL)
    assert (len(problems), sglangs_npu_calls) == (1, [])


@pytest.mark.parametrize(
    ("dtype", "dim", "width", "taken"),
    [
        *((torch.bfloat16, DIM, width, True) for width in (1025, 2051, 2054, 2055, 8195)),
        *((torch.bfloat16, DIM, width, False) for width in (1028, 2052, 2053)),
        (torch.float16, DIM, 2051, False),
        (torch.bfloat16, 2 * DIM, 2051, False),
    ],
)
def test_what_sgl_kernel_npu_takes(npu, dtype, dim, width, taken):
    q, cache = (torch.empty(1, heads, dim, dtype=dtype) for heads in (6, 1))
    assert policy.sglang_attends(q, cache, width, context_parallel=False) == taken


def test_sizes_are_decided_once_for_all_layers_and_batches(plugin, monkeypatch):
    monkeypatch.setattr(attention, "describe", describe := MagicMock(wraps=attention.describe))
    plugin("prefill,decode", "torch")
    server = Server("npu")
    assert all(right(server, batch) for batch in (DECODE, PREFILL, ("DECODE", (9, 1)), PREFILL))
    assert describe.call_count == 2


def test_a_backend_with_only_the_block_op_leaves_decode_to_sglang(plugin, npu, gbsa_calls, sglangs_npu_calls):
    plugin("prefill,decode", "gbsa")
    server = Server("npu", page_size=128)
    assert all(right(server, batch) for batch in (PREFILL, DECODE))
    assert (gbsa_calls, len(sglangs_npu_calls)) == (["gbsa"], 1)


def test_a_layer_that_stores_no_kv_is_ours_on_an_npu(plugin, problems):
    plugin("1", "torch")
    server = Server("npu")
    batch = server.batch("EXTEND", (0, 5))
    out, logical = server.forward(batch, save_kv_cache=False)
    assert (reference.relative_l2(out, server.expected(batch, logical)) < 0.004, len(problems)) == (True, 1)


def test_a_layer_that_stores_no_kv_stays_on_a_gpu(plugin, problems, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr("sglang.srt.layers.attention.qsa.sparse_attn._sparse_gqa_prefill", kernel := MagicMock())
    plugin("1", "torch")
    server = Server("cuda")
    server.forward(server.batch("EXTEND", (0, 5)), save_kv_cache=False)
    (line,) = lines(caplog, "leaves")
    assert ("aren't in the pool" in line, problems, kernel[0].call_count) == (True, [], 1)


def test_rolling_back_to_cann_leaves_a_graph_to_sglang(plugin, npu, sglangs_npu_calls, caplog):
    passes(AttentionShape(6, 1, DIM))
    plugin("prefill,decode", "cann")
    server = Server("npu")
    assert right(server, PREFILL)
    server.capture(1)
    server.replay(server.batch(*DECODE))
    assert (len(sys.modules["torch_npu"].calls), len(sglangs_npu_calls), npu.calls) == (1, 1, [])
    assert len(lines(caplog, "can't serve a graph")) == 1


def test_a_server_starts_and_serves_with_no_tables_folder(plugin, npu, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_QSA_TABLES", "~no-such-user/tables")
    plugin("all", None)
    assert right(Server("npu"), PREFILL)
    assert (len(lines(caplog, "the tables folder can't be used")), npu.calls) == (1, [])
