"""The `triton-qsa` command. Each subcommand is a module here, imported only when it runs."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from triton_qsa import __version__
from triton_qsa.bench.catalogue import add_inputs, new_file, positive


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="triton-qsa", description="Qwen Sparse Attention kernels for Ascend NPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="run every backend on this machine against the reference")
    check.add_argument("--full", action="store_true", help="add 7,810 rows over 65,536 slots (needs an NPU or a GPU)")
    bench = commands.add_parser("bench", help="time the ops beside every peer that imports")
    add_inputs(bench)
    bench.add_argument("--runs", type=positive, default=20, metavar="N", help="timed calls of each (default: 20)")
    bench.add_argument("--plot", type=new_file, metavar="FILE", help="draw time against context (needs matplotlib)")
    commands.add_parser("info", help="print the device, the versions and the available backends")

    options = parser.parse_args(argv)
    try:
        return int(import_module(f"triton_qsa.cli.{options.command}").run(options))
    except (ImportError, OSError, ValueError) as error:
        raise SystemExit(f"triton-qsa: {error}") from None
