"""A whole layer's time, in its three parts."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

PARTS = "selection", "planning", "attention"
Records = Iterable[dict[str, Any]]


def print_layers(basis: str, time: str, selections: Records, attentions: Records) -> None:
    """Pairs the records of each workload. An attention's `time` includes its `planning_us`, if it has any."""
    table = Table("workload", "indexer", "heads", *(f"{part}, {basis} us" for part in PARTS), box=None)
    for selection, attention in product(selections, attentions):
        if selection["workload"] == attention["workload"]:
            planning, total = attention.get("planning_us"), selection[time] + attention[time]
            times = selection[time], planning, attention[time] - (planning or 0)
            case = selection["workload"], selection["shape"], attention["shape"]
            table.add_row(*map(Text, case), *("-" if us is None else f"{us:.0f} ({us / total:.0%})" for us in times))
    if table.rows:
        Console(width=160).print(table)
