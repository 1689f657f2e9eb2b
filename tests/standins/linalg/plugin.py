"""What `pytest --soc` changes: the real launchers and Huawei's front end run, and then the linalg does."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest

from tune.schedule.rates import SOCS
from tune.schedule.verify import verify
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

    @pytest.fixture
    def lowered(self):
        return self

    @pytest.fixture
    def scheduled(self, monkeypatch):
        """Launches run as the scheduled IR instead, on stand-in cores whose flags and memories are checked."""
        if self.soc not in SOCS:
            pytest.skip("the stand-in cores are those of the 910B and the 910C")
        monkeypatch.setattr(self, "execute", verify)

    @pytest.fixture
    def launches(self, monkeypatch):
        """Lists the launches, which then don't run."""
        listed = []
        monkeypatch.setattr(self, "execute", listed.append)
        return listed
