"""A consistency check of the model: a plain one-query gather kernel of packed CANN's shape, beside its measured time.

The time of a copy was fitted to that op, so agreement shows that the model is consistent, not that it is accurate.
"""

import torch

from tune.model import PACKED_CANN_US
from tune.schedule import rates
from tune.schedule.execute import execute
from tune.schedule.timing import replay
from tune.standin_device import standin_device

SOC, SLOTS, ROWS = "Ascend910B4", 2048, 2


def main() -> None:
    soc = rates.SOCS[SOC]
    with standin_device(SOC) as launches:
        from tune.probe_kernel import one_query_kernel

        q, cache = torch.zeros(ROWS, 16, 512, dtype=torch.bfloat16), torch.zeros(SLOTS, 512, dtype=torch.bfloat16)
        slots = torch.randperm(SLOTS, dtype=torch.int32).repeat(ROWS)
        one_query_kernel[(1,)](torch.empty_like(q), q, cache, slots, ROWS, SLOTS, multibuffer=False)
        timing = replay(execute(launches[0])[0], rates.COPY_NS * soc.mhz / 1000, {})
    to_us = 1 / (ROWS * soc.cube_cores * soc.mhz)
    print(f"Per row on {SOC}: modelled {timing.cycles * to_us:.2f} us; packed CANN measured {PACKED_CANN_US} us")
    print("Busiest pipes, modelled:", ", ".join(f"{pipe} {c * to_us:.2f} us" for pipe, c in timing.busy.most_common(4)))


if __name__ == "__main__":
    main()
