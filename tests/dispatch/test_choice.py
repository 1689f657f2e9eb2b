import logging
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

import triton_qsa
from tests.support import DEVICE, ON_CPU, batch, every_other, indices, restart, tensors
from triton_qsa import explain, explain_indexer, sparse_attention
from triton_qsa.autotune.trials import Trial
from triton_qsa.backends import BACKENDS
from triton_qsa.backends.triton import record_paths
from triton_qsa.bench.catalogue import Request
from triton_qsa.core import machine
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape, attention_bucket
from triton_qsa.core.indexer import reference
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.core.op import Case
from triton_qsa.dispatch import choice, lookup, table
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Entry, Result
from triton_qsa.dispatch.warmup import triton_configs

on_cpu = pytest.mark.skipif(not ON_CPU, reason="about a machine with no accelerator")
SHAPE = AttentionShape(24, 2)
USERS_TABLE = Path(__file__).parent / "format_1.json"
USERS_CONFIG = table.read(USERS_TABLE).entries[0].winner.config


def decide(backend="auto", device=DEVICE, shape=SHAPE, rows=8000, **changes):
    return choice.decide(
        replace(shape.typical_case(device, attention_bucket(shape, rows, 2051, 16_000)), **changes), backend
    )


def record(config, fault=None, trial=PROOF):
    Journal(DEVICE, lookup.user_folder()).add(SHAPE, trial, Result.of(config, fault=fault))
    restart()


@pytest.fixture
def users_table(npu):
    lookup.user_folder().mkdir()
    return shutil.copy(USERS_TABLE, lookup.user_path(machine.stack(DEVICE), lookup.user_folder()))


@on_cpu
def test_a_cpu_gets_torch_and_the_reasons():
    decision = explain(*batch((20, 2)).as_slots())
    assert (decision.backend, decision.source) == ("torch", "built-in default")
    assert "interpreter" in decision.reasons["triton"]
    assert "needs an NPU" in decision.reasons["cann"]
    assert str(decision).startswith("torch, with TorchConfig(")


def test_a_gpu_gets_triton_where_it_can_run_and_has_not_failed(monkeypatch):
    monkeypatch.setattr(machine, "shared_memory_kib", lambda gpu: [227, 99][gpu.index])
    monkeypatch.setattr(machine, "stack", lambda _: machine.Stack("NVIDIA H100 80GB HBM3", None, "3.7.1"))
    h100 = torch.device("cuda", 0)
    assert "this GPU has 99" in decide(device=torch.device("cuda", 1)).reasons["triton"]
    decision = decide(device=h100)
    assert (decision.config, decision.reasons["torch"]) == (default_config(12, "cuda"), "triton comes first")
    assert decision.source == "shipped table H100.json, untuned at 8192 rows"
    assert "the head dimension is 96" in decide(device=h100, shape=AttentionShape(24, 2, 96)).reasons["triton"]
    Journal(h100, lookup.user_folder()).add(SHAPE, "decode", Result.of(decision.config, fault="wrong"))
    restart()
    assert decide(device=h100).backend == "torch"


def test_an_unchecked_npu_gets_cann_and_one_warning(npu, caplog):
    assert [decide(rows=rows).backend for rows in (1, 100, 8000)] == ["cann"] * 3
    assert decide(shape=AttentionShape(3, 1)).backend == "cann"
    assert decide(capturing=True).backend == "torch"
    assert decide("triton").backend == "triton"
    (warning,) = caplog.messages
    assert "Run `triton-qsa check`" in warning


def test_the_users_table_then_the_shipped_one_then_the_default(users_table):
    assert decide("triton").config == USERS_CONFIG
    assert decide("triton").source == f"user's table {users_table}, measured at 8192 rows"
    assert decide("triton", rows=256).source == "shipped table Ascend910_9362-triton3.6.json, modelled at 256 rows"
    assert decide("triton", shape=AttentionShape(5, 1)).source == "built-in default"


def test_a_pass_is_for_one_configuration_and_shape(users_table):
    record(default_config(12, "npu"))
    assert (decide().backend, decide(rows=256).backend) == ("cann", "triton")
    assert decide(shape=AttentionShape(12, 1)).backend == "cann"
    record(USERS_CONFIG, trial="decode")
    assert decide().backend == "cann"
    record(USERS_CONFIG)
    assert decide().config == USERS_CONFIG


def test_a_pass_holds_for_one_stack_until_a_trial_fails(npu, monkeypatch):
    config = decide("triton").config
    record(config)
    assert decide().backend == "triton"
    for target, name, value in (npu, "cann", "9.1.0"), (npu, "triton", "3.6.1"), (machine, "__version__", "9"):
        with monkeypatch.context() as change:
            change.setattr(target, name, value)
            restart()
            assert decide().backend == "cann"
    record(config, "wrong", "full")
    assert decide().reasons["triton"] == "it failed on this stack (full: wrong)"
    record(config, trial="full")
    assert decide().backend == "triton"


@pytest.mark.parametrize("file", ["kernels/attention/plan/union.py", "kernels/indexer/top_k.py", "core/sizes.py"])
def test_a_change_to_a_kernel_in_any_folder_ends_the_pass(npu, monkeypatch, file):
    record(decide("triton").config)
    assert decide().backend == "triton"
    changed, read = Path(triton_qsa.__file__).parent / file, Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path == changed))
    restart()
    assert "it hasn't passed" in decide().reasons["triton"]


def test_a_record_that_was_cut_short_costs_no_other(npu):
    journal = Journal(DEVICE, lookup.user_folder())
    journal.add(SHAPE, "decode", Result.of("cann", 1.0))
    journal.path.write_bytes(journal.path.read_bytes()[:-9])
    record(decide("triton").config)
    assert decide().backend == "triton"


def test_the_decisions_configuration_is_what_runs(users_table, npu, monkeypatch):
    ran = []
    monkeypatch.setattr(
        "triton_qsa.kernels.attention.launch.attend", lambda call, config: ran.append(config) or [None] * 3
    )
    b = batch((10, 600), heads=(24, 2), dim=256, top_k=512)
    triton_qsa.block_sparse_attention(*b, backend="triton")
    sparse_attention(*b.as_slots(), backend="triton")
    explained = explain(*b[:4], page_table=b.page_table, backend="triton"), explain(*b.as_slots(), backend="triton")
    assert ran == [decision.config for decision in explained]
    assert ran[0] == USERS_CONFIG != ran[1]


def test_warmup_takes_every_configuration_that_may_serve_and_no_untried_one(users_table):
    assert triton_configs(DEVICE, SHAPE, "auto") == []
    record(USERS_CONFIG)
    assert triton_configs(DEVICE, SHAPE, "auto") == [USERS_CONFIG]
    everything = {decide("triton", rows=rows).config for rows in (1, 32, 256, 8000)}
    assert set(triton_configs(DEVICE, SHAPE, "triton")) >= everything
    assert len(everything) >= 3


@pytest.mark.parametrize(
    ("name", "compiler", "dense_dim", "reason"),
    [
        ("Ascend310P3", "3.6.0", True, "this is an Ascend310P3"),
        ("Ascend950PR_9579", "3.2.2", True, "need triton-ascend 3.6, and this is 3.2.2"),
        ("Ascend950PR_9579", "3.6.0", False, "last dimension is strided"),
        ("Ascend910B4", "3.2.2", False, "last dimension is strided"),
    ],
)
def test_what_an_npu_cannot_run_is_declined(monkeypatch, name, compiler, dense_dim, reason):
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    monkeypatch.setattr(machine, "device_name", lambda _: name)
    monkeypatch.setattr(machine, "stack", lambda _: machine.Stack(name, "9.3.0", compiler))
    case = Case(SimpleNamespace(type="npu"), attention_bucket(SHAPE, 1, 1, None), 1, dense_dim)
    assert reason in BACKENDS["triton"].decline(case)


@pytest.mark.parametrize("value", ["triton", " Triton\r"])
def test_the_variable_sets_what_auto_means(monkeypatch, value):
    inputs = batch((20, 2)).as_slots()
    explain(*inputs)
    monkeypatch.setenv("TRITON_QSA_BACKEND", value)
    with record_paths() as paths:
        sparse_attention(*inputs)
        sparse_attention(*inputs, backend="torch")
    assert len(paths) == 1
    assert explain(*inputs).reasons["torch"] == "TRITON_QSA_BACKEND='triton' was asked for"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TRITON_QSA_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"TRITON_QSA_BACKEND must be one of .*, but is 'fast'"):
        explain(*batch((20, 2)).as_slots())


def test_a_named_backend_never_falls_back():
    with pytest.raises(RuntimeError, match="backend='triton' can't serve this call: the head dimension is 96"):
        sparse_attention(*tensors(1, 4, dim=96), indices([[0]]), backend="triton")


@on_cpu
def test_triton_on_a_cpu_names_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        sparse_attention(*batch((20, 2)).as_slots(), backend="triton")


def test_each_distinct_decision_is_logged_once(caplog):
    caplog.set_level(logging.INFO, "triton_qsa")
    for heads, rows, top_k in ((6, 1), 2, 4), ((6, 1), 3, 5), ((4, 2), 2, 4), ((6, 1), 2, 4):
        explain(*batch((20, rows), heads=heads, top_k=top_k).as_slots())
    assert [record.message[:5] for record in caplog.records if record.levelname == "INFO"] == ["(6,1)", "(4,2)"]


def test_a_decision_is_cached_within_a_bucket_of_rows():
    assert explain(*batch((20, 5)).as_slots()) is explain(*batch((20, 7)).as_slots())


def test_a_folder_with_no_table_for_the_stack_is_named_once(npu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_QSA_TABLES", str(tmp_path / "typo"))
    assert all(decide("triton", rows=rows).source.startswith("shipped") for rows in (1, 8000))
    (warning,) = caplog.messages
    assert f"There is no {tmp_path}/typo/Ascend910_9362-cann9.0.0-triton3.6.0.post4.json" in warning


def test_forgetting_a_workload_approves_nothing_that_failed(npu):
    config = decide("triton").config

    def forget():
        Journal(DEVICE, lookup.user_folder()).forget({(SHAPE, "long")})
        restart()

    record(config)
    forget()
    assert decide().config == config
    record(config, "wrong", "long")
    forget()
    assert "hasn't passed" in decide().reasons["triton"]
    record(config, "wrong", "full")
    forget()
    record(config)
    assert decide().warning.endswith("it failed on this stack (full: wrong).")


def indexer_calls(paged):
    """An op, its arguments, and those of `explain_indexer`."""
    q, keys = (torch.randint(-3, 4, size).to(DEVICE, torch.bfloat16) for size in ((2, 4, 64), (64, 1, 64)))
    zeros, ends, table = indices([0, 0]), indices([50, 64]), indices([[0, 1, 2, 3]]) if paged else None
    expected = reference.select(q, keys, [0, 0], [50, 64], 8)
    keys = keys.unflatten(0, (4, 16)) if paged else keys
    op = triton_qsa.select_paged_blocks if paged else triton_qsa.select_blocks
    call = partial(op, q, keys, *[table] * paged, zeros, ends, 8)
    return call, partial(explain_indexer, q, keys, 8, page_table=table), expected


@pytest.mark.parametrize("paged", [False, True])
def test_rolling_back_to_cann_selects_with_torch(npu, monkeypatch, paged):
    call, explained, expected = indexer_calls(paged)
    config = explained(backend="triton").config
    Journal(DEVICE, lookup.user_folder()).add(IndexerShape(4, 1, 64), PROOF, Result.of(config))
    restart()
    assert (call().tolist(), explained().backend, npu.calls) == (expected, "triton", [("run", config)])

    npu.calls.clear()
    monkeypatch.setenv("TRITON_QSA_BACKEND", "cann")
    assert (call().tolist(), explained().backend, npu.calls) == (expected, "torch", [])
    assert explained().reasons["triton"] == "TRITON_QSA_BACKEND='cann' was asked for, and cann has attention only"
    assert triton_configs(DEVICE, IndexerShape(4, 1, 64), "auto") == []
    with pytest.raises(RuntimeError, match="backend='cann' can't serve this call: it has attention only"):
        call(backend="cann")


def test_the_indexers_explanation_depends_on_its_form(npu):
    q, keys = tensors(2, 24, heads=(4, 1))[:2]
    assert explain_indexer(q, keys, backend="triton").path is None
    assert (
        "a page has 8 index keys"
        in explain_indexer(q, keys.view(3, 8, 1, 64), page_table=indices([[0]])).reasons["triton"]
    )
    assert "a top_k of up to 2048" in explain_indexer(q, keys, 2049).reasons["triton"]
    with pytest.raises(ValueError, match="top_k must not be negative, but is -1"):
        explain_indexer(q, keys, -1)


def call_with(op="blocks", page_size=64, top_k=8, block_size=4, scale=None, gaps=False, heads=(6, 1)):
    """An op and `explain`, with their arguments."""
    b = batch((100, 2), heads=heads, page_size=page_size, top_k=top_k)
    if gaps:
        b = b._replace(v_cache=every_other(b.v_cache, 0))
    if op == "slots":
        return partial(sparse_attention, *b.as_slots(), scale), partial(explain, *b.as_slots(), scale)
    return (
        partial(triton_qsa.block_sparse_attention, *b, scale, block_size=block_size),
        partial(explain, *b[:4], scale, page_table=b.page_table, block_size=block_size),
    )


@pytest.fixture
def checked(npu):
    """Every configuration for (6,1) heads of 64 has passed."""
    for config in default_config(6, "npu"), replace(default_config(6, "npu"), queries=0):
        Journal(DEVICE, lookup.user_folder()).add(AttentionShape(6, 1, 64), PROOF, Result.of(config))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"page_size": 1}, "the page size is 1,"),
        ({"page_size": 30}, "the page size is 30,"),
        ({"top_k": 2049}, "a row has 2049 blocks"),
        ({"block_size": 2}, "block_size is 2"),
        ({"scale": 0.0}, "softmax_scale is under 1e-20"),
        ({"op": "slots", "top_k": 2049}, "a row has 2049 blocks"),
        ({"op": "slots", "scale": -1.0}, "softmax_scale is under 1e-20"),
        ({"op": "slots", "page_size": 6, "gaps": True}, "gaps between pages"),
    ],
)
def test_a_call_for_the_row_path_goes_to_cann_unless_cann_cannot_serve(
    checked, npu, monkeypatch, caplog, options, cause
):
    call, explained = call_with(**options)
    call()
    assert (len(sys.modules["torch_npu"].calls), npu.calls, caplog.messages) == (1, [], [])
    assert (explained().backend, explained().path) == ("cann", None)
    assert re.match(f"the whole call would take its slow row path, as .*{cause}", explained().reasons["triton"])
    assert explained(backend="triton").path == explained(batch_invariant=True).path == "row"

    monkeypatch.setattr(machine, "capturing", lambda _: True)
    assert re.match(f"triton, .*\n  path: row, as .*{cause}", str(explained()))
    (warning,) = caplog.messages
    assert cause in warning


@pytest.mark.parametrize(
    "options", [{"page_size": 4}, {"page_size": 48}, {"op": "slots", "page_size": 48, "gaps": True}]
)
def test_a_call_that_is_explained_as_tiled_is(checked, options):
    call, explained = call_with(**options)
    with record_paths() as paths:
        call()
    assert (explained().path, explained().cause, bool(paths[0].all())) == ("tile", None, True)


def test_the_other_causes_of_the_row_path_are_named(checked):
    assert call_with(top_k=2048)[1]().path == "tile"
    assert call_with()[1](batch_invariant=True).cause == "batch_invariant is set"
    assert "129 query heads to a KV head" in call_with(heads=(129, 1))[1](backend="triton").cause


def test_a_gpu_keeps_the_row_path(monkeypatch):
    monkeypatch.setattr(machine, "shared_memory_kib", lambda _: 227)
    monkeypatch.setattr(machine, "stack", lambda _: machine.Stack("NVIDIA H100 80GB HBM3", None, "3.7.1"))
    decision = decide(device=torch.device("cuda", 0), row_cause="block_size is 2")
    assert (decision.backend, decision.path, decision.cause) == ("triton", "row", "block_size is 2")


@pytest.mark.parametrize(
    ("options", "queries", "backend"),
    [({"page_size": 30}, 21, "cann"), ({"page_size": 30}, 0, "triton"), ({"top_k": 2049}, 21, "triton")],
)
def test_only_a_time_of_the_row_path_itself_puts_it_before_cann(checked, options, queries, backend):
    bucket = attention_bucket(AttentionShape(6, 1, 64), 2, 4 * options.get("top_k", 8) + 3, 128)
    winner = Result.of(replace(default_config(6, "npu"), queries=queries), 100)
    entry = Entry.of(bucket, basis="measured", winner=winner, runners_up=(Result.of("cann", 300),))
    lookup.store(machine.stack(DEVICE), lookup.user_folder(), [entry])
    assert call_with(**options)[1]().backend == backend


@pytest.mark.parametrize("basis", ["modelled", "untuned"])
def test_a_row_path_that_was_never_timed_beside_cann_does_not_come_before_it(checked, basis):
    """The shipped tables choose the row path for a few rows, and have no time for CANN."""
    bucket = attention_bucket(AttentionShape(6, 1, 64), 2, 35, 128)
    winner = Result.of(replace(default_config(6, "npu"), queries=0), 100 if basis == "modelled" else None)
    lookup.store(machine.stack(DEVICE), lookup.user_folder(), [Entry.of(bucket, basis=basis, winner=winner)])
    assert call_with(page_size=30)[1]().backend == "cann"


@pytest.mark.parametrize(
    ("requests", "path"),
    [
        pytest.param([(900, 1)] * 128, "row", id="decode"),
        pytest.param([(9, 1)] * 300, "row", id="much decode"),
        pytest.param([(9, 1)] * 1025, "tile", id="too many rows for decode"),
        pytest.param([(900, 4)] * 2, "row", id="a little verify"),
        pytest.param([(900, 4)] * 8, "tile", id="verify"),
        pytest.param([(900, 100)], "tile", id="a short prefill"),
    ],
)
def test_the_shipped_tables_plan_a_small_call_only_if_its_rows_share_requests(npu, requests, path):
    b = batch(*requests, heads=(24, 2), dim=256, top_k=512)
    decision = explain(*b[:4], page_table=b.page_table, backend="triton")
    trial = Trial("", SHAPE, tuple(Request(*request) for request in requests))
    assert decision.path == path
    assert decision.config == lookup.first_config(trial.bucket, machine.stack(DEVICE))
