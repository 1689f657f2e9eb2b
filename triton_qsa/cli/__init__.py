"""The `triton-qsa` command. Each subcommand is a module here, imported only when it runs."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from triton_qsa import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="triton-qsa", description="Qwen Sparse Attention kernels for Ascend NPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="run every backend on this machine against the reference")
    check.add_argument("--full", action="store_true", help="add 7,810 rows over 65,536 slots (needs an NPU or a GPU)")
    commands.add_parser("info", help="print the device, the versions and the available backends")

    options = vars(parser.parse_args(argv))
    return int(import_module(f"triton_qsa.cli.{options.pop('command')}").run(**options))
