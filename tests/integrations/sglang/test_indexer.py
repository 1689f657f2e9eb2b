"""SGLang's real indexer methods, metadata and compressed cache, with our selection and with its own."""

from types import SimpleNamespace

import pytest
import torch

from tests.standins.sglang_server import BUDGET, Server
from tests.support import wrap
from triton_qsa.core.indexer.op import IndexerShape

# isort: split
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from triton_qsa.bench.indexer import PEERS, IndexInputs
from triton_qsa.core.peers import SGLANG_INDEXER

FP8 = torch.float8_e4m3fn
INDEXER = SimpleNamespace(index_n_heads=4, block_topk=BUDGET // 4, token_topk=BUDGET, compress_ratio=4)


@pytest.fixture
def selections(monkeypatch):
    """What our Triton indexer is given."""
    seen = []
    wrap(monkeypatch, "triton", "indexer", lambda run, call, config: seen.append(call) or run(call, config))
    return seen


def tokens(mode, *requests, dtype=torch.bfloat16, padded_heads=4, **options):
    """Each row's selected tokens, sorted. No score is zero, so there are no ties."""
    server = Server("cpu", tokens=3000)
    server.pool.qsa_compressed_flat.copy_(torch.rand(server.pool.qsa_compressed_flat.shape))
    batch = server.batch(mode, *requests)
    server.backend.init_forward_metadata(batch)
    metadata = server.backend.forward_metadata.indexer_metadata
    q = torch.nn.functional.pad(torch.rand(len(batch.positions), 4, 128), (0, 0, 0, padded_heads - 4)).to(dtype)
    rows = batch.positions, metadata.get_seqlens_expanded()
    if mode == "EXTEND":
        keys, starts, ends, _ = metadata.get_prefill_mqa_inputs(0, batch.positions)
        selected = QSAIndexer.select_prefill_tokens(INDEXER, q, keys.to(dtype), starts, ends, *rows, **options)
    else:
        cache, *paging = metadata.get_decode_mqa_inputs(0)
        selected = QSAIndexer.select_decode_tokens(INDEXER, q, cache.to(dtype), *paging, *rows, **options)
    return selected.sort().values


@pytest.fixture(autouse=True)
def unwatched(memory, monkeypatch):
    """SGLang's own kernel gathers the keys, with masks that ours mustn't have."""
    monkeypatch.setattr(memory, "_check", lambda *_: None)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (("EXTEND", (2600, 5), (0, 9), (2044, 12)), {}),
        (("EXTEND", (2600, 3)), {"defer_expansion": True}),
        (("EXTEND", (0, 2)), {}),
        (("DECODE", (2903, 1), (70, 1), (2500, 1)), {"padded_heads": 8}),
        (("TARGET_VERIFY", (2622, 4), (2049, 4)), {}),
        (("TARGET_VERIFY", (2622, 4), (2049, 4)), {"rows_per_request": 4, "defer_expansion": True}),
        (("DRAFT_EXTEND_V2", (2700, 3)), {}),
    ],
)
def test_we_select_what_sglang_does(plugin, selections, batch, options):
    plugin("prefill,decode")
    expected = tokens(*batch, **options)
    assert not selections
    plugin.unload()
    plugin("indexer")
    assert torch.equal(tokens(*batch, **options), expected)
    assert len(selections) == (batch != ("EXTEND", (0, 2)))  # That one has no key yet.


def test_an_fp8_index_cache_stays_with_one_line(plugin, selections, caplog):
    plugin("indexer")
    for _ in range(2):
        assert tokens("DECODE", (2500, 1), dtype=FP8).shape == (1, BUDGET + 3)
    assert (caplog.text.count("leaves the selection to SGLang"), selections) == (1, [])


@pytest.mark.parametrize(
    ("dtype", "backend", "invariant"),
    [(torch.float16, None, False), (torch.float16, "cann", False), (torch.float16, None, True), (FP8, None, False)],
)
def test_an_npu_gets_torch_for_keys_that_sglang_refuses(plugin, npu, monkeypatch, dtype, backend, invariant):
    batches, seen = [("EXTEND", (2600, 3)), ("DECODE", (2500, 1))], []
    expected = [tokens(*batch, dtype=dtype) for batch in batches]
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.batch_invariant_ops._batch_invariant_MODE", invariant)
    wrap(monkeypatch, "torch", "indexer", lambda run, call, config: seen.append(call) or run(call, config))
    plugin("indexer", backend)
    assert all(map(torch.equal, (tokens(*batch, dtype=dtype) for batch in batches), expected))
    assert len(seen) == 2


@pytest.mark.parametrize(("capturing", "tensors"), [(False, 1), (True, 2)])
def test_layers_share_request_ids_unless_a_capture_made_them(plugin, monkeypatch, capturing, tensors):
    seen = []
    wrap(monkeypatch, "torch", "indexer", lambda run, call, config: seen.append(call) or run(call, config))
    monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _: capturing)
    plugin("indexer", "torch")
    for _ in range(2):
        tokens("DECODE", (70, 1))
    assert len({id(call.firsts) for call in seen}) == tensors


def test_a_new_backend_warms_the_indexer(plugin, npu, monkeypatch):
    warmed = []
    monkeypatch.setattr("triton_qsa.ops.select.warm", lambda _, shape, *rest: warmed.append((shape, *rest)))
    plugin("indexer")
    Server("npu")
    assert warmed == [(IndexerShape(4, 1, 128), "auto", [torch.int32] * 4, [512])]


@pytest.mark.parametrize("paged", [False, True])
def test_the_benchmark_can_call_sglangs_own(paged):
    rows = torch.tensor([0, 0, 1], dtype=torch.int32), torch.tensor([2500, 2501, 90])
    inputs = IndexInputs(*rows, IndexerShape(4, 1, 128), 512, torch.device("cpu"), paged)
    assert inputs.mismatch(PEERS[SGLANG_INDEXER](inputs)()) is None


def test_rolling_back_to_cann_leaves_the_selection_and_its_warm_up(plugin, npu, monkeypatch, caplog):
    caplog.set_level("INFO", "triton_qsa")
    batches = ("EXTEND", (2600, 3)), ("DECODE", (2500, 1))
    expected, warmed = [tokens(*batch) for batch in batches], []
    for module in "attention", "select":
        monkeypatch.setattr(f"triton_qsa.ops.{module}.warm", lambda _, shape, *rest: warmed.append(shape.op))
    monkeypatch.setattr("triton_qsa.ops.compute.decide_selection", None)
    plugin("all", "cann")
    assert all(map(torch.equal, (tokens(*batch) for batch in batches), expected))
    assert warmed == ["attention"]
    assert caplog.text.count("leaves the selection to SGLang: TRITON_QSA_BACKEND is cann") == 1
    assert "QSA kernels for prefill, decode (backend cann)" in caplog.text
