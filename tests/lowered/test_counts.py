"""The model's counts are exact for a kernel that is small enough to count by hand."""

import torch
import triton
import triton.language as tl

from tune.chip.core import SCALAR_KINDS
from tune.chip.run import PLAIN, execute
from tune.chip.timing import Timed


@triton.jit(do_not_specialize=["turns", "divisor"])
def gather(out, x, index, turns, divisor):
    lane = tl.arange(0, 256)
    for turn in range(turns):
        tl.store(out + turn * 256 + lane, tl.load(x + tl.load(index + turn) // divisor * 256 + lane))


def test_each_turn_adds_its_own_bytes_copies_and_divisions(on_cores, launches):
    counts = []
    for turns in (10, 30):
        gather[(1,)](torch.zeros(30, 256), torch.zeros(30, 256), torch.arange(30, dtype=torch.int32), turns, 3)
        (program,) = execute(launches[-1], PLAIN[on_cores])
        divisions = sum(event.scalar[SCALAR_KINDS.index("division")] for event in program.trace)
        counts.append({**Timed(program, {}).graph.counts, "divisions": divisions})
    each_turn = {name: (counts[1][name] - counts[0][name]) / 20 for name in ("l2_bytes", "copies", "divisions")}
    assert each_turn == {"l2_bytes": 1024 + 1024 + 4, "copies": 2, "divisions": 1}
