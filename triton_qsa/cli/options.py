"""The options that several commands share, `python -m tune.model` included. Importing this needs no torch."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from triton_qsa.bench.catalogue import PREFILL_GRID, WORKLOADS
from triton_qsa.core.sizes import SHIPPED_SHAPES


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be positive, but is {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < 1e5:
        raise ArgumentTypeError(f"must be over 0 and under 100,000, but is {text}")
    return float(text)


def new_file(text: str) -> Path:
    """Checked before the work is done, and not after."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return Path(text)


def selections_file(text: str) -> Path:
    """Read before the work starts, so that every command refuses a bad file with the same one line."""
    from triton_qsa.core.recordings import read_windows

    try:
        read_windows(Path(text))
    except (OSError, ValueError) as error:
        raise SystemExit(f"triton-qsa: {error}") from None
    return Path(text)


def heads(text: str) -> tuple[int, int]:
    q_heads, kv_heads = map(positive, text.split(","))
    if q_heads % kv_heads:
        raise ArgumentTypeError(f"query heads must be a multiple of KV heads, but are {text}")
    return q_heads, kv_heads


def indexer(text: str) -> tuple[int, int]:
    index_heads, dim = map(positive, text.split(","))
    return index_heads, dim


def add_inputs(parser: ArgumentParser) -> Any:
    """Returns the group of --heads, for other ways to name the shapes."""
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument(
        "--heads", nargs="+", type=heads, default=SHIPPED_SHAPES, metavar="Q,KV", help="default: the shipped shapes"
    )
    layer = "add the selection by these indexers, such as 4,128, and show a whole layer"
    parser.add_argument("--indexer", nargs="+", type=indexer, default=(), metavar="HEADS,DIM", help=layer)
    source = parser.add_mutually_exclusive_group()
    names = f"of {', '.join(WORKLOADS)}; default: the first five"
    source.add_argument("--workload", nargs="+", choices=WORKLOADS, default=PREFILL_GRID, metavar="NAME", help=names)
    source.add_argument("--selections", type=selections_file, metavar="FILE.npz", help="each window in this file")
    parser.add_argument("--repeat", type=positive, default=1, metavar="N", help="put N copies of a window in one call")
    parser.add_argument("--seed", type=int, default=0, help="for the named workloads' selections")
    parser.add_argument("--json", type=new_file, metavar="FILE", help="write the records here")
    parser.add_argument("--plot", type=new_file, metavar="FILE", help="draw time against context (needs matplotlib)")
    return shapes


def add_model(parser: ArgumentParser, group: Any = None) -> None:
    """`group` holds the options that --model excludes."""
    model = "a model's folder, config.json or hub id, for its shapes, dtype and top_k"
    (group or parser).add_argument("--model", metavar="MODEL", help=model)
    parser.add_argument("--tp", type=positive, metavar="N", help="attention's tensor-parallel size (default: 1)")
    dtype = "default: the model's, or bfloat16; a model's own indexer is always bfloat16"
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], help=dtype)
    parser.add_argument("--backward", action="store_true", help="add attention's backward pass, which training needs")


def add_shapes(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--heads", nargs="+", type=heads, metavar="Q,KV", help="default: the shipped shapes")
    add_model(parser, source)
    parser.add_argument("--indexer", nargs="+", type=indexer, metavar="HEADS,DIM", help="default: the shipped ones")
    parser.add_argument("--dim", type=positive, metavar="N", help="the head dimension (default: the model's, or 256)")


def add_workers(parser: ArgumentParser) -> None:
    limit = "for one candidate's run; compiling gets ten times as long (default: 60)"
    parser.add_argument("--timeout", type=positive_float, default=60, metavar="SECONDS", help=limit)
    parser.add_argument(
        "--jobs", type=positive, metavar="N", help="compilations at a time (default: the CPUs, up to 8)"
    )
