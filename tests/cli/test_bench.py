import json
import os
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module, metadata
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from triton.runtime.jit import KernelInterface

from tests.cli.models import save_model
from tests.cli.pipes import closed_pipe
from tests.support import DEVICE, batch
from triton_qsa import sparse_attention
from triton_qsa.backends import BACKENDS
from triton_qsa.bench.attention import SUITE, AttentionInputs
from triton_qsa.bench.catalogue import WORKLOADS, Request, Workload
from triton_qsa.bench.contenders import SUITES, contenders
from triton_qsa.bench.indexer import IndexInputs, Unordered
from triton_qsa.bench.measure import measure, planning_us
from triton_qsa.bench.workloads import make_blocks
from triton_qsa.cli import bench, main
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.indexer.op import IndexerShape

QUICK = ["bench", "--heads", "3,1", "--runs", "2"]


@pytest.fixture
def window(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "dispatch_overhead_us", lambda _: 1)
    path = tmp_path / "own.npz"
    np.savez(path, **{"[bold]ctx64_blocks": np.array([[3, 1], [0, 3]], np.int16), "ctx64_positions": [62, 63]})
    return path


def test_writes_a_table_json_and_a_plot(tmp_path, capsys):
    files = "--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")
    assert main([*QUICK, "--workload", "decode-1x4", *files]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    ours = report["records"][0]
    assert (ours["workload"], ours["rows"], ours["context"], ours["ratio"]) == ("decode-1x4", 4, 32770.5, 1)
    assert 0 < ours["p20_us"] <= ours["p50_us"] <= ours["p80_us"]
    assert ours["tflops"] == pytest.approx(4 * 3 * 256 * (4 * 2048 + 6) / ours["p50_us"] / 1e6)
    assert report["versions"]["torch"] == metadata.version("torch")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert ours["contender"] in capsys.readouterr().out


def test_runs_a_users_selections_and_keeps_their_names_as_text(window, capsys):
    assert main([*QUICK, "--selections", str(window)]) == 0
    assert "[bold]ctx64 " in capsys.readouterr().out


def test_a_wrong_peer_is_not_timed_a_missing_one_is_named_and_neither_fails_the_run(window, monkeypatch, capsys):
    field = {"wrong": lambda inputs: lambda: inputs.batch.q, "absent": lambda _: __import__("no_such_peer")}
    monkeypatch.setitem(SUITE.peers, DEVICE.type, field | {"broken": lambda _: [][0]})
    assert main([*QUICK, "--selections", str(window)]) == 0
    report = capsys.readouterr().out
    assert "wrong failed: WrongResultError: the output is outside" in report
    assert "absent skipped: No module named 'no_such_peer'" in report
    assert "broken failed: IndexError" in report


@pytest.mark.parametrize("error", [RuntimeError, ValueError, ImportError])
@pytest.mark.parametrize("name", ["triton block op", "triton select op", "packed CANN"])
def test_any_failure_of_ours_fails_the_run(window, monkeypatch, capsys, name, error):
    monkeypatch.setattr(bench, "contenders", lambda *_: {name: Mock(side_effect=error("broken"))})
    assert main([*QUICK, "--selections", str(window)]) == 1
    assert f"{name} failed: {error.__name__}: broken" in capsys.readouterr().out


def test_the_block_op_is_skipped_for_single_slots(monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, "scattered", Workload((Request(99, 2),), "scattered"))
    assert main([*QUICK, "--workload", "scattered"]) == 0
    assert "block op skipped: it takes blocks" in capsys.readouterr().out


def test_ctrl_c_keeps_the_records_in_every_output_and_a_kill_would_too(window, tmp_path, monkeypatch, capsys):
    out, so_far = tmp_path / "out.json", []

    def interrupt(_):
        so_far.extend([capsys.readouterr().err, out.exists() and json.loads(out.read_text())])
        raise KeyboardInterrupt

    monkeypatch.setitem(SUITE.peers, DEVICE.type, {"slow": interrupt})
    assert main([*QUICK, "--selections", str(window), "--json", str(out), "--plot", str(tmp_path / "out.png")]) == 130
    saved = json.loads(out.read_text())
    assert [record["contender"].split(" ", 1)[1] for record in saved["records"][:2]] == ["block op", "token op"]
    assert (saved["complete"], saved) == (False, so_far[1])
    assert f"token op: {saved['records'][1]['p50_us']:.0f} us" in so_far[0]  # All that `report` sees of a killed step.
    assert "token op" in capsys.readouterr().out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_before_any_record_leaves_an_earlier_file(window, tmp_path, monkeypatch):
    (tmp_path / "out.json").write_text("earlier")
    monkeypatch.setattr(bench, "measure", Mock(side_effect=KeyboardInterrupt))
    assert main([*QUICK, "--selections", str(window), "--json", str(tmp_path / "out.json")]) == 130
    assert (tmp_path / "out.json").read_text() == "earlier"


@pytest.mark.parametrize("buffering", [1, -1])
def test_a_closed_pipe_costs_no_record(window, tmp_path, buffering):
    files = "--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")
    with closed_pipe(buffering) as out, closed_pipe(1) as err, redirect_stdout(out), redirect_stderr(err):
        assert main([*QUICK, "--selections", str(window), *files]) == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["complete"], saved["records"][1]["p50_us"] > 0) == (True, True)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_json_sent_down_a_pipe_is_one_document(window):
    reading, writing = os.pipe()
    with open(reading) as reader:
        with open(writing):
            assert main([*QUICK, "--selections", str(window), "--json", f"/dev/fd/{writing}"]) == 0
        assert json.load(reader)["complete"]


def test_a_full_disk_costs_no_printed_record(window, capsys):
    with pytest.raises(SystemExit, match="No space left on device"):
        main([*QUICK, "--selections", str(window), "--json", "/dev/full"])
    assert "token op" in capsys.readouterr().out


def test_an_unknown_picture_format_is_refused_before_the_work(window, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"out\.pgn must end in one of .*png"):
        main([*QUICK, "--selections", str(window), "--plot", str(tmp_path / "out.pgn")])
    assert capsys.readouterr().out == ""


def test_a_models_heads_dimension_dtype_and_top_k_are_timed(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(bench, "measure", lambda *call: seen.append(call[1]) or measure(*call))
    model = save_model(tmp_path, head_dim=64, dtype="float16", indexer_budget=64)
    options = "--model", model, "--tp", "4", "--workload", "decode-1x1", "--json", str(tmp_path / "out.json")
    assert main(["bench", "--runs", "1", *options]) == 0
    index, *layers = dict.fromkeys(seen)
    assert (index.paged[0].shape, index.paged[0].dtype, index.top_k) == ((1, 4, 128), torch.bfloat16, 16)
    assert [(x.batch.q.shape, x.batch.q.dtype, x.batch.block_indices.shape) for x in layers] == [
        ((1, heads, 64), torch.float16, (1, 16)) for heads in (6, 12)
    ]
    records = json.loads((tmp_path / "out.json").read_text())["records"]
    assert {(r["dim"], r["dtype"], r["top_k"]) for r in records} == {(128, "bfloat16", 16), (64, "float16", 16)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"other": [1]}, "has no array whose name ends in _blocks"),
        ({"my_blocks": [[1]]}, "my_blocks needs ctx<N> in its name"),
        ({"ctx8_blocks": [[1]]}, "needs its positions in an array ctx8_positions"),
        ({"ctx8_blocks": [[1.5]], "ctx8_positions": [7]}, "must be integer"),
        ({"ctx8_blocks": [[1]], "ctx8_positions": [7, 8]}, r"not int64 \[1, 1\] and int64 \[2\]"),
        ({"ctx8_blocks": [[1]], "ctx8_positions": [-7]}, "must be from 0"),
        ({"ctx8_blocks": [[-1]], "ctx8_positions": [7]}, r"bad\.npz: ctx8_blocks has nothing to attend to"),
        ({"ctx8_blocks": [[1, 9]], "ctx8_positions": [6]}, r"bad\.npz: ctx8_blocks has nothing to attend to"),
    ],
)
def test_a_bad_selections_file_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        main([*QUICK, "--selections", str(tmp_path / "bad.npz")])


@pytest.mark.parametrize("content", [b"", b"ctx8_blocks", b"PK\x03\x04cut short"])
def test_a_file_that_is_no_archive_is_explained(tmp_path, content):
    (tmp_path / "bad.npz").write_bytes(content)
    with pytest.raises(SystemExit, match=r"bad\.npz is not an \.npz"):
        main([*QUICK, "--selections", str(tmp_path / "bad.npz")])


def test_a_damaged_file_gets_one_line_from_each_command(window, monkeypatch, capsys):
    window.write_bytes(window.read_bytes().replace(b"NUMPY", b"NUMPX"))
    line = f"^triton-qsa: {re.escape(str(window))} is damaged.*$"
    for command in "bench", "tune":
        with pytest.raises(SystemExit, match=line):
            main([command, "--selections", str(window)])
    monkeypatch.setattr(sys, "argv", ["tune.model", "--selections", str(window)])
    with pytest.raises(SystemExit, match=line):
        import_module("tune.model").main()
    assert capsys.readouterr().out == ""


def _through_table(q, k, v, table, requests, positions):
    slots = table[requests[:, None], positions.clamp(min=0)].masked_fill(positions < 0, -1)
    return sparse_attention(q, k, v, slots, backend="torch")


def _standin_qsa_prefill(q, k, v, blocks, request_table, request_row, length, base, scale=1 / 16):
    assert (length - base, request_row.dtype, request_table.dtype) == (len(q), torch.int64, torch.int32)
    slots = reference.expand_blocks(blocks, request_table, request_row.expand(len(q)), torch.arange(base, length), 1)
    return reference.attention(q, k, v, slots, scale)[0]


def _standin_sglang_prefill(q, k_cache, v_cache, slot_table, indices, cu_q, kv_lens, scale, *, max_q):
    entry = torch.repeat_interleave(cu_q.diff().long())
    visible = torch.arange(len(q), device=q.device) - cu_q[entry + 1] + kv_lens[entry] + 1
    assert max_q == cu_q.diff().max()
    unread = torch.arange(indices.shape[1], device=q.device) >= visible[:, None]
    return _through_table(q, k_cache, v_cache, slot_table, entry, indices.masked_fill(unread, -1))


def _standin_sglang_decode(q, k_cache, v_cache, req_to_token, row_req_pool_indices, indices, seq_lens, scale):
    positions = indices.masked_fill(indices >= seq_lens[:, None], -1)
    return _through_table(q, k_cache, v_cache, req_to_token, row_req_pool_indices, positions)


@pytest.mark.parametrize(
    ("device_type", "name"), [(kind, name) for kind in ("npu", "cuda") for name in contenders("attention", kind)]
)
def test_each_contender_gets_inputs_in_its_own_form(monkeypatch, cann_calls, gbsa_calls, device_type, name):
    """The peers are stand-ins with the signatures of CANN 9.3, sgl-kernel-npu and SGLang 1.0.1."""
    npu = SimpleNamespace(
        qsa_prefill=_standin_qsa_prefill, qsa_sparse_attention=lambda *a: sparse_attention(*a, backend="torch")
    )
    gpu = SimpleNamespace(
        sparse_gqa_paged_prefill_triton=_standin_sglang_prefill, sparse_gqa_decode_splitk_triton=_standin_sglang_decode
    )
    tutorials = SimpleNamespace(sparse_attention=npu.qsa_sparse_attention)
    monkeypatch.setitem(sys.modules, "sgl_kernel_npu.operators.attention", npu)
    monkeypatch.setitem(sys.modules, "sgl_kernel_npu.qwen3_8_flash_next.qsa_sparse_attention", tutorials)
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.attention.qsa.sparse_attn", gpu)
    inputs = AttentionInputs(batch((200, 4), (69, 3), dim=256))
    record = measure(contenders("attention", device_type)[name](inputs), inputs, runs=1)
    assert record["tile_share"] == (1 if name.startswith("triton") else None)


def test_cann_9_3s_peers_take_chunks_of_several_requests(gbsa_calls):
    blocks = make_blocks([Request(300, 19), Request(0, 9), Request(150, 1)], top_k=8)
    for shape, name in (
        (AttentionShape(4, 2, 64), "CANN union GBSA"),
        (IndexerShape(4, 1, 128), "CANN LightningIndexerV2"),
    ):
        inputs = SUITES[shape.op].make_inputs(shape, blocks, False, DEVICE)
        assert measure(contenders(shape.op, "npu")[name](inputs), inputs, runs=1)["p50_us"] > 0
    assert set(gbsa_calls) == {"unions", "gbsa", "indexer"}


def test_a_wrong_row_outside_the_sample_is_caught():
    inputs = AttentionInputs(batch((200, 200)))
    out = sparse_attention(*inputs.slots, backend="torch")
    assert 1 not in inputs.sampled_rows
    assert inputs.mismatch([out]) is None
    out[1, 0] *= 1.05
    assert inputs.mismatch([out]) == "row 1 differs from the torch backend's"


def test_a_layer_shows_the_selection_beside_its_peer_and_the_attention(tmp_path, capsys):
    options = "--heads", "2,1", "--indexer", "4,64", "--workload", "serving", "decode-16x4", "--runs", "1"
    assert main(["bench", *options, "--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]) == 0
    records = json.loads((tmp_path / "out.json").read_text())["records"]
    timed = [
        r["contender"] for r in records if r["shape"] == "4x64" and "p50_us" in r and "SGLang" not in r["contender"]
    ]
    assert [name.split(" ", 1)[1] for name in timed] == ["select op", "and topk"] * 2
    assert re.search(r"serving +4x64 +\(2,1\) +\d+ \(\d+%\) .* \d+ \(\d+%\)", capsys.readouterr().out)


def test_planning_is_timed_without_the_attention(monkeypatch):
    launched, launch = [], KernelInterface.__getitem__
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda k, grid: launched.append(k.fn.__name__) or launch(k, grid)
    )
    assert planning_us(AttentionInputs(batch((100, 9))), 1) > 0
    assert launched == ["plan_kernel"]


def test_a_wrong_selection_is_caught_in_any_row(monkeypatch):
    rows = torch.zeros(200, dtype=torch.int32), torch.arange(300, 500)
    inputs = IndexInputs(*rows, IndexerShape(4, 1, 64), 16, DEVICE, False)
    right = inputs.call("torch")()
    monkeypatch.delitem(BACKENDS["torch"].ops, "indexer")  # Its time would count against the first candidate.
    assert (inputs.mismatch([right]), inputs.mismatch(Unordered(right.flip(1)))) == (None, None)
    assert inputs.mismatch(Unordered(right.roll(1, 0))) == "it doesn't select the best keys"
    assert inputs.mismatch([right.flip(1)]) == "the selection isn't the reference's"
    right[1, 0] += 1
    assert inputs.mismatch([right]) == "row 1 differs from the torch backend's"
