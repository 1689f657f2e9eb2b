from dataclasses import fields
from functools import partial

import pytest
from torch_npu._C import State, state

from triton_qsa.backends import torch as torch_backend
from triton_qsa.backends import triton


@pytest.fixture(autouse=True)
def runtime():
    """The stand-in's state, as new but for the binaries that Triton has loaded."""
    for field in fields(State):
        if field.name != "loaded":
            setattr(state, field.name, getattr(State(), field.name))
    return state


@pytest.fixture
def results(monkeypatch):
    """The stand-in's launches compute nothing, so the torch backend supplies the result after them."""

    def compute(launch, plain, call, config):
        launch(call, config)
        return plain(call, torch_backend.TorchConfig())

    for op, launch in triton.BACKEND.ops.items():
        monkeypatch.setitem(triton.BACKEND.ops, op, partial(compute, launch, torch_backend.BACKEND.ops[op]))
