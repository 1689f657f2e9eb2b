"""The shipped shapes, the named workloads, and the options that choose among them. Importing this needs no torch."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any, NamedTuple

SHIPPED_SHAPES = ((24, 2), (12, 1), (6, 1), (3, 1), (16, 2), (8, 1), (4, 1), (2, 1))  # (query heads, KV heads)
INDEXER_SHAPES = ((4, 128), (4, 256), (16, 256))  # (heads, dim)
PAGE_SIZE = 64
TOP_K = 512


class Request(NamedTuple):
    prefix: int  # Tokens already cached.
    rows: int


class Workload(NamedTuple):
    requests: tuple[Request, ...]
    selections: str = "realistic"  # Or "uniform" blocks, or "scattered" single slots, which only the token op takes.


PREFILL_GRID = ("first-chunk", "serving", "long", "very-long", "mixed")
WORKLOADS = {
    "first-chunk": Workload((Request(0, 4_096),)),
    "serving": Workload((Request(6_016, 7_810),)),
    "long": Workload((Request(57_726, 7_810),)),
    "very-long": Workload((Request(253_952, 8_192),)),
    # Rows from 1 to 1,000 and prefixes from 0 to 30,000, evenly spread and out of step with each other.
    "mixed": Workload(tuple(Request(i * 13 % 32 * 30_000 // 31, 1 + i * 7 % 32 * 999 // 31) for i in range(32))),
    "32k": Workload((Request(24_576, 8_192),)),
    "1m": Workload((Request(1_040_384, 8_192),)),
    "unshared": Workload((Request(63_488, 2_048),), "uniform"),
    "scattered": Workload((Request(57_726, 7_810),), "scattered"),
    **{f"decode-{n}x{rows}": Workload((Request(32_768, rows),) * n) for n in (1, 16, 128) for rows in (1, 4)},
}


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
    from triton_qsa.bench.selections import read_windows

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
