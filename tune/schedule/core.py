"""One cube or vector core. Each method is an operation of the scheduled IR: it computes, and notes its work.

A method gets the operation's operands, then its lists of numbers, then its text.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from math import ceil, log, prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tune.schedule import rates
from tune.schedule.memref import Memref, dense, result_type

UB_BYTES = 192 * 1024
PEERS = {"cube": ("vector0", "vector1"), "vector0": ("cube",), "vector1": ("cube",)}

_COMPARE = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
            "ge": np.greater_equal}  # fmt: skip


@cache
def _pipes(text: str) -> list[str]:
    return re.findall(r"<PIPE_(\w+)>", text)


@cache
def _collapsed(shape: tuple[int, ...], groups: tuple[tuple[int, ...], ...]) -> tuple[list[int], list[int]]:
    """Each group of axes' size, and the axis that gives its stride."""
    inner = [next((axis for axis in group[::-1] if shape[axis] != 1), group[-1]) for group in groups]
    return [prod(shape[axis] for axis in group) for group in groups], inner


@cache
def _copies(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """One copy moves rows of contiguous elements at a fixed stride; any further axis is a loop of copies."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    runs = sum(outer[1] != size * stride for outer, (size, stride) in zip(axes, [*axes[1:], (1, 1)], strict=False))
    return prod(size for size, _ in axes[:-2]) if runs > 1 else 1


def _data(x: Any) -> Any:
    return x.array if isinstance(x, Memref) else x


class Access(NamedTuple):
    """Of global memory."""

    place: int  # In the core's trace, the event that it comes before.
    pipe: str
    memref: Memref
    writes: bool


class Core:
    ELEMENTWISE: ClassVar[dict[str, Callable[..., Any]]] = {
        "vadd": np.add, "vsub": np.subtract, "vmul": np.multiply, "vdiv": np.divide, "vmax": np.maximum,
        "vmin": np.minimum, "vand": np.bitwise_and, "vor": np.bitwise_or, "vnot": np.invert, "vabs": np.abs,
        "vexp": np.exp, "vln": np.log, "vshl": np.left_shift, "vshr": np.right_shift, "vsel": np.where,
        "vrelu": lambda x: np.maximum(x, 0), "vrec": np.reciprocal, "vcmp": np.equal, "vbrc": np.asarray,
        "vcast": np.asarray, "copy": np.asarray,
    }  # fmt: skip

    def __init__(self, name: str, program: int, flags: Counter[tuple[str, str, int]]) -> None:
        self.name, self.program = name, program
        self.flags = flags  # Set and not yet awaited, by (sender, receiver, id). The program's cores share it.
        self.trace: list[tuple[Any, ...]] = []  # (scalar operations since the last event, kind, *details)
        self.accesses: list[Access] = []
        self.scalar_ops = 0
        self._ub = np.full(UB_BYTES, 0xFF, np.uint8)
        self._ub_bits = np.zeros(UB_BYTES * 8, np.uint8)
        self._matrices: dict[tuple[str, int], np.ndarray] = {}  # L1 and L0C, whose fractal layout is left out.

    def note(self, *event: Any) -> None:
        self.trace.append((self.scalar_ops, *event))
        self.scalar_ops = 0

    def _note_access(self, pipe: str, x: Memref, writes: bool) -> None:
        if 0 not in x.shape:
            self.accesses.append(Access(len(self.trace), pipe, x, writes))

    def _note_element(self, x: Memref, index: list[int], writes: bool) -> None:
        if x.name not in ("ub", "stack"):
            offset = x.offset + sum(at * stride for at, stride in zip(index, x.strides, strict=True))
            self._note_access("S", x.viewed(offset, [], []), writes)

    # The scalar unit, and views.

    def get_block_idx(self, text: str) -> int:
        return self.program

    def get_sub_block_idx(self, text: str) -> int:
        return int(self.name == "vector1")

    def set_mask_norm(self, *_: Any) -> None:
        """Sets a register."""

    set_ffts_base_addr = set_mask_norm

    def pointer_cast(self, address: int, text: str) -> Memref:
        shape, dtype, space = result_type(text)
        memory, base = (self._ub_bits, address * 8) if dtype.kind == "b" else (self._ub, address)
        return Memref(space, memory, base, dtype, 0, shape, dense(shape))

    def alloca(self, text: str) -> Memref:
        shape, dtype, _ = result_type(text)
        return Memref("stack", np.zeros(prod(shape) * dtype.itemsize, np.uint8), 0, dtype, 0, shape, dense(shape))

    def cast(self, x: Memref, text: str) -> Memref:
        return x

    def bitcast(self, x: Memref, text: str) -> Memref:
        return x._replace(dtype=result_type(text)[1])

    def view(self, x: Memref, start: list[int], _: list[int], text: str) -> Memref:
        shape, dtype, _space = result_type(text)
        return Memref(x.name, x.memory, x.base + start[0], dtype, 0, shape, dense(shape))

    def reinterpret_cast(self, x: Memref, offset: list[int], shape: list[int], strides: list[int], text: str) -> Memref:
        return x.viewed(offset[0], shape, strides)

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

    def scalar_load(self, x: Memref, index: list[int], text: str) -> Any:
        self._note_element(x, index, writes=False)
        return x.array[tuple(index)].item()

    def scalar_store(self, value: Any, x: Memref, index: list[int], text: str) -> None:
        self._note_element(x, index, writes=True)
        x.array[tuple(index)] = value

    # Flags.

    def set_flag(self, event: list[int], text: str) -> None:
        self.note("set", *_pipes(text), event[0])

    def wait_flag(self, event: list[int], text: str) -> None:
        self.note("wait", *_pipes(text), event[0])

    def pipe_barrier(self, text: str) -> None:
        if "PIPE_ALL" in text:
            self.note("barrier")
        elif "PIPE_V" not in text:  # It takes no time in the model, where each pipe is in order with itself.
            self.note("drain", _pipes(text)[0])

    def sync_block_set(self, flag: list[int], text: str) -> None:
        self.flags.update((self.name, peer, flag[0]) for peer in PEERS[self.name])
        self.note("signal", _pipes(text)[0], [(self.name, peer, flag[0]) for peer in PEERS[self.name]])

    def sync_block_wait(self, flag: list[int], text: str) -> Iterator[None]:
        awaited = [(peer, self.name, flag[0]) for peer in PEERS[self.name]]
        while not all(self.flags[key] for key in awaited):
            yield
        self.flags.subtract(awaited)
        self.note("await", awaited)

    # Copies and the cube.

    def _note_copy(self, pipe: str, x: Memref, rate: float) -> None:
        self._note_access(pipe, x, writes=pipe != "MTE2")
        self.note("copy", pipe, x.name, _copies(x.shape, x.strides), prod(x.shape) * x.dtype.itemsize, rate)

    def load(self, source: Memref, target: Memref, text: str) -> None:
        target.array[...] = source.array
        self._note_copy("MTE2", source, rates.L2_TO_CORE)

    def store(self, source: Memref, target: Memref, text: str) -> None:
        assert "atomic" not in text, "the model doesn't know atomic stores"
        target.array[...] = source.array
        self._note_copy("MTE3", target, rates.UB_TO_L2)

    def nd2nz(self, source: Memref, target: Memref, text: str) -> None:
        fractals = [(0, -size % 16) for size in source.shape]
        matrix = source.array.astype(np.float32)
        self._matrices[target.name, target.base] = np.pad(matrix, fractals) if np.any(fractals) else matrix
        self._note_copy("MTE2", source, rates.L2_TO_CORE)

    def fixpipe(self, source: Memref, target: Memref, text: str) -> None:
        product = self._matrices[source.name, source.base][: target.shape[0], : target.shape[1]]
        if product.shape != target.shape:  # An operand was loaded in part, and the rest of it is undefined.
            target.array[...] = np.nan
        target.array[: product.shape[0], : product.shape[1]] = product
        self._note_copy("FIX", target, rates.L0C_TO_L2)

    def mmadL1(self, a: Memref, b: Memref, clear: bool, m: int, k: int, n: int, c: Memref, *rest: Any) -> None:
        *events, text = rest
        assert "unit_flag" not in text, "the model doesn't know unit flags"
        left, right = (self._matrices[x.name, x.base] for x in (a, b))
        product = (left.T if "a_transpose" in text else left) @ (right.T if "b_transpose" in text else right)
        self._matrices[c.name, c.base] = product if clear else product + self._matrices[c.name, c.base]
        m, k, n = (ceil(size / 16) * 16 for size in (m, k, n))
        size = a.dtype.itemsize
        feed = m * k * size / rates.L1_TO_L0A + k * n * size / rates.L1_TO_L0B
        pieces = ceil(max(m, n) * k * size / rates.L0_HALF)
        for event in events[:2]:
            if event >= 0:
                self.note("wait", "MTE2", "MTE1", event)
        self.note("product", feed, m * k * n / 16**3, pieces)
        for event in events[2:4]:
            if event >= 0:
                self.note("set", "MTE1", "MTE2", event)

    # The vector unit.

    def _note_vector(self, cycles_per_vector: float, *operands: Any) -> None:
        widest = max(prod(x.shape) * x.dtype.itemsize / (8 if x.dtype.kind == "b" else 1)
                     for x in operands if isinstance(x, Memref))  # fmt: skip
        self.note("work", "V", rates.VECTOR_START + cycles_per_vector * ceil(widest / 256))

    def elementwise(self, op: str, *rest: Any) -> None:
        *inputs, out, text = (x for x in rest if not isinstance(x, list))
        if out.name == "cbuf":  # L1 is cleared before a masked load. `fixpipe` takes the masked part as undefined.
            assert op == "vbrc", f"the model doesn't know {op} in L1"
            self.note("work", "MTE2", prod(out.shape) * out.dtype.itemsize / rates.L2_TO_CORE)
            return
        function, values = self.ELEMENTWISE[op], [_data(x) for x in inputs]
        if mode := op == "vcmp" and re.search(r"compare_mode = <(\w+)>", text):
            function = _COMPARE[mode[1]]
        if op == "vshr" and "round : true" in text:
            values[0] = values[0] + (1 << values[1] >> 1)
        if op == "vcast" and values[0].dtype.kind == "f" and out.dtype.kind == "i" and "<trunc>" not in text:
            function = np.rint
        out.array[...] = function(*values)
        if "unaligned_scalar_copy" in text:
            self.scalar_ops += 2 * prod(out.shape)
        tensors = sum(isinstance(x, Memref) for x in inputs)
        self._note_vector(rates.VECTOR_CYCLES.get(op, 2 if tensors > 1 else 1), out, *inputs)

    def varange(self, out: Memref, offset: list[int], strides: list[int], text: str) -> None:
        out.array[...] = offset[0] + np.tensordot(strides, np.indices(out.shape), 1)
        self._note_vector(1, out)

    def vreduce(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        function = {"sum": np.sum, "max": np.max, "min": np.min}[re.findall(r"<(\w+)> ins", text)[0]]
        out.array[...] = function(x.array, axis=tuple(axes), keepdims=True)  # type: ignore[operator]
        self._note_vector(2, x)

    def vtranspose(self, x: Memref, out: Memref, permutation: list[int], text: str) -> None:
        out.array[...] = x.array.transpose(permutation)
        self._note_vector(2, x)

    def vgather(self, x: Memref, index: Memref, out: Memref, text: str) -> None:
        assert index.array.min() >= 0, "a gather reads outside its vector"
        out.array[...] = np.take_along_axis(x.array, index.array, -1)
        self.note("work", "V", rates.VECTOR_START + prod(out.shape) * rates.GATHER_PER_ELEMENT)

    def vcumsum(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        out.array[...] = np.cumsum(x.array, axes[0])
        self.note("work", "V", rates.VECTOR_START + prod(x.shape) * rates.SCAN_PER_ELEMENT)

    def vsort(self, x: Memref, out: Memref, text: str) -> None:
        out.array[...] = np.sort(x.array)[..., :: -1 if "descending = true" in text else 1]
        merges = ceil(round(log(max(x.shape[-1] / 32, 1), 4), 6))
        cycles = x.shape[-1] * (rates.SORT_PER_ELEMENT + merges * rates.MERGE_PER_ELEMENT)
        self.note("work", "V", prod(x.shape[:-1]) * (rates.VECTOR_START + cycles))
