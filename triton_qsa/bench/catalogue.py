"""The named workloads. Importing this needs no torch."""

from typing import NamedTuple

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
    "pack-8k": Workload(tuple(Request(0, tokens) for tokens in (5_003, 2_050, 801, 338))),
    "pack-32k": Workload(tuple(Request(0, tokens) for tokens in (20_011, 8_190, 3_001, 1_203, 363))),
    **{f"decode-{n}x{rows}": Workload((Request(32_768, rows),) * n) for n in (1, 16, 128) for rows in (1, 4)},
}
