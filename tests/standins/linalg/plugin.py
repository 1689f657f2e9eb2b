"""What `pytest --soc` changes: the real launchers and Huawei's front end run, and then the linalg does."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest

from tune.chip.rates import SOCS
from tune.chip.run import SCHEDULE, STREAM, best_source, verify
from tune.standin_device import standin_device, standin_stack


class Lowered:
    def __init__(self, config):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        self.soc, self.stack = config.option.soc, standin_stack(config.option.soc)
        launches = stack.enter_context(standin_device(self.soc))

        from triton import JITFunction

        from tests.standins.linalg.run import run

        self.execute, record = run, JITFunction.run

        def launch(kernel, *args, warmup, **kwargs):
            record(kernel, *args, warmup=warmup, **kwargs)
            if not warmup:
                self.execute(launches[-1])
            launches.clear()

        stack.enter_context(patch.object(JITFunction, "run", launch))
        # The Triton backend takes CPU tensors only for the interpreter. The kernels have their target by now.
        stack.enter_context(patch("triton_qsa.core.machine.interpreting", lambda: True))
        stack.enter_context(patch("triton_qsa.backends.triton.interpreter_problem", lambda: None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        """The mark `slow_stream` leaves a test's instruction stream to the sweep."""
        for item in items:
            if item.get_closest_marker("slow_stream") and item.callspec.params["on_cores"] == STREAM:
                item.add_marker("sweep")

    @pytest.fixture
    def lowered(self):
        return self

    @pytest.fixture(params=[SCHEDULE, STREAM])
    def on_cores(self, request, monkeypatch):
        """Launches run on stand-in cores instead, whose flags and memories are checked. This names their input."""
        if self.soc not in SOCS:
            pytest.skip("the stand-in cores are those of the 910B and the 910C")
        if request.param not in (SCHEDULE, best_source()):
            pytest.skip("this compiler ends at the scheduled IR")
        monkeypatch.setattr(self, "execute", partial(verify, source=request.param))
        return request.param

    @pytest.fixture
    def launches(self, monkeypatch):
        """Lists the launches, which then don't run."""
        listed = []
        monkeypatch.setattr(self, "execute", listed.append)
        return listed
