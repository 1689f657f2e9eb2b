import pytest

from tests.support import wrap
from triton_qsa.backends.triton import record_paths


@pytest.fixture
def triton_calls():
    """For each call of our Triton backend, the flags that say where the tile path served."""
    with record_paths() as calls:
        yield calls


@pytest.fixture
def problems(monkeypatch):
    """What our torch backend is given."""
    seen = []
    wrap(monkeypatch, "torch", "attention", lambda run, call, config: seen.append(call) or run(call, config))
    return seen
