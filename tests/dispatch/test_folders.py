"""Folders that a user can't use, and one that two users share."""

import codecs
import os
import re
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import triton_qsa
from tests.support import DEVICE, batch, restart
from triton_qsa.backends import BACKENDS, triton_cache
from triton_qsa.cli import main
from triton_qsa.core import machine
from triton_qsa.core.attention.config import default_config
from triton_qsa.core.attention.op import AttentionShape, attention_bucket
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.journal import PROOF, Journal
from triton_qsa.dispatch.table import Entry, Result
from triton_qsa.dispatch.warmup import triton_configs

FIRST, SECOND, GROUP = 54321, 54322, 54320  # None has an entry in /etc/passwd or /etc/group.
SHAPE, CONFIG = AttentionShape(6, 1, 64), default_config(6, "npu")


@contextmanager
def as_user(uid, umask=0o022):
    """A new process of that user. Python's own files may be closed to it, so import all that is needed first."""
    if os.geteuid():
        pytest.skip("only root can stand for other users")
    groups, gid = os.getgroups(), os.getgid()
    try:
        os.setgroups([GROUP])
    except OSError:
        pytest.skip("this container has no other users")
    restart()
    codecs.lookup("ascii")  # filelock loads it late.
    umask = os.umask(umask)
    try:
        os.setresgid(uid, uid, gid)
        os.setresuid(uid, uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(gid, gid, gid)
        os.setgroups(groups)
        os.umask(umask)


@pytest.fixture
def place():
    """Other users can enter it, unlike pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(params=["no home", "another's home", "a file"])
def no_folder(request, place, monkeypatch):
    """Returns what makes the user's cache folder unusable."""

    def spoil():
        for name in ("HOME", "XDG_CACHE_HOME", "TRITON_HOME", triton_cache.VARIABLE):
            monkeypatch.setenv(name, "")  # So that it is restored, whoever sets it.
            monkeypatch.delenv(name)
        if request.param != "no home":
            monkeypatch.setenv("HOME", str(place / "home"))
            (place / "home").touch() if request.param == "a file" else (place / "home").mkdir(0o700)
        return as_user(FIRST)

    return spoil


def explain():
    return triton_qsa.explain(*batch((20, 2)).as_slots())


def record():
    Journal(DEVICE, lookup.user_folder()).add(SHAPE, PROOF, Result.of(CONFIG))


def own_folder(path, uid, gid, mode):
    if os.geteuid():
        pytest.skip("only root can stand for other users")
    path.mkdir()
    os.chown(path, uid, gid)
    path.chmod(mode)
    return path


def test_every_op_runs_with_one_warning(npu, gbsa_calls, no_folder, caplog):
    b = batch((20, 2), page_size=128)
    keys, ends = b.k_cache.flatten(0, 1), b.positions

    def results():
        return [
            *(triton_qsa.block_sparse_attention(*b, backend=name) for name in ("auto", *BACKENDS)),
            triton_qsa.sparse_attention(*b.as_slots()),
            triton_qsa.select_blocks(b.q, keys, b.request_ids, ends, 4),
            triton_qsa.select_paged_blocks(b.q, b.k_cache, b.page_table, b.request_ids, ends, 4),
            torch.tensor(len(triton_configs(DEVICE, SHAPE, "auto"))),
        ]

    expected = results()
    caplog.clear()
    with no_folder():
        assert all(map(torch.equal, results(), expected))
        assert explain().backend == "cann"
        assert "the tables folder can't be used" in explain().reasons["triton"]
    (warning,) = caplog.messages
    assert "Set TRITON_QSA_TABLES to a folder that this user can write to" in warning


def test_info_still_tells_what_serves(npu, no_folder, capsys):
    assert main(["info"]) == 0  # It imports what it needs while it still may.
    capsys.readouterr()
    with no_folder():
        assert main(["info"]) == 0
    assert "Table:    none: the tables folder can't be used" in capsys.readouterr().out


def test_check_names_the_remedy_and_it_works(npu, no_folder, place, monkeypatch):
    monkeypatch.setattr("triton_qsa.cli.check.check_trials", lambda *_, **__: [])
    monkeypatch.setattr("triton_qsa.autotune.runner.Runner.compile", lambda *_, **__: {})
    monkeypatch.setattr("triton_qsa.autotune.tunable.Tunable.proving_trials", lambda *_, **__: [])
    check, own = ["check", "--heads", "6,1", "--dim", "64"], own_folder(place / "own", FIRST, FIRST, 0o700)
    main(check)
    with no_folder():
        with pytest.raises(SystemExit, match="Set TRITON_QSA_TABLES to a folder that this user can write to"):
            main(check)
        monkeypatch.setenv("TRITON_QSA_TABLES", str(own))
        assert main(check) == 0
        assert explain().backend == "triton"


def test_triton_gets_a_private_cache_until_the_user_names_one(no_folder, place, monkeypatch, caplog):
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    monkeypatch.setattr(machine, "shared_memory_kib", lambda _: 227)
    monkeypatch.setattr(machine, "import_problem", lambda _: None)
    monkeypatch.setattr(tempfile, "tempdir", str(own := own_folder(place / "own", FIRST, FIRST, 0o700)))
    case = SHAPE.typical_case(torch.device("cuda", 0), attention_bucket(SHAPE, 1, 1, None))
    with no_folder():
        assert [BACKENDS["triton"].decline(case) for _ in range(2)] == [None, None]
        folder = Path(os.environ["TRITON_CACHE_DIR"]).stat()
        assert (folder.st_uid, stat.S_IMODE(folder.st_mode)) == (FIRST, 0o700)
        for named in own / "new", place:  # The second is read-only, as one that was filled beforehand may be.
            restart()
            os.environ["TRITON_CACHE_DIR"] = str(named)
            BACKENDS["triton"].decline(case)
            assert os.environ["TRITON_CACHE_DIR"] == str(named)
    (warning,) = caplog.messages
    assert "Set TRITON_CACHE_DIR to a folder that this user can write to" in warning


@pytest.mark.parametrize("closed", ["journals", "journals/*.jsonl"])
def test_an_unreadable_journal_is_reported_as_that(npu, place, monkeypatch, caplog, closed):
    monkeypatch.setenv("XDG_CACHE_HOME", str(place))
    record()
    assert explain().backend == "triton"
    (path,) = lookup.user_folder().glob(closed)
    path.chmod(0o700)
    with as_user(FIRST):
        decision = explain()
    assert decision.backend == "cann"
    assert re.match(r"the journal can't be read \(.*Permission denied: .*\.jsonl'\)", decision.reasons["triton"])
    (warning,) = caplog.messages
    assert warning.endswith("Let this user read it, then restart.")
    path.chmod(0o755)
    with as_user(FIRST):
        assert explain().backend == "triton"


def write_everything(rows):
    stack, folder = machine.stack(DEVICE), lookup.user_folder()
    journal = Journal(DEVICE, folder)
    journal.touch()
    journal.add(SHAPE, f"{rows} rows", Result.of("cann", 1.0))
    journal.forget({(SHAPE, "another")})
    lookup.store(
        stack, folder, [Entry.of(attention_bucket(SHAPE, rows, 1, None), basis="measured", winner=Result.of("cann"))]
    )
    return len(lookup.read_user_table(stack, folder).entries), len(journal.path.read_bytes().split(b"\n")) - 1


@pytest.mark.parametrize(("mode", "umask"), [(0o2770, 0o022), (0o770, 0o022), (0o2775, 0o077), (0o2775, 0)])
def test_two_users_share_a_folder_through_its_group(npu, place, monkeypatch, mode, umask):
    write_everything(1)
    shared = own_folder(place / "shared", 0, GROUP, mode)
    monkeypatch.setenv("TRITON_QSA_TABLES", str(shared / "tables"))
    for turn, uid in enumerate([FIRST, SECOND, FIRST], 1):
        with as_user(uid, umask):
            assert write_everything(2**turn) == (turn, turn)
            table = lookup.user_path(machine.stack(DEVICE), lookup.user_folder())
            table.with_name(f".{table.name}.new").touch(0o600)  # As a run that was killed leaves it.
    assert not [path for path in shared.rglob("*") if path.stat().st_mode & stat.S_IWOTH]


@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_any_other_folder_gives_nobody_else_the_right_to_write(npu, place, monkeypatch, mode):
    write_everything(1)
    monkeypatch.setenv("TRITON_QSA_TABLES", str(folder := own_folder(place / "own", FIRST, GROUP, mode)))
    with as_user(FIRST):
        write_everything(1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o755, 0o644}
