"""These tests need vLLM and vLLM-Ascend, in an environment of their own: `make test-vllm`."""

import logging
import os
import sys
from pkgutil import resolve_name

import pytest

from tests.standins import vllm_server
from triton_qsa.core.log import logger
from triton_qsa.integrations.serving import startup, switches
from triton_qsa.integrations.vllm import SWAP, hooks, install

TARGETS = {**install.LAYER_TARGETS, **install.ATTENTION_TARGETS, **install.INDEXER_TARGETS}


def load_plugins():
    from vllm import plugins

    plugins.plugins_loaded = False
    plugins.load_general_plugins()


def is_ours(function):
    code = getattr(getattr(function, "func", function), "__code__", None)
    return getattr(code, "co_filename", None) in (install.__file__, hooks.__file__)


def wrapped():
    """Each place that holds one of our wrappers: the holder and the name."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(f"{install.PACKAGE}.")]
    return {
        (holder, name)
        for owner, _, name in (f"{install.PACKAGE}.{target}".rpartition(".") for target in TARGETS)
        for holder in (resolve_name(owner), *modules)
        if is_ours(vars(holder).get(name))
    }


def unload():
    for holder, name in wrapped():
        setattr(holder, name, getattr(holder, name).__wrapped__)
    for cached in install.install, startup._once:
        cached.cache_clear()
    logger.parent = logging.root


@pytest.fixture(scope="session", autouse=True)
def first_import():
    """As in a server, the plugin is loaded, twice, before vLLM-Ascend is imported. Says what happened then."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWAP, "all")
        load_plugins()
        load_plugins()
    imported = [name for name in sys.modules if name.startswith("vllm_ascend")]
    vllm_server.vllm_ascend()
    places = wrapped()
    unload()
    return imported, places, wrapped()


@pytest.fixture
def plugin(monkeypatch):
    """Runs vLLM's plugin loader with some environment variables."""

    def load(swap=None, backend="triton", record=None):
        for name, value in {SWAP: swap, "TRITON_QSA_BACKEND": backend, switches.RECORD: record}.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, os.fspath(value))
        load_plugins()

    load.unload, load.wrapped = unload, wrapped
    yield load
    unload()


@pytest.fixture
def lines(caplog):
    """Finds our lines among those that vLLM's own logger shows."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging

    configure_logging(LoggingConfig())
    logging.getLogger("vllm").addHandler(caplog.handler)
    yield lambda word: [record.getMessage() for record in caplog.records if word in record.getMessage()]
    logging.getLogger("vllm").removeHandler(caplog.handler)


@pytest.fixture
def memory():
    """vLLM-Ascend's own kernels run in the interpreter too, and needn't keep our rules for masks."""
