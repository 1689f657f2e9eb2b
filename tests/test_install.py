"""Installs as a user would, outside the checkout. Building fetches hatchling from the package index."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("install")

DIST_INFO = re.compile(r"triton_qsa-[^/]+\.dist-info")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(parent):
    paths = (path for path in (parent / "triton_qsa").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(parent)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A commit of the tree as it is now. The checkout's own HEAD may be older, and it has files that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    run(*git, f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-verify", "--message=Snapshot", cwd=folder)
    run(*git, "checkout", "--", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)  # By way of the sdist.
    return next(folder.glob("*.whl"))


@pytest.fixture
def environment(tmp_path):
    """A new one that sees the tests' packages, less triton_qsa. pip can shadow them there, and can't change them.

    It stands in for an NPU image, whose build of torch asks for no Triton. A CUDA build pins one.
    """
    present, home = tmp_path / "present", tmp_path / "environment"
    present.mkdir()
    entries = {entry.name: entry for folder in site.getsitepackages()[::-1] for entry in Path(folder).glob("*")}
    for name in (name for name in entries if "triton_qsa" not in name):
        if re.fullmatch(r"torch-.*\.dist-info", name):
            copied = shutil.copytree(entries[name], present / name) / "METADATA"
            copied.write_bytes(re.sub(rb"Requires-Dist: triton\b.*\n", b"", copied.read_bytes()))
        else:
            (present / name).symlink_to(entries[name])
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))
    (packages / "present.pth").write_text(str(present))
    return home / "bin", packages


def test_the_wheel_holds_the_package_with_its_tables_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not DIST_INFO.match(name)}
    assert names == set(package_files(ROOT))
    assert "triton_qsa/dispatch/tables/Ascend910_9362-triton3.6.json" in names


def test_only_an_extra_asks_for_a_triton(wheel):
    """`triton` and `triton-ascend` overwrite each other's files."""
    (built,) = metadata.distributions(path=[str(wheel)])
    always = [requirement for requirement in built.requires if "extra ==" not in requirement]
    assert [name for name in always if name.startswith(("torch", "triton"))] == ["torch>=2.7"]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_an_install_adds_only_this_package_and_passes_check(source, repository, wheel, environment, tmp_path):
    programs, packages = environment
    arguments = ("--no-index", wheel) if source == "wheel" else (f"git+{repository.as_uri()}",)
    run(programs / "python", "-m", "pip", "install", *arguments, cwd=tmp_path)
    added = {entry.name for entry in packages.iterdir() if not DIST_INFO.match(entry.name)}
    assert added == {"present.pth", "triton_qsa"}
    assert package_files(packages) == package_files(repository)
    where = run(programs / "python", "-c", "import triton_qsa; print(triton_qsa.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)

    report = run(programs / "triton-qsa", "check", "--heads", "2,1", "--dim", "64", cwd=tmp_path)
    assert re.search(r"triton +tile +0.00\d\d +ok", report)
    assert re.search(r"All \d+ checks passed", report)
