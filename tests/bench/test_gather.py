import re
import subprocess
import sys
from importlib import metadata

import pytest


@pytest.mark.skipif(not list(metadata.distributions(name="triton-ascend")), reason="needs triton-ascend")
def test_the_probes_kernel_lowers_and_costs_one_modelled_copy_a_block():
    report = subprocess.check_output([sys.executable, "-m", "tune.probe"], text=True)
    times = [float(ns) for pair in re.findall(r"in 8 MiB +(\d+) +(\d+)", report) for ns in pair]
    assert times == pytest.approx([60, 250] * 3, rel=0.15)
