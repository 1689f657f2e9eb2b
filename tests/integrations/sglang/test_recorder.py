import pytest
import torch

from tests.integrations.sglang.standin_server import Server
from triton_qsa.bench.selections import read_windows
from triton_qsa.cli import main
from triton_qsa.integrations.sglang import recorder


def test_a_window_is_the_largest_requests_complete_blocks(plugin, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recorder, "WINDOW_ROWS", 6)
    plugin("1", "torch", TRITON_QSA_RECORD=tmp_path / "own.npz")
    server = Server("npu")
    _, logical = server.forward(server.batch("EXTEND", (0, 2), (128, 9), (64, 3)))
    ((name, (blocks, positions)),) = read_windows(tmp_path / "own.npz").items()
    assert (name, positions.tolist()) == ("ctx137_layer0", list(range(131, 137)))
    for row, position, tokens in zip(blocks, positions, logical[5:11], strict=True):
        complete = tokens[(tokens >= 0) & (tokens < (position + 1) // 4 * 4)]
        assert torch.equal(row[row >= 0], complete[::4] // 4)
    assert main(["bench", "--selections", str(tmp_path / "own.npz"), "--heads", "2,1", "--runs", "1"]) == 0
    assert "ctx137_layer0" in capsys.readouterr().out


def test_the_sample_is_bounded_and_a_restart_adds_to_it(plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WINDOWS", 6)
    counts = []
    for first in 128, 160:
        plugin.unload()
        plugin("1", "torch", TRITON_QSA_RECORD=tmp_path / "own.npz")
        server = Server("cpu")
        for prefix in range(first, first + 24, 4):
            server.forward(server.batch("EXTEND", (prefix, 2)))
        counts.append(len(read_windows(tmp_path / "own.npz")))
    assert counts == [4, 6]


def test_another_kind_of_file_is_never_overwritten(plugin, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"notes\.txt is not an \.npz file"):
        plugin("1", TRITON_QSA_RECORD=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_does_not_stop_the_server(plugin, problems, tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    plugin("1", "torch", TRITON_QSA_RECORD=tmp_path / "own.npz")
    server = Server("cpu")
    server.forward(server.batch("EXTEND", (64, 2)))
    assert (len(problems), "couldn't record selections" in caplog.text) == (1, True)
