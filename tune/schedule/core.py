"""One cube or vector core. Each method is an operation of the scheduled IR: it computes, and notes its work.

A method gets the operation's operands, then its lists of numbers, then its text.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import ceil, log, prod
from typing import Any, ClassVar

import numpy as np

from tune.schedule import rates
from tune.schedule.memref import Memref, dense, result_type

CHIP_BYTES = {"ub": 192 * 1024, "cbuf": 512 * 1024, "cc": 128 * 1024}  # UB, L1 and L0C.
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


def _matrix(fractals: Memref) -> np.ndarray:
    strips, rows, width = fractals.shape
    return fractals.array.swapaxes(0, 1).astype(np.float32, order="C").reshape(rows, strips * width)


def _as_fractals(matrix: np.ndarray, like: Memref) -> np.ndarray:
    """Zeros fill the last strip."""
    strips, rows, width = like.shape
    if missing := strips * width - matrix.shape[1]:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    return matrix.reshape(rows, strips, width).swapaxes(0, 1)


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
        self.scalar_ops = 0
        spaces = ("cbuf", "cc") if name == "cube" else ("ub",)
        self.memories = {space: np.full(CHIP_BYTES[space], 0xFF, np.uint8) for space in spaces}
        self._ub_bits = np.zeros(CHIP_BYTES["ub"] * 8, np.uint8)

    def note(self, *event: Any) -> None:
        self.trace.append((self.scalar_ops, *event))
        self.scalar_ops = 0

    # What only `CheckedCore` attends to. In the model, each pipe is in order with itself.

    def use(self, pipe: str, written: Memref | None, *read: Any) -> None:
        """Says which memory an operation is about to use."""

    def use_element(self, x: Memref, index: list[int], writes: bool) -> None:
        """The same for the scalar unit."""

    def drain(self, pipe: str) -> None:
        """The pipe finishes what it has begun before it goes on."""

    def unit_flags(self, pipe: str, fractals: Memref, conditions: list[bool], text: str) -> AbstractContextManager[Any]:
        """Surrounds a product or its store."""
        assert "unit_flag" not in text, "the model doesn't know unit flags"
        return nullcontext()

    def temp_buffer(self, x: Memref) -> None:
        """The library overwrites it during the next operation."""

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
        memory, base = (self._ub_bits, address * 8) if dtype.kind == "b" else (self.memories[space], address)
        return Memref(space, memory, base, dtype, 0, shape, dense(shape), text)

    def alloca(self, text: str) -> Memref:
        shape, dtype, _ = result_type(text)
        return Memref("stack", np.zeros(prod(shape) * dtype.itemsize, np.uint8), 0, dtype, 0, shape, dense(shape))

    def cast(self, x: Memref, text: str) -> Memref:
        return x

    def bitcast(self, x: Memref, text: str) -> Memref:
        return x._replace(dtype=result_type(text)[1])

    def view(self, x: Memref, start: list[int], _: list[int], text: str) -> Memref:
        shape, dtype, _space = result_type(text)
        return Memref(x.name, x.memory, x.base + start[0], dtype, 0, shape, dense(shape), x.buffer)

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
        self.use_element(x, index, writes=False)
        return x.array[tuple(index)].item()

    def scalar_store(self, value: Any, x: Memref, index: list[int], text: str) -> None:
        self.use_element(x, index, writes=True)
        x.array[tuple(index)] = value

    # Flags.

    def set_flag(self, event: list[int], text: str) -> None:
        self.note("set", *_pipes(text), event[0])

    def wait_flag(self, event: list[int], text: str) -> None:
        self.note("wait", *_pipes(text), event[0])

    def pipe_barrier(self, text: str) -> None:
        if "PIPE_ALL" in text:
            self.note("barrier")
        else:
            self.drain(_pipes(text)[0])

    def sync_block_set(self, flag: list[int], text: str) -> None:
        self.flags.update((self.name, peer, flag[0]) for peer in PEERS[self.name])
        self.note("signal", _pipes(text)[0], [(self.name, peer, flag[0]) for peer in PEERS[self.name]])

    def sync_block_wait(self, flag: list[int], text: str) -> Iterator[None]:
        awaited = [(peer, self.name, flag[0]) for peer in PEERS[self.name]]
        while not all(self.flags[flag] for flag in awaited):
            yield
        self.flags.subtract(awaited)
        self.note("await", awaited)

    # Copies and the cube.

    def _note_copy(self, pipe: str, x: Memref, rate: float) -> None:
        self.note("copy", pipe, x.name, _copies(x.shape, x.strides), prod(x.shape) * x.dtype.itemsize, rate)

    def load(self, source: Memref, target: Memref, text: str) -> None:
        self.use("MTE2", target, source)
        target.array[...] = source.array
        self._note_copy("MTE2", source, rates.L2_TO_CORE)

    def store(self, source: Memref, target: Memref, text: str) -> None:
        assert "atomic" not in text, "the model doesn't know atomic stores"
        self.use("MTE3", target, source)
        target.array[...] = source.array
        self._note_copy("MTE3", target, rates.UB_TO_L2)

    def nd2nz(self, source: Memref, target: Memref, text: str) -> None:
        target = target.fractals(*source.shape)
        self.use("MTE2", target, source)
        target.array[...] = _as_fractals(source.array, target)
        self._note_copy("MTE2", source, rates.L2_TO_CORE)

    def fixpipe(self, source: Memref, target: Memref, *rest: Any) -> None:
        *conditions, text = rest
        source = source.fractals(*target.shape)
        with self.unit_flags("FIX", source, conditions, text):
            self.use("FIX", target, source)
            target.array[...] = _matrix(source)[:, : target.shape[1]]
            self._note_copy("FIX", target, rates.L0C_TO_L2)

    def operands(self, a: Memref, b: Memref, m: int, k: int, n: int, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Moves [m, k] and [k, n] out of L1."""
        left = a.fractals(k, m) if "a_transpose" in text else a.fractals(m, k)
        right = b.fractals(n, k) if "b_transpose" in text else b.fractals(k, n)
        self.use("MTE1", None, left, right)
        first, second = _matrix(left), _matrix(right)
        return (first.T if "a_transpose" in text else first)[:, :k], (second.T if "b_transpose" in text else second)[:k]

    def mmadL1(self, a: Memref, b: Memref, clear: bool, m: int, k: int, n: int, c: Memref, *rest: Any) -> None:
        """As Huawei's library does, it computes all of `c`'s rows whatever `m` is, but only `n` of its columns."""
        *numbers, text = rest
        events, conditions = (numbers[:7], numbers[7:]) if "sync_related_args" in text else ([], numbers)
        for event in events[:2]:
            if event >= 0:
                self.note("wait", "MTE2", "MTE1", event)
        m, n = c.shape[1] * c.shape[2], ceil(n / 16) * 16
        product, c = np.matmul(*self.operands(a, b, m, k, n, text)), c.fractals(m, n)
        k, size = ceil(k / 16) * 16, a.dtype.itemsize
        feed = m * k * size / rates.L1_TO_L0A + k * n * size / rates.L1_TO_L0B
        self.note("product", feed, m * k * n / 16**3, ceil(max(m, n) * k * size / rates.L0_HALF))
        with self.unit_flags("M", c, conditions, text):
            self.use("M", c, None if clear else c)
            c.array[...] = _as_fractals(product, c) if clear else _as_fractals(product, c) + c.array
            self.drain("M")  # The library orders products that share L0C.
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
        if out.name == "cbuf":  # L1 is cleared before a masked load.
            assert op == "vbrc", f"the model doesn't know {op} in L1"
            self.use("MTE2", out)
            out.array[...] = inputs[0]
            self.note("work", "MTE2", prod(out.shape) * out.dtype.itemsize / rates.L2_TO_CORE)
            return
        function, values = self.ELEMENTWISE[op], [_data(x) for x in inputs]
        if mode := op == "vcmp" and re.search(r"compare_mode = <(\w+)>", text):
            function = _COMPARE[mode[1]]
        if op == "vshr" and "round : true" in text:
            values[0] = values[0] + (1 << values[1] >> 1)
        if op == "vcast" and values[0].dtype.kind == "f" and out.dtype.kind == "i" and "<trunc>" not in text:
            function = np.rint
        self.use("V", out, *inputs)
        out.array[...] = function(*values)
        if "unaligned_scalar_copy" in text:
            self.scalar_ops += 2 * prod(out.shape)
        tensors = sum(isinstance(x, Memref) for x in inputs)
        self._note_vector(rates.VECTOR_CYCLES.get(op, 2 if tensors > 1 else 1), out, *inputs)

    def varange(self, out: Memref, offset: list[int], strides: list[int], text: str) -> None:
        self.use("V", out)
        out.array[...] = offset[0] + np.tensordot(strides, np.indices(out.shape), 1)
        self._note_vector(1, out)

    def vreduce(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        function = {"sum": np.sum, "max": np.max, "min": np.min}[re.findall(r"<(\w+)> ins", text)[0]]
        self.use("V", out, x)
        out.array[...] = function(x.array, axis=tuple(axes), keepdims=True)  # type: ignore[operator]
        self._note_vector(2, x)

    def vtranspose(self, x: Memref, out: Memref, permutation: list[int], text: str) -> None:
        self.use("V", out, x)
        out.array[...] = x.array.transpose(permutation)
        self._note_vector(2, x)

    def vgather(self, x: Memref, index: Memref, out: Memref, text: str) -> None:
        self.use("V", out, x, index)
        assert index.array.min() >= 0, "a gather reads outside its vector"
        out.array[...] = np.take_along_axis(x.array, index.array, -1)
        self.note("work", "V", rates.VECTOR_START + prod(out.shape) * rates.GATHER_PER_ELEMENT)

    def vcumsum(self, x: Memref, out: Memref, axes: list[int], text: str) -> None:
        self.use("V", out, x)
        out.array[...] = np.cumsum(x.array, axes[0])
        self.note("work", "V", rates.VECTOR_START + prod(x.shape) * rates.SCAN_PER_ELEMENT)

    def vsort(self, x: Memref, out: Memref, text: str) -> None:
        self.use("V", out, x)
        out.array[...] = np.sort(x.array)[..., :: -1 if "descending = true" in text else 1]
        merges = ceil(round(log(max(x.shape[-1] / 32, 1), 4), 6))
        cycles = x.shape[-1] * (rates.SORT_PER_ELEMENT + merges * rates.MERGE_PER_ELEMENT)
        self.note("work", "V", prod(x.shape[:-1]) * (rates.VECTOR_START + cycles))
