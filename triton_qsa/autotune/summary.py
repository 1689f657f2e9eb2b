"""The table with which `triton-qsa tune` ends."""

from collections.abc import Mapping, Sequence

import rich.table
from rich.console import Console

from triton_qsa.autotune.search import describe
from triton_qsa.backends import BACKENDS, is_rival
from triton_qsa.core.machine import Stack
from triton_qsa.core.op import Bucket
from triton_qsa.dispatch.table import Entry, Result, Table


def _us(result: Result | None) -> str:
    return "-" if result is None else "failed" if result.fault else f"{result.us:.0f}" if result.us else "-"


def _name(result: Result | None, entry: Entry, stack: Stack) -> str:
    if result and result.kernel_config:
        return describe(result.kernel_config, entry.bucket.shape.default_config(stack.device_type))
    return result.backend if result else "nothing passed"


def _since(entry: Entry, last_tables: Sequence[Table], stack: Stack) -> str:
    earlier = ((table, old) for table in last_tables for old in table.entries if old.bucket == entry.bucket)
    table, old = next(earlier, (None, None))
    if not (table and old):
        return "new"
    was, now = _name(old.winner, old, stack), _name(entry.winner, entry, stack)
    changes = ["same winner" if was == now else f"was {was}"]
    if old.winner and old.winner.us and entry.winner and entry.winner.us:
        changes.append(f"time {entry.winner.us / old.winner.us - 1:+.0%}")
    versions = zip(("CANN", "Triton"), table.stack[1:], stack[1:], strict=True)
    return "; ".join(changes) + "".join(f" ({name} {then})" for name, then, today in versions if then != today)


def show(
    entries: Sequence[Entry], before: Mapping[Bucket, Result | None], last_tables: Sequence[Table], stack: Stack
) -> None:
    rivals = list(filter(is_rival, BACKENDS))
    timed = (f"{name} us" for name in ("before", "after", *map(str.upper, rivals), "peer"))
    grid = rich.table.Table("heads", "op", "rows", "workload", *timed, "winner", "since the last table", box=None)
    failures: dict[str, str | None] = {}
    for entry in entries:
        heads = entry.bucket.shape.label
        results = {result.backend: result for result in (*entry.failures, *entry.ranking)}
        peer = min(entry.peers, key=lambda result: result.us or 0, default=None)
        times = map(_us, (before[entry.bucket], entry.winner, *map(results.get, rivals), peer))
        form = next(name for name, function in entry.bucket.shape.forms.items() if function == entry.op)
        case = heads, form, str(entry.rows), entry.note
        grid.add_row(*case, *times, _name(entry.winner, entry, stack), _since(entry, last_tables, stack))
        failures |= {f"{heads} {_name(result, entry, stack)}": result.fault for result in entry.failures}
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(grid)
    for candidate, fault in failures.items():
        print(f"Failed: {candidate}: {fault}")
