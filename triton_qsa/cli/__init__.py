"""The `triton-qsa` command. Each subcommand is a module here, imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from triton_qsa.cli.options import (
    add_inputs,
    add_model,
    add_shapes,
    add_workers,
    new_file,
    positive,
    positive_float,
    selections_file,
)
from triton_qsa.cli.streams import outliving_readers
from triton_qsa.core import __version__

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="triton-qsa", description="Qwen Sparse Attention kernels for Ascend NPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="run every backend on this machine against the reference")
    check.add_argument("--full", action="store_true", help="add 7,810 rows over 65,536 slots (needs an NPU or a GPU)")
    tune = commands.add_parser("tune", help="find the fastest correct backend and configuration, and write a table")
    for command in (check, tune):
        add_shapes(command)
        add_workers(command)
    tune.add_argument("--selections", type=selections_file, metavar="FILE.npz", help="tune on your own selections")
    tune.add_argument("--repeat", type=positive, default=1, metavar="N", help="put N copies of a window in one call")
    tune.add_argument("--minutes", type=positive_float, metavar="M", help="the time budget (default: 5 for each shape)")
    tune.add_argument("--fresh", action="store_true", help="forget these workloads' results, and measure anew")
    bench = commands.add_parser("bench", help="time the ops beside every peer that imports")
    add_model(bench, add_inputs(bench))
    bench.add_argument("--runs", type=positive, default=20, metavar="N", help="timed calls of each (default: 20)")
    bench.add_argument("--graph", action="store_true", help="time the calls in a CUDA graph, as a server runs decode")
    add_model(commands.add_parser("info", help="print the device, the versions and the available backends"))
    commands.add_parser("probe", help="time one small kernel for each rate of the cost model")
    report = commands.add_parser("report", help="run info, check, probe and a short bench, into one file to send")
    report.add_argument("file", type=new_file, metavar="FILE", help="a text file that doesn't exist yet")
    report.add_argument("--minutes", type=positive_float, default=30, metavar="M", help="for each step (default: 30)")
    add_model(report)

    chosen = argparse.Namespace(command=None, heads=None, indexer=None, dim=None)  # Not every command has these.
    with outliving_readers():
        try:
            parser.parse_args(argv, chosen)
            return int(import_module(f"triton_qsa.cli.{chosen.command}").run(chosen))
        except (ImportError, OSError, ValueError) as error:
            raise SystemExit(f"triton-qsa: {error}") from None
        except KeyboardInterrupt:
            print("triton-qsa: interrupted.", "Run it again to resume." * (chosen.command == "tune"), file=sys.stderr)
            return INTERRUPTED
