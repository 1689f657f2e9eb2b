"""Takes every kernel, in every specialisation that the launchers use, through the compiler for a target.

On Ascend it fails on an overflow of on-chip memory, a hidden retry, an element-wise loop over data, or lost flags.
Nothing is run, and no Ascend binary is produced.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from typing import Any

import torch

from triton_qsa.kernels.config import DIMS, MAX_TILE_ROWS, SORT_SIZES, default_config
from triton_qsa.machine import versions
from triton_qsa.problem import Blocks, Problem, TokenSlots
from tune import inspect_ir
from tune.standin_device import CORES, GPU, Launch, standin_device

GPU_SHARED_BYTES = 227 * 1024
INDEX_TYPES = (torch.int32, torch.int64)


def _problems(
    group: int, dim: int, dtype: torch.dtype, top_k: int, index_types: tuple[torch.dtype, ...]
) -> Iterator[Problem]:
    for rows in (4, 1024):  # With and without splits.
        q = torch.empty(rows, 2 * group, dim, dtype=dtype, device="meta")
        cache = q.new_empty(4, 64, 2, dim)
        shapes = zip([(rows, top_k), (2, 4), (rows,), (rows,)], index_types, strict=True)
        indices, table, requests, positions = (q.new_empty(shape, dtype=kind) for shape, kind in shapes)
        slots = indices.new_empty(rows, 4 * top_k + 3)
        for selection in (Blocks(indices, table, requests, positions, 4), TokenSlots(slots)):
            yield Problem(q, cache, cache, selection, dim**-0.5, False)


def problems(quick: bool) -> Iterator[Problem]:
    """Calls that between them reach every specialisation."""
    int32 = (torch.int32,) * 4
    if quick:
        yield from _problems(12, 256, torch.bfloat16, 512, int32)
        return
    all_index_types = list(product(INDEX_TYPES, repeat=4))
    for dim, dtype in product(DIMS, (torch.bfloat16, torch.float16)):
        for group in range(1, MAX_TILE_ROWS + 2):
            yield from _problems(group, dim, dtype, 512, int32)
        for index_types in all_index_types:
            yield from _problems(12, dim, dtype, 512, index_types)
    for group, top_k, index_types in product((4, 12), SORT_SIZES, all_index_types):
        yield from _problems(group, 256, torch.bfloat16, top_k, index_types)


def _describe(launch: Launch) -> str:
    """The constants and the users' dtypes that set a specialisation apart."""
    users = ("out", "block_indices", "token_slots", "indices", "page_table", "request_ids", "positions")
    arguments: dict[str, Any] = launch.arguments
    dtypes = [str(arguments[name].dtype).removeprefix("torch.") for name in users if arguments.get(name) is not None]
    return " ".join([*(f"{name}={value}" for name, value in arguments.items() if name.isupper()), ",".join(dtypes)])


def _judge(soc: str, launch: Launch) -> tuple[dict[str, int], list[str]]:
    binary, log = launch.compiled.binary, launch.compiled.log
    if soc != GPU:
        return inspect_ir.on_chip_bytes(log), inspect_ir.faults(log) or ([] if binary else [log[-500:]])
    if binary is None:
        return {}, [log]
    shared = binary.metadata.shared
    return {"shared": shared}, ["shared memory overflow"] * (shared > GPU_SHARED_BYTES)


def lower(soc: str, quick: bool) -> tuple[int, int]:
    """Prints a line for each specialisation. Returns how many passed and failed."""
    verdicts: dict[int | str, bool] = {}
    with standin_device(soc) as launches:
        from triton_qsa.kernels.launch import attend

        for problem in problems(quick):
            attend(
                problem, default_config(problem.q.shape[1] // problem.k_cache.shape[2], "cuda" if soc == GPU else "npu")
            )
            for launch in launches:
                name = f"{launch.kernel.__name__:17} {_describe(launch):60}"
                key = id(launch.compiled) if launch.compiled.binary else name
                if key not in verdicts:
                    memory, faults = _judge(soc, launch)
                    verdicts[key] = not faults
                    sizes = "  ".join(f"{space} {size / 1024:3.0f} KiB" for space, size in memory.items())
                    verdict = "FAILED: " + "; ".join(faults) if faults else "ok"
                    print(f"{soc:14} {name} {sizes}  {verdict}", flush=True)
            launches.clear()
    return sum(verdicts.values()), len(verdicts) - sum(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tune.lower", description=__doc__)
    parser.add_argument("--soc", nargs="+", choices=CORES, default=["Ascend910_9362", "Ascend910B4"])
    parser.add_argument("--quick", action="store_true", help="only (24,2) in BF16, at dimension 256")
    args = parser.parse_args()
    print("Compiling with", versions(torch.device("cpu")), flush=True)
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        counts = list(pool.map(lower, args.soc, [args.quick] * len(args.soc)))
    for soc, (passed, failed) in zip(args.soc, counts, strict=True):
        print(f"{soc}: {passed} specialisations lower, {failed} don't")
    return int(any(failed for _, failed in counts))


if __name__ == "__main__":
    sys.exit(main())
