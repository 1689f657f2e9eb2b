"""The primitives that differ between Ascend, a GPU and Triton's interpreter.

sort(x)         Sorts a vector of floats, ascending.
prefix_sums(x)  The running sums of 256, 512 or 1,024 floats.
element(x, i)   One element of a vector, as a scalar.
piece(x, i, n)  x[i : i + n] of a vector, where i is a multiple of n. On Ascend it takes no instruction.
max_of_rows(x)  The maximum along the last axis. What it does with NaN is up to the target.
vector_core()   Which of a program's VECTOR_CORES runs this code. A loop that starts there and steps by
                VECTOR_CORES is shared between them.
fence()         Orders one core's earlier reads and writes of a tensor before its later ones.
rendezvous()    The cube waits until the vector cores have finished their reads and writes, and they wait for the cube.
                One vector core's work is ordered before the other's only by two of these.
*_OPTIONS       Compiler options for each kind of kernel. BASE_OPTIONS are those that every launch needs.
"""

import os
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import triton
import triton.language as tl

from triton_qsa.core.machine import SOCS_950, interpreting, is_3_2

_TARGET = None if interpreting() else triton.runtime.driver.active.get_current_target()
ASCEND = _TARGET is not None and _TARGET.backend == "npu"
_IS_950 = _TARGET is not None and str(_TARGET.arch).startswith(SOCS_950)

LINE_3_2 = ASCEND and is_3_2(triton.__version__)

# triton-ascend 3.2.0 keeps its extensions in `tl`, and can't address the second vector core.
_HAS_EXTENSION = ASCEND and find_spec("triton.language.extra.cann") is not None
VECTOR_CORES = tl.constexpr(2 if _HAS_EXTENSION else 1)
CUBE_ADDS = tl.constexpr(_HAS_EXTENSION or not ASCEND)  # Nor can it have the cube add a product to global memory.

if ASCEND and not _HAS_EXTENSION:
    # The front end of 3.2.0 is a child process. It may read an entry of a large map just after it has moved that map,
    # and it crashes if glibc has unmapped the old memory. With this, the old entry stays readable, and is unchanged.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(4 * 2**20))

if _HAS_EXTENSION:
    import triton.language.extra.cann.extension as ascend

    @triton.jit
    def vector_core() -> tl.tensor:
        return ascend.sub_vec_id().to(tl.int32)

else:
    ascend = tl

    @triton.jit
    def vector_core() -> tl.tensor:
        return 0


if ASCEND:
    VECTOR_PROGRAMS_PER_CORE = 2
    BASE_OPTIONS: dict[str, Any] = {}
    VECTOR_OPTIONS: dict[str, Any] = {"multibuffer": False}
    # The tile kernel orders its cores itself, and shares its loops between the vector cores where it can.
    TILE_OPTIONS: dict[str, Any] = {
        "disable_auto_inject_block_sync": True,
        "enable_auto_bind_sub_block": not _HAS_EXTENSION,
    }
    if _IS_950:  # Its compiler would cut the kernels into stages of its own, with flags of its own.
        TILE_OPTIONS["enable_dynamic_cv_pipeline"] = False

    @triton.jit
    def sort(x: tl.tensor) -> tl.tensor:
        return ascend.sort(x)

    @triton.jit
    def piece(x: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
        return ascend.extract_slice(x, [start], [SIZE], [1])

    @triton.jit
    def max_of_rows(x: tl.tensor) -> tl.tensor:
        return tl.max(x, len(x.shape) - 1, propagate_nan=True)  # Ignoring NaN would cost a compare and a select pass.

    @triton.jit
    def fence() -> None:
        # The compiler orders accesses through one pointer itself. With a barrier, the 3.2 line would make the cube
        # follow the vector core's branches, on values that it reads unsynchronised.
        pass

    if _IS_950:

        @triton.jit
        def rendezvous() -> None:
            # There a wait holds one pipe and not the core, so it must be the pipe that issues to all the others.
            ascend.sync_block_set("vector", "cube", 0, ascend.PIPE.PIPE_MTE3, ascend.PIPE.PIPE_S)
            ascend.sync_block_set("cube", "vector", 1, ascend.PIPE.PIPE_FIX, ascend.PIPE.PIPE_S)
            ascend.sync_block_wait("vector", "cube", 0, ascend.PIPE.PIPE_MTE3, ascend.PIPE.PIPE_S)
            ascend.sync_block_wait("cube", "vector", 1, ascend.PIPE.PIPE_FIX, ascend.PIPE.PIPE_S)

    else:

        @triton.jit
        def rendezvous() -> None:
            ascend.sync_block_set("vector", "cube", 0)
            ascend.sync_block_set("cube", "vector", 1)
            ascend.sync_block_wait("vector", "cube", 0)
            ascend.sync_block_wait("cube", "vector", 1)

else:
    VECTOR_PROGRAMS_PER_CORE = 1 if interpreting() else 4
    BASE_OPTIONS = {"enable_fp_fusion": True}  # Without it, Triton 3.9 warns that 3.10 won't fuse multiplies with adds.
    VECTOR_OPTIONS = BASE_OPTIONS | {"num_warps": 8}
    TILE_OPTIONS = BASE_OPTIONS | {"num_warps": 8, "num_stages": 1}

    @triton.jit
    def sort(x: tl.tensor) -> tl.tensor:
        return tl.sort(x)

    @triton.jit
    def max_of_rows(x: tl.tensor) -> tl.tensor:
        return tl.max(x, len(x.shape) - 1)

    @triton.jit
    def piece(x: tl.tensor, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
        return tl.gather(x, start + tl.arange(0, SIZE), 0)

    @triton.jit
    def rendezvous() -> None:
        tl.debug_barrier()

    fence = rendezvous


if ASCEND:

    @triton.jit
    def element(x: tl.tensor, place: tl.tensor) -> tl.tensor:
        return ascend.get_element(x, [place])

    @triton.jit
    def _add_shifted(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
        SIZE: tl.constexpr = x.shape[0] - SHIFT
        sums = ascend.extract_slice(x, [0], [SIZE], [1]) + ascend.extract_slice(x, [SHIFT], [SIZE], [1])
        return ascend.insert_slice(x, sums, [SHIFT], [SIZE], [1])

    @triton.jit
    def prefix_sums(x: tl.tensor) -> tl.tensor:
        # `tl.cumsum` is a scalar loop. A slice must start at a multiple of 32 bytes, so runs of 32 become columns.
        RUNS: tl.constexpr = x.shape[0] // 32
        sums = tl.reshape(tl.trans(tl.reshape(x, [RUNS, 32])), x.shape)
        for doubling in tl.static_range(5):
            sums = _add_shifted(sums, RUNS << doubling)
        totals, run = ascend.extract_slice(sums, [31 * RUNS], [RUNS], [1]), tl.arange(0, RUNS)
        earlier = tl.minimum(tl.maximum(run[:, None] - run[None, :], 0), 1).to(tl.float32)
        sums = tl.reshape(sums, [32, RUNS]) + tl.sum(earlier * totals[None, :], 1)[None, :]
        return tl.reshape(tl.trans(sums), x.shape)

else:

    @triton.jit
    def element(x: tl.tensor, place: tl.tensor) -> tl.tensor:
        return tl.sum(tl.where(tl.arange(0, x.shape[0]) == place, x, 0))

    @triton.jit
    def prefix_sums(x: tl.tensor) -> tl.tensor:
        return tl.cumsum(x, 0)


if interpreting():
    from triton_qsa.kernels.common import interpreter

    interpreter.correct_bfloat16()
    sort = interpreter.sort


@cache
def cores(device: torch.device) -> int:
    """Cube cores or SMs. The interpreter gets two, so that its programs both share and loop."""
    if interpreting():
        return 2
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return int(properties["num_aicore" if ASCEND else "multiprocessor_count"])


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    if interpreting():
        return interpreter.launching()
    return torch.get_device_module(device).device(device)
