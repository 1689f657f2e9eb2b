from io import BytesIO
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.standins.sglang_server import Server
from triton_qsa.backends import BACKENDS
from triton_qsa.backends.torch import attend
from triton_qsa.cli import main
from triton_qsa.core.files import lock
from triton_qsa.core.recordings import read_windows
from triton_qsa.integrations.serving import recorder


def prefill(server, *requests, layers=1, **changes):
    batch = server.batch("EXTEND", *requests)
    vars(batch).update(changes)
    with server.running():
        server.backend.init_forward_metadata(batch)
        inputs = server.inputs(batch)
        for layer in range(layers):
            server.attend(batch, *inputs, layer_id=layer % 2)
    return inputs[3]


@pytest.fixture
def start(plugin, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS["torch"].ops, "attention", lambda problem, _: (problem.q, None))

    def new_server():
        plugin.unload()
        plugin("1", "torch", TRITON_QSA_RECORD=tmp_path / "own.npz")
        return Server("npu", tokens=5000)

    return new_server


def test_a_window_is_the_largest_sparse_requests_last_rows(start, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "WINDOW_ROWS", 18)
        logical = prefill(start(), (0, 40), (3000, 20), (2500, 17))
    ((name, (blocks, positions)),) = read_windows(tmp_path / "own.npz").items()
    assert (name, positions.tolist()) == ("ctx3020_layer0", list(range(3002, 3020)))
    assert torch.equal(blocks * 4, logical[42:60, :2048:4])
    monkeypatch.setitem(BACKENDS["torch"].ops, "attention", attend)
    assert main(["bench", "--selections", str(tmp_path / "own.npz"), "--heads", "2,1", "--runs", "1"]) == 0
    assert "ctx3020_layer0" in capsys.readouterr().out


def test_short_prompts_decode_rows_and_a_graphs_dummies_are_not_recorded(start, tmp_path):
    server = start()
    prefill(server, (0, 40), (2000, 20))
    prefill(server, (0, 40), (3000, 1))
    prefill(server, (4500, 20), rids=None)
    assert not (tmp_path / "own.npz").exists()


def test_each_doubling_is_bounded_across_restarts_and_spread_over_layers(start, tmp_path):
    for prefixes in (2100, 2200, 2300), (2400, 4500):
        server = start()
        for prefix in prefixes:
            prefill(server, (prefix, 16), layers=14)
    assert list(read_windows(tmp_path / "own.npz")) == [f"ctx{n}_layer{i}" for n in (2116, 2216, 4516) for i in (0, 1)]


def test_another_kind_of_file_is_never_overwritten(plugin, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"notes\.txt is not an \.npz file"):
        plugin("1", TRITON_QSA_RECORD=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_does_not_stop_the_server(start, monkeypatch, caplog):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    prefill(start(), (3000, 16))
    assert "couldn't record selections" in caplog.text


def archive(save=np.savez, **arrays):
    save(content := BytesIO(), **arrays)
    return content.getvalue()


WINDOW = {"ctx8_blocks": [[1, 0]], "ctx8_positions": [7]}
PACKED = archive(np.savez_compressed, **WINDOW)
UNREADABLE = {
    "emptied": b"",
    "cut short": PACKED[:-30],
    "overwritten": PACKED[:65] + bytes(20) + PACKED[85:],
    "another program's arrays": archive(weights=[1.5]),
    "a window without positions": archive(ctx9_blocks=[[1]]),
    "an array that needs pickle": archive(**WINDOW, notes={"by": "me"}),
}


@pytest.mark.parametrize("damage", UNREADABLE)
def test_a_file_damaged_while_serving_fails_no_request_and_is_left_as_it_is(start, tmp_path, caplog, damage):
    server, path = start(), tmp_path / "own.npz"
    path.write_bytes(UNREADABLE[damage])
    prefill(server, (3000, 16), layers=8)
    assert path.read_bytes() == UNREADABLE[damage]
    (warning,) = (message for message in caplog.messages if "couldn't record" in message)
    assert (str(path) in warning, "\n" in warning) == (True, False)

    path.unlink()
    prefill(server, (3000, 16), layers=7)
    assert list(read_windows(path)) == ["ctx3016_layer0"]


def offer(path, blocks):
    recorder.Recorder(path).offer(blocks, torch.zeros(16, dtype=torch.int32), torch.arange(100, 116), 128, 0)


def test_a_failure_on_the_device_fails_no_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.Tensor, "where", Mock(side_effect=torch.OutOfMemoryError("out of memory")))
    offer(tmp_path / "own.npz", torch.zeros(16, 2, dtype=torch.int32))
    assert "out of memory" in caplog.text


def test_a_window_that_readers_would_refuse_is_not_added(tmp_path):
    (tmp_path / "own.npz").write_bytes(PACKED)
    offer(tmp_path / "own.npz", torch.full((16, 2), -1))
    assert (tmp_path / "own.npz").read_bytes() == PACKED


def test_a_lock_that_is_never_released_costs_only_the_window(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "LOCK_SECONDS", 0)
    server = start()
    with lock(tmp_path / "own.npz"):
        prefill(server, (3000, 16))
    assert "could not be acquired" in caplog.text
