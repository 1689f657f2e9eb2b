"""Runs the tests in `inside`, where tensors are on stand-ins for NPUs."""

import pytest

from tests.npu.run import HERE, run
from tests.support import ON_CPU


@pytest.mark.skipif(not ON_CPU, reason="torch takes one kind of accelerator, and this machine has a real one")
def test_the_branches_for_an_npu_work_on_a_standin():
    result = run("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "inside", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
