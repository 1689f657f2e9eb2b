"""`triton-qsa probe`: the time that a vector core takes to gather one block."""

from argparse import Namespace
from statistics import median

import torch

from triton_qsa.bench.measure import first_call, time_us
from triton_qsa.cli.info import device_or_interpreter, print_stack
from triton_qsa.core import machine

SEGMENTS = 512  # At 60 ns a block, a call then takes 4 ms, beside which its launch is small.
RUNS = 9


def run(options: Namespace) -> int:
    device = device_or_interpreter()
    from triton_qsa.bench.gather import BLOCKS, POOLS, Gather

    print_stack(device)
    pools, segments = list(POOLS), SEGMENTS
    if machine.interpreting():
        print("This is a rehearsal in Triton's interpreter. Its times mean nothing.")
        pools, segments = [pool for pool in POOLS if pool.mib == POOLS[0].mib], 2
    print("KV heads x dim in a pool  ns a block, on each vector core")
    wrong = 0
    for pool in pools:
        gather = Gather(pool, segments, device)
        if torch.equal(first_call(gather)[0][0], gather.expected()):
            us = median(time_us(gather, device) for _ in range(RUNS))
            print(f"{pool!s:26}{1000 * us / (segments * BLOCKS):.1f}")
        else:
            print(f"{pool!s:26}FAIL: it didn't copy the listed blocks")
            wrong += 1
    return int(wrong > 0)
