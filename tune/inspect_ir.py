"""Reads on-chip memory and faults from what Huawei's compiler printed for a kernel."""

import re
from functools import cache
from math import prod

FAILED = "error: the compiler ended with status"
SPACES = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}
HAND_ORDERED_CUBES = ("tile_kernel_mix_aic", "row_kernel_mix_aic", "backward_kernel_mix_aic", "select_kernel_mix_aic")
LONGEST_SCALAR_LOOP = 64  # Elements. Index vectors of up to this length may be walked one by one.

_MEMREF = r"memref<(?P<shape>(?:[\d?]+x)*)(?P<type>[a-z]+(?P<bits>\d+))\b.*?address_space<(?P<space>\w+)>>"


def _elements(memref: re.Match[str]) -> int:
    return prod(int(size) for size in memref["shape"].replace("?", "0").split("x")[:-1])


def on_chip_bytes(log: str) -> dict[str, int]:
    """The end of the highest buffer in each memory."""
    used = dict.fromkeys(SPACES.values(), 0)
    for buffer in re.finditer(r"pointer_cast\((?P<addresses>[^)]*)\).*? : " + _MEMREF, log):
        if buffer["space"] in SPACES:
            start = max(int(address) for address in re.findall(r"%c(\d+)_i64", buffer["addresses"]) or [0])
            space = SPACES[buffer["space"]]
            used[space] = max(used[space], start + _elements(buffer) * int(buffer["bits"]) // 8)
    return used


@cache
def faults(log: str) -> list[str]:
    """What makes a lowering unfit to ship, though the compiler may have reported success."""
    found = [f"hidden retry: {note}" for note in re.findall(r"\w+ overflow detected", log)[:1]]
    found += re.findall(r"(?:ub|cbuf|cc) overflow, requires \d+ bits while \d+ bits available", log)[:1]
    if "IR Dump Before" not in log or FAILED in log:
        return found or [(re.findall(r"error: .*(?:\n.*){0,12}", log) or [f"no scheduled IR: {log[:500]}"])[0]]

    for access in re.finditer(r"memref\.(?:load|store) .*? : " + _MEMREF, log):
        floats_in_memory = access["space"] == "gm" and "f" in access["type"]
        # A short loop of copies may read its addresses from a piece of a long vector.
        loop = re.match(r"scf.for \S+ = %c0 to %c(\d+) ", log[log.rfind("scf.for", 0, access.start()) :][:60])
        addresses = access[0].startswith("memref.load") and loop and int(loop[1]) <= LONGEST_SCALAR_LOOP
        if floats_in_memory or (_elements(access) > LONGEST_SCALAR_LOOP and not addresses):
            found.append(f"element-wise loop over {access['shape']}{access['type']} in {access['space']}")
    for copy in re.finditer(r"hivm\.hir\.(?:load|store) ins\(.*? : " + _MEMREF + r"(?P<rest>.*)", log):
        # The compiler itself copies each scalar that a vector core extracts to a view of its workspace.
        if "f" in copy["type"] and _elements(copy) == 1 and "outs(%view" not in copy["rest"]:
            found.append(f"element-wise copy of {copy['type']}")

    if re.search(r"hivm\.hir\.vsel ins\([^:]*: i1,", log):  # The library takes a pointer there.
        found.append("a select of vectors on a scalar condition")

    for name, body in re.findall(r"func\.func @(\w+_mix_ai[cv])\((.*?)\n  }", log, re.DOTALL):
        if not ("sync_block_set" in body and "sync_block_wait" in body):
            found.append(f"{name} has lost its flags to the other core")
        # The kernels that order their own cores have no flags for a value that the compiler itself passes across.
        if name in HAND_ORDERED_CUBES and "newExtractLabel" in body:
            found.append(f"{name} reads a vector core's scalar with no flag")
    return list(dict.fromkeys(found))
