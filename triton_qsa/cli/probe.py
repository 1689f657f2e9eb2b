"""`triton-qsa probe`: times one small kernel for each rate of the cost model."""

from argparse import Namespace

from triton_qsa.bench.probes import LINE, REHEARSAL
from triton_qsa.cli.info import device_or_interpreter, print_stack
from triton_qsa.core import machine


def run(options: Namespace) -> int:
    device = device_or_interpreter()
    from triton_qsa.bench.probes.catalogue import PROBES, WORDS_IN_HBM, WORDS_IN_L2, Bench

    print_stack(device)
    if rehearses := machine.interpreting():
        print(REHEARSAL)
    bench = Bench(device, WORDS_IN_L2 if rehearses else WORDS_IN_HBM)
    print("Each line has the rate that a kernel depends on most, the time of one turn, and what a turn is.")
    for rate, probe in PROBES.items():
        ns = probe.time_ns(bench, 1, head_start=0, runs=1) if rehearses else probe.time_ns(bench, probe.turns)
        print(LINE.format(rate=rate, ns=ns, turn=probe.turn), flush=True)
    return 0
