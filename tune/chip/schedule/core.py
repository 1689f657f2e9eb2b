"""A core whose methods are the operations of the scheduled IR. Each computes, and notes its work.

A method gets the operation's operands, then its lists of numbers, then its text. Most operations become a call of
Huawei's library, whose work is estimated here from its source.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partialmethod
from math import ceil, log, prod
from typing import Any

import ml_dtypes
import numpy as np

from tune.chip import rates
from tune.chip.core import ARITHMETIC, CHIP_BYTES, ISSUE, UB_ACCESS, Acquire, Copy, Core, Program, Release, Work
from tune.chip.memref import Memref, dense, from_strips, to_strips
from tune.chip.schedule.translate import translate
from tune.inspect_ir import SPACES
from tune.standin_device import Compiled

DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4"}
L0_HALF = CHIP_BYTES["L0A"] // 2  # The library feeds a product to the cube in pieces that fit it.
MASK_INSTRUCTIONS = 7  # With these, the library sets the mask before a vector instruction, and restores it.

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "vadd": np.add, "vsub": np.subtract, "vmul": np.multiply, "vdiv": np.divide, "vmax": np.maximum,
    "vmin": np.minimum, "vand": np.bitwise_and, "vor": np.bitwise_or, "vnot": np.invert, "vabs": np.abs,
    "vexp": np.exp, "vln": np.log, "vshl": np.left_shift, "vshr": np.right_shift, "vsel": np.where,
    "vrelu": lambda x: np.maximum(x, 0), "vrec": np.reciprocal, "vcmp": np.equal, "vbrc": np.asarray,
    "vcast": np.asarray, "copy": np.asarray,
}  # fmt: skip
_COMPARE = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
            "ge": np.greater_equal}  # fmt: skip


@cache
def result_type(text: str) -> tuple[tuple[int, ...], np.dtype, str]:
    """The shape (0 where dynamic), element type and memory of the last memref in an operation's text."""
    last = text[text.rindex("memref<") :]
    match = re.match(r"memref<((?:[\d?]+x)*)(\w+)(?:.*?address_space<(\w+)>)?", last)
    assert match, text
    shape = tuple(int(size) for size in match[1].replace("?", "0").split("x")[:-1])
    return shape, np.dtype(ml_dtypes.bfloat16 if match[2] == "bf16" else DTYPES[match[2]]), SPACES.get(match[3], "")


@cache
def _pipes(text: str) -> list[str]:
    return re.findall(r"<PIPE_(\w+)>", text)


@cache
def _collapsed(shape: tuple[int, ...], groups: tuple[tuple[int, ...], ...]) -> tuple[list[int], list[int]]:
    """Each group of axes' size, and the axis that gives its stride."""
    inner = [next((axis for axis in group[::-1] if shape[axis] != 1), group[-1]) for group in groups]
    return [prod(shape[axis] for axis in group) for group in groups], inner


ADDS_FP32 = 1 << 6  # In the control register, it makes a core's stores atomic sums.


@cache
def _pieces(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Bursts and instructions. One copy moves contiguous bursts at a fixed stride; any further axis is a loop."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    bursts, runs, following = 1, 0, 1
    for size, stride in reversed(axes):
        runs += stride != following
        bursts, following = bursts * (size if runs else 1), size * stride
    return bursts, prod(size for size, _ in axes[:-2]) if runs > 1 else 1


def _data(x: Any) -> Any:
    return x.array if isinstance(x, Memref) else x


def _matrix(fractals: Memref) -> np.ndarray:
    return from_strips(fractals.array).astype(np.float32)


def _vectors(x: Memref) -> int:
    return ceil(prod(x.shape) * x.dtype.itemsize / (8 if x.dtype.kind == "b" else 1) / rates.VECTOR_BYTES)


class ScheduleCore(Core):
    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, program)
        self._ub_bits = np.zeros(CHIP_BYTES["UB"] * 8, np.uint8)
        self._control = 0
        self._products: list[int] = []  # The places in the trace at which the last pieces of products end.

    def run(self, compiled: Compiled, function: str, arguments: list[Any]) -> None:
        translate(compiled.log, OPERATIONS)[function](self, *arguments)

    # What only `CheckedScheduleCore` attends to.

    def use(self, pipe: str, written: Memref | None, *read: Any) -> None:
        """Says which memory an operation is about to use."""

    def temp_buffer(self, x: Memref) -> None:
        """The library overwrites it during the next operation."""

    # The scalar unit, and views.

    def get_block_idx(self, text: str) -> int:
        return self.program.index

    def get_sub_block_idx(self, text: str) -> int:
        return int(self.name == "vector1")

    def set_mask_norm(self, *_: Any) -> None:
        """Sets a register."""

    set_ffts_base_addr = set_mask_norm

    def pointer_cast(self, address: int, text: str) -> Memref:
        shape, dtype, space = result_type(text)
        memory, base = (self._ub_bits, address * 8) if dtype.kind == "b" else (self.memories[space], address)
        return Memref(space, memory, base, dtype, 0, shape, dense(shape), True)

    def alloca(self, text: str) -> Memref:
        shape, dtype, _ = result_type(text)
        return Memref("stack", np.zeros(prod(shape) * dtype.itemsize, np.uint8), 0, dtype, 0, shape, dense(shape))

    def cast(self, x: Memref, text: str) -> Memref:
        return x

    def bitcast(self, x: Memref, text: str) -> Memref:
        return x._replace(dtype=result_type(text)[1])

    def view(self, x: Memref, start: list[int], _: list[int], text: str) -> Memref:
        shape, dtype, _space = result_type(text)
        return x._replace(base=x.base + start[0], dtype=dtype, offset=0, shape=shape, strides=dense(shape))

    def reinterpret_cast(self, x: Memref, offset: list[int], shape: list[int], strides: list[int], text: str) -> Memref:
        return x.viewed(offset[0], shape, strides)

    def extract_strided_metadata(self, x: Memref, text: str) -> tuple[Any, ...]:
        return x.viewed(0, [], []), x.offset, *x.shape, *x.strides

    def subview(self, x: Memref, starts: list[int], shape: list[int], steps: list[int], text: str) -> Memref:
        offset = x.offset + sum(start * stride for start, stride in zip(starts, x.strides, strict=True))
        strides = [step * stride for step, stride in zip(steps, x.strides, strict=True)]
        while len(shape) > len(result_type(text)[0]):
            del strides[shape.index(1)], shape[shape.index(1)]
        return x.viewed(offset, shape, strides)

    def collapse_shape(self, x: Memref, groups: list[list[int]], text: str) -> Memref:
        shape, inner = _collapsed(x.shape, tuple(map(tuple, groups)))
        return x.viewed(x.offset, shape, [x.strides[axis] for axis in inner])

    def expand_shape(self, x: Memref, groups: list[list[int]], shape: list[int], text: str) -> Memref:
        parts = [dense(tuple(shape[axis] for axis in group)) for group in groups]
        return x.viewed(
            x.offset, shape, [s * outer for part, outer in zip(parts, x.strides, strict=True) for s in part]
        )

    def _element(self, x: Memref, index: list[int], writes: bool) -> np.ndarray:
        element = x.viewed(x.offset + sum(at * stride for at, stride in zip(index, x.strides, strict=True)), [1], [1])
        self.use("S", *([element] if writes else [None, element]))
        if x.on_chip:
            self.scalar[UB_ACCESS] += 1
        elif x.name != "stack":
            self._note_copy("S", element)
        return x.array

    def scalar_load(self, x: Memref, index: list[int], text: str) -> Any:
        return self._element(x, index, writes=False)[tuple(index)].item()

    def scalar_store(self, value: Any, x: Memref, index: list[int], text: str) -> None:
        self._element(x, index, writes=True)[tuple(index)] = value

    # Flags.

    def set_flag(self, event: list[int], text: str) -> None:
        source, target = _pipes(text)
        self.set_event(source, target, event[0])

    def wait_flag(self, event: list[int], text: str) -> None:
        source, target = _pipes(text)
        self.wait_event(source, target, event[0])

    def pipe_barrier(self, text: str) -> None:
        self.barrier(_pipes(text)[0])

    def sync_block_set(self, flag: list[int], text: str) -> None:
        self.signal_peers(_pipes(text)[0], flag[0])

    def sync_block_wait(self, flag: list[int], text: str) -> None:
        self.await_peers(flag[0])

    def _hand_over(self, source: str, target: str) -> None:
        """A flag inside a call of the library."""
        self.scalar[ISSUE] += 2
        self.note(target, Acquire(self.note(source, Release()), "flag"))

    def by_scalar_unit(self, accesses: int) -> None:
        """The library waits for the vector pipe, and then has the scalar unit read and write UB."""
        self._hand_over("V", "S")
        self.scalar[UB_ACCESS] += accesses
        self.scalar[ARITHMETIC] += accesses
        self._hand_over("S", "V")

    # Copies and the cube.

    def _note_copy(self, pipe: str, x: Memref, rows: int = 1) -> None:
        size, (bursts, instructions) = x.dtype.itemsize, _pieces(x.shape, x.strides)
        if elements := prod(x.shape):
            self.note(pipe, Copy(x.name, x.base + x.offset * size, elements * size, max(bursts, rows), instructions))

    def load(self, source: Memref, target: Memref, text: str) -> None:
        self.use("MTE2", target, source)
        target.array[...] = source.array
        self._note_copy("MTE2", source)

    def store(self, source: Memref, target: Memref, text: str) -> None:
        adds = "atomic = <add>" in text or self._control == ADDS_FP32
        assert adds or "atomic" not in text, "the model knows no atomic store but a sum"
        self.use("MTE3", target, source)
        target.array[...] = target.array + source.array if adds else source.array
        self._note_copy("MTE3", target)

    def nd2nz(self, source: Memref, target: Memref, text: str) -> None:
        target = target.fractals(*source.shape)
        self.use("MTE2", target, source)
        target.array[...] = to_strips(source.array, target.shape[2])
        self._note_copy("MTE2", source, source.shape[0])

    def _unit_flags(self, pipe: str, x: Memref, conditions: list[bool], text: str) -> AbstractContextManager[None]:
        modes = re.findall(r"unit_flag<(\w+)>", text)
        mode = next((mode for mode, holds in zip(modes, conditions or [True], strict=False) if holds), "DISABLED")
        return self.unit_flags(pipe, x, enabled=mode != "DISABLED", flips=mode == "ENABLED_WITH_UPDATE")

    def set_ctrl(self, bit: list[int], text: str) -> None:
        self._control = self._control & ~(1 << bit[0]) | text.startswith("true") << bit[0]

    def fixpipe(self, source: Memref, target: Memref, *rest: Any) -> None:
        *conditions, text = rest
        source = source.fractals(*target.shape)
        with self._unit_flags("FIX", source, conditions, text):
            self.use("FIX", target, source)
            assert self._control in (0, ADDS_FP32), f"the model doesn't know the control bits {self._control:#x}"
            product = _matrix(source)[:, : target.shape[1]]
            target.array[...] = target.array + product if self._control else product
            self._note_copy("FIX", target, target.shape[0])

    def operands(self, a: Memref, b: Memref, m: int, k: int, n: int, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Moves [m, k] and [k, n] out of L1."""
        left = a.fractals(k, m) if "a_transpose" in text else a.fractals(m, k)
        right = b.fractals(n, k) if "b_transpose" in text else b.fractals(k, n)
        self.use("MTE1", None, left, right)
        first, second = _matrix(left), _matrix(right)
        return (first.T if "a_transpose" in text else first)[:, :k], (second.T if "b_transpose" in text else second)[:k]

    def _note_product(self, m: int, k: int, n: int, size: int) -> None:
        """L1 feeds L0 at most two pieces ahead of the cube."""
        pieces = ceil(max(m, n) * k * size / L0_HALF)
        feed = (m / rates.L1_TO_L0["L0A"] + n / rates.L1_TO_L0["L0B"]) * k * size / pieces
        for _ in range(pieces):
            if len(self._products) == 2:
                self.note("MTE1", Acquire(self._products.pop(0), "flag"))
            self.scalar[ISSUE] += 6
            self.note("MTE1", Work("load", feed, 2))
            self._hand_over("MTE1", "M")
            self.note("M", Work("product", rates.product_cycles(m, k // pieces, n, size)))
            self._products.append(self.note("M", Release()))

    def mmadL1(self, a: Memref, b: Memref, clear: bool, m: int, k: int, n: int, c: Memref, *rest: Any) -> None:
        """As Huawei's library does, it computes all of `c`'s rows whatever `m` is, but only `n` of its columns."""
        *numbers, text = rest
        events, conditions = (numbers[:7], numbers[7:]) if "sync_related_args" in text else ([], numbers)
        for event in events[:2]:
            if event >= 0:
                self.wait_event("MTE2", "MTE1", event)
        m, n = c.shape[1] * c.shape[2], ceil(n / 16) * 16
        product, c = to_strips(np.matmul(*self.operands(a, b, m, k, n, text)), 16), c.fractals(m, n)
        with self._unit_flags("M", c, conditions, text):
            self._note_product(m, ceil(k / 16) * 16, n, a.dtype.itemsize)
            self.use("M", c, None if clear else c)
            c.array[...] = product if clear else product + c.array
            self.barrier("M")  # The library orders products that share L0C.
        for event in events[2:4]:
            if event >= 0:
                self.set_event("MTE1", "MTE2", event)

    # The vector unit.

    def _note_vector(self, name: str, cycles: float, instructions: int = 1) -> None:
        self.scalar[ARITHMETIC] += MASK_INSTRUCTIONS * instructions
        self.scalar[ISSUE] += instructions - 1
        self.note("V", Work(name, cycles, instructions))

    def elementwise(self, op: str, *rest: Any) -> None:
        *inputs, out, text = (x for x in rest if not isinstance(x, list))
        if out.name == "L1":  # It is cleared before a masked load.
            assert op == "vbrc", f"the model doesn't know {op} in L1"
            self.use("MTE2", out)
            out.array[...] = inputs[0]
            self.note("MTE2", Work("fill", prod(out.shape) * out.dtype.itemsize / rates.L1_FILL))
            return
        function, values = ELEMENTWISE[op], [_data(x) for x in inputs]
        if mode := op == "vcmp" and re.search(r"compare_mode = <(\w+)>", text):
            function = _COMPARE[mode[1]]
        if op == "vshr" and "round : true" in text:
            values[0] = values[0] + (1 << values[1] >> 1)
        if op == "vcast" and values[0].dtype.kind == "f" and out.dtype.kind == "i" and "<trunc>" not in text:
            function = np.rint
        self.use("V", out, *inputs)
        out.array[...] = function(*values)
        if "unaligned_scalar_copy" in text:
            self.by_scalar_unit(2 * prod(out.shape))
        elif op == "vsel":  # It passes the condition's address through UB.
            self.by_scalar_unit(1)
        tensors = [x for x in inputs if isinstance(x, Memref)]
        cycles = rates.repeat_cycles(op.upper(), len(tensors), rates.VECTOR_BYTES // out.dtype.itemsize)
        self._note_vector(op, cycles * max(map(_vectors, [out, *tensors])))

    def varange(self, out: Memref, offset: list[int], strides: list[int], text: str) -> None:
        self.use("V", out)
        out.array[...] = offset[0] + np.tensordot(strides, np.indices(out.shape), 1)
        self.by_scalar_unit(8)  # The library writes a block, and then doubles it.
        self._note_vector("varange", _vectors(out), max(ceil(log(prod(out.shape) / 8, 2)), 1))

    def vreduce(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        function = {"sum": np.sum, "max": np.max, "min": np.min}[re.findall(r"<(\w+)> ins", text)[0]]
        self.use("V", out, x)
        out.array[...] = function(x.array, axis=tuple(axes), keepdims=True)  # type: ignore[operator]
        last = prod(out.shape) if len(x.shape) - 1 in axes else 0  # Rows are folded to one vector, which is reduced.
        folds = max(ceil(log(_vectors(x) / (last or _vectors(out)), 2)), 0)
        cycles = rates.repeat_cycles("VADD", 2) * _vectors(x) + rates.repeat_cycles("VCADD", 1) * last
        self._note_vector("vreduce", cycles, folds + 1)

    def vtranspose(self, x: Memref, out: Memref, permutation: list[int], text: str) -> None:
        self.use("V", out, x)
        out.array[...] = x.array.transpose(permutation)
        self._note_vector("vtranspose", 2 * _vectors(x))

    def vgather(self, x: Memref, index: Memref, out: Memref, text: str) -> None:
        self.use("V", out, x, index)
        assert index.array.min() >= 0, "a gather reads outside its vector"
        out.array[...] = np.take_along_axis(x.array, index.array, -1)
        self._note_vector("vgather", 2 * _vectors(index) + prod(out.shape) / rates.GATHERED, 3)

    def vcumsum(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        self.use("V", out, x)
        out.array[...] = np.cumsum(x.array, axes[0])
        self.by_scalar_unit(2 * prod(x.shape))

    def vsort(self, x: Memref, out: Memref, text: str) -> None:
        self.use("V", out, x)
        out.array[...] = np.sort(x.array)[..., :: -1 if "descending = true" in text else 1]
        passes = 1 + ceil(round(log(max(x.shape[-1] / 32, 1), 4), 6))  # Runs of 32 are sorted, and merged in fours.
        self.by_scalar_unit(8)
        self._note_vector("vsort", prod(x.shape) * passes / rates.SORTED + 8 * _vectors(x), passes + 12)


for _op in ELEMENTWISE:
    setattr(ScheduleCore, _op, partialmethod(ScheduleCore.elementwise, _op))
OPERATIONS = frozenset(dir(ScheduleCore))
