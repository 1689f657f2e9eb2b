"""Regenerates the shipped Ascend tables of the installed compiler line, from the lowering and the cost model."""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeGuard

from msgspec.structs import replace

from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.search import Search, changes
from triton_qsa.bench.catalogue import TOP_K
from triton_qsa.cli.options import heads, positive
from triton_qsa.core.attention.config import TileConfig, default_config
from triton_qsa.core.attention.op import BLOCK_OP, AttentionShape
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.machine import is_3_2
from triton_qsa.core.op import Bucket
from triton_qsa.core.sizes import SHIPPED_SHAPES
from triton_qsa.dispatch import lookup, table
from triton_qsa.dispatch.table import Candidate, Entry, Result, Table
from tune.chip.rates import MODELLED, SOCS, Soc, shipped
from tune.estimate.attention import Call, estimate
from tune.estimate.call import Estimate, LoweringError
from tune.processes import in_new_processes
from tune.standin_device import A5, standin_device, standin_stack

SEARCHED_SOC = "Ascend910_9362"
OWN_TABLES = {name: soc for name, soc in SOCS.items() if name not in lookup.SIBLINGS}
FINALISTS = 2  # Of the block op on that SoC. Only they are modelled for the token op and the other SoCs.
FEW_ROWS = 128
NOTE = "Made by `python -m tune.tables`. Every time is modelled; nothing here has run on an NPU."
A5_NOTE = "Made by `python -m tune.tables` from the 910C's choices. They lower for the 950, and none has been timed."

Timer = Callable[[TileConfig, Soc], float]


def _worth_modelling(config: KernelConfig, search: Search) -> TypeGuard[TileConfig]:
    """The model has nothing to say of compiler options. Only few rows gain by it from small tiles, or from none."""
    assert isinstance(config, TileConfig)
    assert isinstance(search.base, TileConfig)
    changed = set(changes(config, search.base))
    if search.bucket.rows <= FEW_ROWS:
        return changed <= {"queries"}
    # A lower `max_context` would tie on these workloads, and lose on the shorter contexts that their entries serve.
    near = config.queries >= search.base.queries // 2 and config.max_context >= search.base.max_context / 2
    return near and changed <= {"queries", "max_context"}


def _timer(call: Call) -> Timer:
    """Chips with as many cores, and as much to fetch from HBM, run the same steps at their own rates."""
    estimates: dict[Hashable, Estimate] = {}

    def modelled_us(config: TileConfig, soc: Soc) -> float:
        alike = config, soc.cube_cores, call.pool_bytes_from_hbm(soc)
        if alike not in estimates:
            estimates[alike] = estimate(call, config, soc)[0]
        return estimates[alike]._replace(soc=soc).us(shipped()[MODELLED])

    return modelled_us


def _finalists(modelled_us: Timer, search: Search) -> list[TileConfig]:
    times: dict[Candidate, float] = {}
    failed: list[Candidate] = []
    while config := next((c for c in search.untried(times, failed) if _worth_modelling(c, search)), None):
        try:
            times[config] = modelled_us(config, SOCS[SEARCHED_SOC])
        except LoweringError:
            failed.append(config)
    distinct: dict[float, TileConfig] = {}  # A change that makes no difference here is no runner-up.
    for candidate in search.ranked(times):
        assert isinstance(candidate, TileConfig)
        distinct.setdefault(times[candidate], candidate)
    return list(distinct.values())[:FINALISTS]


def _search(bucket: Bucket) -> Search:
    return Search(bucket, default_config(bucket.shape.group, "npu"), "npu", SOCS[SEARCHED_SOC].cube_cores)


def _entries(shapes: Sequence[tuple[int, int]], workloads: Sequence[str] | None) -> list[tuple[str, Entry]]:
    """Each with its SoC."""
    entries = []
    with standin_device(SEARCHED_SOC) as launches:
        for pair in shapes:
            finalists: dict[str, list[TileConfig]] = {}
            # The block op's come first.
            trials = sorted(Attention().tuning_trials(AttentionShape(*pair), TOP_K, tiny=False).items())
            for bucket, trial in (item for item in trials if not workloads or item[1].name in workloads):
                modelled_us, search = _timer(Call(launches, bucket.form, trial.blocks(), pair)), _search(bucket)
                if bucket.form == BLOCK_OP:
                    finalists[trial.name] = _finalists(modelled_us, search)
                for name, soc in OWN_TABLES.items():
                    times: dict[Candidate, float] = {
                        config: modelled_us(config, soc) for config in finalists[trial.name]
                    }
                    winner, *rest = (Result.of(config, times[config]) for config in search.ranked(times))
                    entry = Entry.of(bucket, basis="modelled", note=trial.name, winner=winner, runners_up=tuple(rest))
                    entries.append((name, entry))
                print(f"{bucket.shape}: {trial}: {changes(finalists[trial.name][0], search.base)}", flush=True)
    return entries


def _untuned(entry: Entry) -> Entry:
    winner, *rest = (Result.of(result.candidate) for result in entry.ranking)
    return replace(entry, basis="untuned", winner=winner, runners_up=tuple(rest))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tune.tables", description=__doc__)
    parser.add_argument("--heads", nargs="+", type=heads, default=SHIPPED_SHAPES, metavar="Q,KV")
    parser.add_argument("--workload", nargs="+", metavar="NAME", help="only these of the tuner's workloads")
    parser.add_argument("--jobs", type=positive, default=os.cpu_count() or 1, metavar="N", help="processes")
    parser.add_argument("--folder", type=Path, default=lookup.SHIPPED, help="entries that aren't redone are kept")
    args = parser.parse_args()

    shares = [args.heads[job :: args.jobs] for job in range(min(args.jobs, len(args.heads)))]
    by_soc = defaultdict(list)
    for entries in in_new_processes(partial(_entries, share, args.workload) for share in shares):
        for soc, entry in entries:
            by_soc[soc].append(entry)
    if not is_3_2(standin_stack(A5).triton):
        by_soc[A5] = [_untuned(entry) for entry in by_soc["Ascend910_9382"]]  # The nearest in cores and clock.
    for soc, entries_of_soc in by_soc.items():
        stack = standin_stack(soc)
        path = args.folder / lookup.shipped_path(stack).name
        kept = table.read(path).entries if path.exists() else ()
        old = Table(format=table.FORMAT, **stack._asdict(), note=A5_NOTE if soc == A5 else NOTE, entries=kept)
        table.write(path, table.merged(old, entries_of_soc))
        print("Wrote", path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
