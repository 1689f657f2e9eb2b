"""Time against context. This needs matplotlib, which the `plot` extra installs."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure


def check_format(path: Path) -> None:
    endings = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]
    if path.suffix and path.suffix.lower() not in endings:
        raise ValueError(f"{path} must end in one of {', '.join(endings)}")


def plot(records: list[dict[str, Any]], time: str, title: str, path: Path) -> None:
    """One panel for each head shape and one line for each `contender`, of the microseconds per row in `time`."""
    panels: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in sorted((record for record in records if time in record), key=lambda record: record["context"]):
        line = panels[record["shape"]][record["contender"]]
        line.append((record["context"], record[time] / record["rows"]))

    columns = max(min(len(panels), 4), 1)
    rows = max(-(-len(panels) // columns), 1)
    figure = Figure(figsize=(max(3 * columns, 6), 2.6 * rows + 1), layout="constrained")
    for index, (heads, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=f"{heads} heads", xscale="log")
        for name, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=name)
        axes.set_ylim(bottom=0)
        if index == 1:
            figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("mean context, tokens")
    figure.supylabel("microseconds per row")
    figure.savefig(path, dpi=90)
