"""What the model says of two plain kernels, for comparison with measurements.

One is a one-query gather kernel of packed CANN's shape. The time of a copy was fitted to that op, so agreement shows
that the model is consistent, not that it is accurate. The other is the one that `triton-qsa probe` times.
"""

import torch

from tune.estimate import checked
from tune.model import PACKED_CANN_US
from tune.schedule import rates
from tune.schedule.execute import execute
from tune.schedule.timing import replay
from tune.standin_device import standin_device

SOC, SLOTS, ROWS = "Ascend910B4", 2048, 2
SEGMENTS = 4
COPY_NS = rates.COPY_NS, rates.CAUTIOUS_COPY_NS


def main() -> None:
    soc = rates.SOCS[SOC]
    with standin_device(SOC) as launches:
        from tune.probe_kernel import one_query_kernel

        q, cache = torch.zeros(ROWS, 16, 512, dtype=torch.bfloat16), torch.zeros(SLOTS, 512, dtype=torch.bfloat16)
        slots = torch.randperm(SLOTS, dtype=torch.int32).repeat(ROWS)
        one_query_kernel[(1,)](torch.empty_like(q), q, cache, slots, ROWS, SLOTS, multibuffer=False)
        timing = replay(execute(launches[0])[0], rates.COPY_NS * soc.mhz / 1000, {})

        from triton_qsa.bench.gather import BLOCKS, POOLS, Gather

        gathers = {}
        for pool in (pool for pool in POOLS if pool.mib < soc.l2_mib):
            Gather(pool, SEGMENTS, torch.device("cpu"))()
            cores = execute(checked(launches)[-1])[0]
            cycles = (replay(cores, ns * soc.mhz / 1000, {}).cycles for ns in COPY_NS)
            gathers[pool] = [1000 * count / soc.mhz / (SEGMENTS * BLOCKS) for count in cycles]
    to_us = 1 / (ROWS * soc.cube_cores * soc.mhz)
    print(f"Per row on {SOC}: modelled {timing.cycles * to_us:.2f} us; packed CANN measured {PACKED_CANN_US} us")
    print("Busiest pipes, modelled:", ", ".join(f"{pipe} {c * to_us:.2f} us" for pipe, c in timing.busy.most_common(4)))
    print("`triton-qsa probe` from L2, in modelled ns a block at {} and {} ns a copy:".format(*COPY_NS))
    for pool, times in gathers.items():
        print(f"  {pool!s:20}", *(f"{ns:4.0f}" for ns in times))


if __name__ == "__main__":
    main()
