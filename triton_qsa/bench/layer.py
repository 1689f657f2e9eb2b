"""A whole layer's time, in its three parts."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

PARTS = "selection", "planning", "attention"


def print_layers(basis: str, layers: Mapping[tuple[str, str, str], tuple[float, float | None, float]]) -> None:
    """For each (workload, indexer, heads), the microseconds of each part. Planning may be inseparable, and None."""
    table = Table("workload", "indexer", "heads", *(f"{part}, {basis} us" for part in PARTS), box=None)
    for case, times in layers.items():
        total = sum(filter(None, times))
        table.add_row(*map(Text, case), *("-" if us is None else f"{us:.0f} ({us / total:.0%})" for us in times))
    Console(width=160).print(table)
