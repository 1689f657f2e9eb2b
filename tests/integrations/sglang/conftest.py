"""These tests need SGLang, in an environment of its own: `make test-sglang`."""

import os
import sys
from pkgutil import resolve_name

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # Before SGLang imports Triton.

from tests.standins import sglang_server
from triton_qsa.integrations.serving import startup, switches
from triton_qsa.integrations.sglang import NATIVE, SWAP, install


@pytest.fixture
def plugin(monkeypatch):
    """Runs SGLang's plugin loader with some environment variables, as a new process would."""
    from sglang.srt import plugins

    for name in (SWAP, NATIVE, switches.RECORD):
        monkeypatch.delenv(name, raising=False)
    originals = []  # SGLang can't take a hook off.
    for owner, _, name in (
        f"{install.PACKAGE}.{target}".rpartition(".")
        for target in install.TARGETS | install.ZIGZAG_TARGETS | install.INDEXER_TARGETS
    ):
        holders = [resolve_name(owner), sglang_server.module, sys.modules[f"{install.PACKAGE}.qsa"]]
        originals += [(holder, name, vars(holder)[name]) for holder in holders if name in vars(holder)]
    originals = [entry for entry in originals if entry[1] != "__init__" or isinstance(entry[0], type)]

    def unload():
        for entry in originals:
            setattr(*entry)
        plugins.HookRegistry.reset()
        plugins._plugins_loaded = False
        startup._once.cache_clear()

    def load(swap=None, backend="triton", **variables):
        for name, value in {SWAP: swap, "TRITON_QSA_BACKEND": backend, **variables}.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, os.fspath(value))
        plugins.load_plugins()

    load.unload = unload
    yield load
    unload()


@pytest.fixture(autouse=True)
def sglangs_npu_calls(monkeypatch):
    return sglang_server.install_sgl_kernel_npu(monkeypatch)
