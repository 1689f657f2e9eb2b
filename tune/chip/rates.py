"""The model's rates. docs/model.md gives each constant's source; change one only with a new source.

Nobody has published the rates in FITTED, so `python -m tune.calibrate` fits them into `rates.json`.
"""

from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

import msgspec


class Soc(NamedTuple):
    cube_cores: int
    mhz: int
    l2_mib: int
    hbm_share: float = 1  # Of the bandwidth that the other chips have.

    @property
    def l2_room(self) -> int:
        """The bytes that a call can count on keeping in L2, beside its workspace and what other kernels have left."""
        return (self.l2_mib - 64) * 2**20


SOCS = {
    "Ascend910_9362": Soc(20, 1500, 168, 2 / 3),
    "Ascend910_9382": Soc(24, 1800, 192),
    "Ascend910_9392": Soc(24, 1850, 192),
    "Ascend910B1": Soc(24, 1850, 192),
    "Ascend910B2": Soc(24, 1800, 192),
    "Ascend910B3": Soc(20, 1800, 192),
    "Ascend910B4": Soc(20, 1500, 96, 2 / 3),
}

QUEUE_DEPTH = 32  # Instructions that the scalar unit may have issued to a pipe, and that it hasn't yet done.
CACHE_LINE = 64  # Bytes, in the scalar unit's cache.

# Bytes a cycle.
L1_TO_L0 = {"L0A": 256, "L0B": 128}
L1_FILL = 256
# Cycles from a pipe's last step on an instruction until its result can be used.
LATENCY = {"MTE1": 28, "MTE2": 28, "M": 21}

VECTOR_START = 2  # Cycles, between instructions that follow each other with no barrier.
VECTOR_BYTES = 256  # In one repeat of a vector instruction.
PICKED_BYTES = 128  # A cycle.
# Elements a cycle.
GATHERED = 5
SORTED = 2
_LANES_A_CYCLE = dict.fromkeys(("VEXP", "VLN", "VSQRT"), 32)
# Cycles a repeat.
_SLOW = {"VDIV": 4, "VCADD": 7}


def repeat_cycles(name: str, sources: int, lanes: int = 64) -> float:
    """Most take one cycle, or two with two sources, which meet in UB's banks."""
    return lanes / _LANES_A_CYCLE[name] if name in _LANES_A_CYCLE else _SLOW.get(name, max(sources, 1))


def product_cycles(m: int, k: int, n: int, size: int) -> int:
    """For operands whose elements have `size` bytes."""
    return ceil(m / 16) * ceil(n / 16) * ceil(k / {1: 32, 2: 16, 4: 4}[size])


class Rate(NamedTuple):
    """The time of one of something. The fit starts from `guess`, and `doubt` is the factor by which that may be off."""

    unit: str
    guess: float
    doubt: float


FITTED = {
    "arithmetic": Rate("cycles", 1, 2),
    "division": Rate("cycles", 30, 3),
    "ub_access": Rate("cycles", 10, 3),
    "issue": Rate("cycles", 4, 3),
    "scalar_miss": Rate("ns", 150, 2),
    "vector_latency": Rate("cycles", 28, 1.5),
    "flag": Rate("cycles", 15, 3),
    "cross_core_flag": Rate("ns", 400, 1.3),
    "copy": Rate("ns", 25, 2),
    "burst": Rate("ns", 2, 3),
    "copy_latency": Rate("ns", 120, 2),
    "load_kib": Rate("cycles", 10, 1.3),
    "store_kib": Rate("cycles", 16, 1.3),
    "product_store_kib": Rate("cycles", 15, 1.7),
    "l2_mib": Rate("ns", 256, 1.3),
    "hbm_latency": Rate("ns", 300, 2),
    "hbm_mib": Rate("ns", 750, 1.2),
    "launch": Rate("ns", 1500, 2),
    "program": Rate("ns", 70, 2),
}

Rates = dict[str, float]
MODELLED, CAUTIOUS = "modelled", "cautious"
FILE = Path(__file__).with_suffix(".json")


@cache
def shipped() -> dict[str, Rates]:
    """The rates of each of the two figures."""
    return msgspec.json.decode(FILE.read_bytes(), type=dict[str, Rates])


def microseconds(rates: Rates, name: str, soc: Soc) -> float:
    """Of one of `name`. A name that isn't a rate's is some cycles of published work."""
    if name not in FITTED:
        return 1 / soc.mhz
    if name == "hbm_mib":
        return rates[name] / 1000 / soc.hbm_share
    return rates[name] / (soc.mhz if FITTED[name].unit == "cycles" else 1000)
