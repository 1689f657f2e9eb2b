"""Takes every kernel, in every specialisation that the launchers use, through the compiler for a target.

On Ascend it fails on an overflow of on-chip memory, a hidden retry, an element-wise loop over data, or lost flags.
Nothing is run, and no Ascend binary is produced.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, product
from typing import Any

import torch
from msgspec.structs import replace

from triton_qsa.core.attention.arguments import AttentionCall
from triton_qsa.core.attention.config import MAX_TILE_ROWS, TileConfig, default_config
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.backward.arguments import BackwardCall
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.core.config import COMPILER_OPTIONS
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.core.machine import versions
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import DIMS, SHIPPED_SHAPES, SORT_SIZES
from triton_qsa.dispatch import lookup, table
from triton_qsa.kernels.attention import warmup as attention_warmup
from triton_qsa.kernels.backward import warmup as backward_warmup
from triton_qsa.kernels.indexer import warmup as indexer_warmup
from tune import inspect_ir
from tune.chip.rates import SOCS
from tune.compiler import installed
from tune.processes import in_new_processes
from tune.standin_device import CORES, GPU, Launch, standin_device, standin_stack
from tune.variants import GPU_SHARED_KIB, variants

INDEX_TYPES = (torch.int32, torch.int64)


def _tuned(soc: str, shape: Shape, default: Any) -> list[Any]:
    """Every value that the tuner may try, for a target whose scheduled IR the tests can't run with them."""
    changes = [] if soc in SOCS else variants(shape, False, "cuda" if soc == GPU else "npu")
    return [replace(default, **own) for own in changes]


def calls(soc: str, scope: str) -> Iterator[tuple[AttentionCall, TileConfig]]:
    """Calls that between them reach every specialisation of the defaults and of the shipped tables."""
    device_type = "cuda" if soc == GPU else "npu"

    def warm(
        shape: Shape,
        configs: Iterable[TileConfig] = (),
        index_types: Sequence[torch.dtype] = (torch.int32,) * 4,
        top_ks: Sequence[int] = SORT_SIZES[:1],
    ) -> Iterator[tuple[AttentionCall, TileConfig]]:
        warming = attention_warmup.calls(shape, index_types, torch.device("meta"), CORES[soc], top_ks)
        return product(warming, configs or [default_config(shape.group, device_type)])

    usual = AttentionShape(12, 1)
    default = default_config(12, device_type)
    yield from warm(usual)
    yield from islice(warm(AttentionShape(4, 1), [], (torch.int64,) * 4, SORT_SIZES[-1:]), 3, 4)  # The fullest plan.
    if scope == "quick":
        return
    yield from warm(usual, _tuned(soc, usual, default))
    yield from warm(usual, [default_config(12, "npu")])  # Ascend's pipeline compiles for a GPU too, which can run it.
    for shape, configs in shipped_configs(soc, runners_up=scope == "all").items():
        yield from warm(shape, configs)
    if scope == "shipped":
        return
    yield from warm(usual, [replace(default, **changes) for changes in variants(usual, singly=True)])
    all_index_types = list(product(INDEX_TYPES, repeat=4))
    for dim, dtype in product(DIMS, ("bfloat16", "float16")):
        for group in range(1, MAX_TILE_ROWS + 2):
            yield from warm(AttentionShape(group, 1, dim, dtype))
        yield from warm(AttentionShape(12, 1, dim, dtype), index_types=all_index_types[-1])
    for group, index_types in product((4, 12), all_index_types):
        yield from warm(AttentionShape(group, 1), index_types=index_types, top_ks=SORT_SIZES)


def backward_calls(soc: str, scope: str) -> Iterator[tuple[BackwardCall, TileConfig]]:
    """The same for the backward pass. Its plan is the forward pass's."""
    device_type = "cuda" if soc == GPU else "npu"
    usual = BackwardShape(12, 1)
    shapes, default = [usual], usual.default_config(device_type)
    if scope != "quick":
        shapes += [BackwardShape(*heads) for heads in SHIPPED_SHAPES]
    if scope == "all":
        sizes = product((1, 12, MAX_TILE_ROWS), DIMS, ("bfloat16", "float16"))
        shapes += [BackwardShape(group, 1, dim, dtype) for group, dim, dtype in sizes]
    changes = [] if scope == "quick" else variants(usual, False, device_type)
    pairs = [(shape, shape.default_config(device_type)) for shape in shapes]
    for shape, config in *pairs, *((usual, replace(default, **own)) for own in changes):
        yield next(backward_warmup.calls(shape, (torch.int32,) * 4, torch.device("meta"), CORES[soc], [512])), config


def selections(soc: str, scope: str) -> Iterator[tuple[IndexerCall, SelectConfig]]:
    """A sample of the indexer's specialisations."""
    device_type = "cuda" if soc == GPU else "npu"
    usual = IndexerShape(4, 1, 128)
    default = usual.default_config(device_type)

    def warm(
        shape: Shape = usual, config: SelectConfig = default, index_type: torch.dtype = torch.int32, top_k: int = 512
    ) -> Iterator[tuple[IndexerCall, SelectConfig]]:
        return product(indexer_warmup.calls(shape, [index_type], torch.device("meta"), CORES[soc], [top_k]), [config])

    yield from warm()
    if scope == "quick":
        return
    for config in _tuned(soc, usual, default):
        yield from islice(warm(config=config), 1)
    largest = list(warm(IndexerShape(16, 1, 256), top_k=2048))
    yield from largest if scope == "all" else largest[-2:]
    if scope == "all":
        yield from islice(warm(replace(usual, dim=64, dtype="float16"), index_type=torch.int64, top_k=1024), 1, 2)
        for changes in variants(usual, singly=True):
            yield from islice(warm(config=replace(default, **changes)), 2)


def shipped_configs(soc: str, runners_up: bool) -> dict[Shape, list[TileConfig]]:
    """For a 910, those of all the line's 910 tables, as the SoCs' cores are alike."""
    configs: dict[Shape, list[TileConfig]] = defaultdict(list)
    for stack in map(standin_stack, SOCS if soc in SOCS else [soc]):
        for entry in table.read(lookup.shipped_path(stack)).entries:
            own = configs[entry.bucket.shape]
            results = entry.ranking if runners_up else entry.ranking[:1]
            own += [result.config for result in results if result.config and result.config not in own]
    return configs


def _describe(launch: Launch) -> str:
    """The constants and the users' dtypes that set a specialisation apart."""
    users = (
        "out",
        "indices",
        "page_table",
        "request_ids",
        "positions",
        "firsts",
        "k_cache",
    )
    arguments: dict[str, Any] = launch.arguments
    dtypes = [str(arguments[name].dtype).removeprefix("torch.") for name in users if arguments.get(name) is not None]
    shown = [
        name for name in arguments if name.isupper() or (name in COMPILER_OPTIONS["npu"] and "SEGMENT" in arguments)
    ]
    return " ".join([*(f"{name}={arguments[name]}" for name in shown), ",".join(dtypes)])


def _judge(soc: str, launch: Launch) -> tuple[dict[str, int], list[str]]:
    binary, log = launch.compiled.binary, launch.compiled.log
    if soc != GPU:
        return inspect_ir.on_chip_bytes(log), inspect_ir.faults(log)
    if binary is None:
        return {}, [log]
    shared = binary.metadata.shared
    faults = {
        "shared memory overflow": shared > GPU_SHARED_KIB * 1024,
        "the launch leaves enable_fp_fusion to Triton": "enable_fp_fusion" not in launch.arguments,
    }
    return {"shared": shared}, [fault for fault, found in faults.items() if found]


def lower(soc: str, scope: str) -> tuple[int, int]:
    """Prints a line for each specialisation. Returns how many passed and failed."""
    verdicts: dict[int | str, bool] = {}
    with standin_device(soc) as launches:
        from triton_qsa.bench.probes.catalogue import PROBES, WORDS_IN_L2, Bench
        from triton_qsa.kernels.attention.launch import attend
        from triton_qsa.kernels.backward.launch import PROBLEM, differentiate
        from triton_qsa.kernels.indexer.launch import select

        bench = Bench(torch.device("meta"), WORDS_IN_L2)
        every: Iterable[Callable[[], object]] = chain(
            (partial(select, *arguments) for arguments in selections(soc, scope)),
            (partial(attend, *arguments) for arguments in calls(soc, scope)),
            (partial(differentiate, *arguments) for arguments in backward_calls(soc, scope) if not PROBLEM),
            (partial(probe, bench, 2) for probe in PROBES.values()),
        )
        for call in every:
            call()
            for launch in launches:
                name = f"{launch.kernel.__name__:17} {_describe(launch):60}"
                identity = id(launch.compiled) if launch.compiled.binary else name
                if identity not in verdicts:
                    memory, faults = _judge(soc, launch)
                    verdicts[identity] = not faults
                    sizes = "  ".join(f"{space} {size / 1024:3.0f} KiB" for space, size in memory.items())
                    verdict = "FAILED: " + "; ".join(faults) if faults else "ok"
                    print(f"{soc:14} {name} {sizes}  {verdict}", flush=True)
            launches.clear()
    return sum(verdicts.values()), len(verdicts) - sum(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tune.lower", description=__doc__)
    parser.add_argument("--soc", nargs="+", choices=CORES, default=["Ascend910_9362", "Ascend910B4"])
    scopes = "every group, dimension, dtype and tuned value; the tables' winners; or only a group of 12"
    parser.add_argument("--scope", choices=["all", "shipped", "quick"], default="all", help=scopes)
    args = parser.parse_args()
    if GPU in args.soc and args.scope == "all":
        parser.error(f"{GPU} takes --scope shipped or quick")
    print("Compiling with", versions(torch.device("cpu")) if GPU in args.soc else installed(), flush=True)
    counts = in_new_processes(partial(lower, soc, args.scope) for soc in args.soc)
    for soc, (passed, failed) in zip(args.soc, counts, strict=True):
        print(f"{soc}: {passed} specialisations lower, {failed} don't")
    return int(any(failed for _, failed in counts))


if __name__ == "__main__":
    sys.exit(main())
