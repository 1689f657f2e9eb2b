"""The model's rates, per core. docs/performance.md gives their sources; change one only with a new source."""

from typing import NamedTuple


class Soc(NamedTuple):
    cube_cores: int
    mhz: int
    l2_mib: int


SOCS = {
    "Ascend910_9362": Soc(20, 1500, 168),
    "Ascend910_9382": Soc(24, 1800, 192),
    "Ascend910_9392": Soc(24, 1850, 192),
    "Ascend910B1": Soc(24, 1850, 192),
    "Ascend910B2": Soc(24, 1800, 192),
    "Ascend910B4": Soc(20, 1500, 96),
}

# Bytes per cycle.
L2_TO_CORE = 110
L0C_TO_L2 = 38
UB_TO_L2 = 50
L1_TO_L0A = 238
L1_TO_L0B = 119
HBM = 32  # Per cube core, so each of its two vector cores gets half.

L0_HALF = 32 * 1024  # Bytes. A product is fed to the cube in pieces that fit half of L0A and L0B.

# Cycles. A vector instruction that isn't listed takes 1 per 256 bytes, or 2 with two tensors.
VECTOR_START = 32
VECTOR_CYCLES = {"vexp": 2, "vln": 2, "vdiv": 4, "vrec": 4, "vsel": 2}
GATHER_PER_ELEMENT = 1 / 4
SCAN_PER_ELEMENT = 2
SORT_PER_ELEMENT = 4 / 32
MERGE_PER_ELEMENT = 1
SCALAR = 4

COPY_NS = 60
CAUTIOUS_COPY_NS = 250
LAUNCH_US = 10
