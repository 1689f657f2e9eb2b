"""The vector unit's arithmetic: elementwise operations, conversions, comparisons and reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tune.chip import rates
from tune.chip.core import Work
from tune.chip.stream.core import BLOCK, DTYPES, StreamCore, fields, instruction, refuse, scalar_of
from tune.chip.stream.lanes import (
    COUNTING,
    Lanes,
    Operand,
    active,
    as_index,
    binary_operands,
    index,
    steps,
    unary_operands,
)

BINARY: dict[str, Callable[..., Any]] = {
    "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide, "MAX": np.maximum, "MIN": np.minimum,
    "AND": np.bitwise_and, "OR": np.bitwise_or,
}  # fmt: skip
UNARY: dict[str, Callable[..., Any]] = {
    "ABS": np.abs, "EXP": np.exp, "LN": np.log, "SQRT": np.sqrt, "REC": np.reciprocal, "NOT": np.invert,
    "RSQRT": lambda x: 1 / np.sqrt(x), "RELU": lambda x: np.maximum(x, 0),
}  # fmt: skip
COMPARE = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater,
           "GE": np.greater_equal}  # fmt: skip
TO_INTEGRAL: dict[str, Callable[..., Any]] = {
    "r": np.rint, "f": np.floor, "c": np.ceil, "z": np.trunc, "a": lambda x: np.trunc(x + np.copysign(0.5, x)),
}  # fmt: skip
BYTES = DTYPES["u8"]


def note(core: StreamCore, name: str, lanes: Lanes, sources: int) -> None:
    core.note("V", Work(name, lanes.repeats * rates.repeat_cycles(name, sources, lanes.width)))


def _apply(core: StreamCore, name: str, function: Callable[..., Any], repeats: int, y: Operand, *xs: Operand) -> None:
    lanes = Lanes.masked(core, repeats, xs[0].dtype if xs and xs[0].dtype.itemsize > y.dtype.itemsize else y.dtype)
    for target, *sources in steps(lanes, y, *xs):
        values = [core.read_lanes(x.dtype, source) for x, source in zip(xs, sources, strict=True)]
        core.write_lanes(y.dtype, target, function(*values))
    note(core, name, lanes, len(xs))


@instruction(rf"V({'|'.join(BINARY)})\.(\w+)", "V")
def binary(op: str, kind: str, core: StreamCore, target: int, a: int, b: int, config: int) -> None:
    _apply(core, f"V{op}", BINARY[op], *binary_operands(config, DTYPES[kind], target, a, b))


@instruction(r"V(MLA|MADD)\.(f\d+)", "V")
def multiply_add(op: str, kind: str, core: StreamCore, target: int, a: int, b: int, config: int) -> None:
    repeats, y, *xs = binary_operands(config, DTYPES[kind], target, a, b)
    function = (lambda a, b, y: a * b + y) if op == "MLA" else (lambda a, b, y: a * y + b)
    _apply(core, f"V{op}", function, repeats, y, *xs, y)


@instruction(rf"V({'|'.join(UNARY)})\.(\w+)", "V")
def unary(op: str, kind: str, core: StreamCore, target: int, source: int, config: int) -> None:
    _apply(core, f"V{op}", UNARY[op], *unary_operands(config, target, source, DTYPES[kind]))


@instruction(r"VCOPY\.(\w+)", "V")
def copy(kind: str, core: StreamCore, target: int, source: int, config: int) -> None:
    """Here a counting mask gives the elements of each repeat."""
    repeats, y, x = unary_operands(config, target, source, DTYPES[kind])
    lanes = vectors = Lanes.masked(core, repeats, y.dtype)
    if core.registers["CTRL"] & COUNTING:
        lanes, vectors = Lanes.of(repeats, lanes.total), lanes._replace(repeats=lanes.repeats * repeats)
    for written, read in steps(lanes, y, x):
        core.write_lanes(y.dtype, written, core.read_lanes(x.dtype, read))
    note(core, "VCOPY", vectors, 1)


@instruction(r"V(ADD|MUL|MAX|MIN)S\.(\w+)", "V")
def with_scalar(op: str, kind: str, core: StreamCore, target: int, source: int, word: int, config: int) -> None:
    function, scalar = BINARY[op], scalar_of(word, DTYPES[kind])
    _apply(core, f"V{op}S", lambda x: function(x, scalar), *unary_operands(config, target, source, DTYPES[kind]))


@instruction(r"VAXPY\.(f\d+)", "V")
def scaled_add(kind: str, core: StreamCore, target: int, source: int, word: int, config: int) -> None:
    repeats, y, x = unary_operands(config, target, source, DTYPES[kind])
    _apply(core, "VAXPY", lambda x, y: x * scalar_of(word, DTYPES[kind]) + y, repeats, y, x, y)


@instruction(r"VSH([LR])\.(\w+)", "V")
def shift(
    way: str, kind: str, core: StreamCore, target: int, source: int, by: int, config: int, rounds: int = 0
) -> None:
    def function(x: np.ndarray) -> np.ndarray:
        wide, bits = x.astype(np.int64), min(by & 2**32 - 1, 32)
        return (wide << bits if way == "L" else wide + (rounds << bits >> 1) >> bits).astype(x.dtype)

    _apply(core, f"VSH{way}", function, *unary_operands(config, target, source, DTYPES[kind]))


@instruction(r"MOVEV\.(\w+)", "V")
def fill(kind: str, core: StreamCore, target: int, word: int, config: int) -> None:
    repeats, y, _ = unary_operands(config, target, 0, DTYPES[kind])
    _apply(core, "MOVEV", lambda: scalar_of(word, y.dtype), repeats, y)


def _converted(x: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Integers saturate, and NaN becomes 0 there. Between floats of one size, it rounds to a whole number."""
    if dtype.kind in "iu":
        whole = x if x.dtype.kind in "iu" else np.nan_to_num(TO_INTEGRAL[mode](x.astype(np.longdouble)))
        return np.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if x.dtype == dtype:
        return TO_INTEGRAL[mode](x.astype(np.float64)).astype(dtype)
    nearest = x.astype(dtype)
    if mode == "r":
        return nearest
    if mode not in "fcz":
        refuse(f"the rounding mode {mode!r} into {dtype}")
    towards = np.array({"f": -np.inf, "c": np.inf, "z": 0}[mode], dtype)
    exact, got = x.astype(np.float64), nearest.astype(np.float64)
    passed = got > exact if mode == "f" else got < exact if mode == "c" else abs(got) > abs(exact)
    return np.where(passed, np.nextafter(nearest, towards), nearest)


@instruction(r"VCONV\.((?:b?f|s|u)(?:8|16|32|64))2((?:b?f|s|u)(?:8|16|32|64))([rafczo]?)(?:\.1)?\.v220", "V")
def convert(before: str, after: str, mode: str, core: StreamCore, target: int, source: int, config: int) -> None:
    operands = unary_operands(config, target, source, DTYPES[after], DTYPES[before])
    _apply(core, "VCONV", lambda x: _converted(x, DTYPES[after], mode or "r"), *operands)


def _compare(core: StreamCore, op: str, target: int, repeats: int, *xs: Any) -> None:
    """It ignores the mask, and writes a bit for every lane of each repeat.

    So the library reads on into whatever follows a short operand. Of the last repeat, only the first block is sure to
    be the operand's own, and the rest is left out of the check for races.
    """
    lanes, tensors = Lanes.whole(repeats, xs[0].dtype), sum(isinstance(x, Operand) for x in xs)
    if repeats:
        own = lanes._replace(total=lanes.total - lanes.width * 7 // 8)
        values = (core.read_lanes(x.dtype, index(x, lanes), index(x, own)) if isinstance(x, Operand) else x for x in xs)
        bits = np.packbits(COMPARE[op](*values), bitorder="little")
        core.write(core.on_chip("UB", target, BYTES, bits.shape), bits)
    note(core, "VCMP", lanes, tensors)


@instruction(r"VCMPV\.(\w\w)\.(\w+)", "V")
def compare(op: str, kind: str, core: StreamCore, target: int, a: int, b: int, config: int) -> None:
    repeats, _, *xs = binary_operands(config, DTYPES[kind], target, a, b)
    _compare(core, op, target, repeats, *xs)


@instruction(r"VCMPVS\.(\w\w)\.(\w+)", "V")
def compare_with_scalar(op: str, kind: str, core: StreamCore, target: int, source: int, word: int, config: int) -> None:
    repeats, _, x = unary_operands(config, target, source, DTYPES[kind])
    _compare(core, op, target, repeats, x, scalar_of(word, x.dtype))


@instruction(r"SET\.CMPMASK", "V")
def set_condition(core: StreamCore, source: int) -> None:
    core.registers["CMPMASK"] = core.read(core.on_chip("UB", source, BYTES, (16,))).copy()
    core.note("V", Work("SET.CMPMASK", 1))


def read_bits(core: StreamCore, address: int, count: int) -> np.ndarray:
    packed = core.read(core.on_chip("UB", address, BYTES, (-(-count // 8),)))
    return np.unpackbits(packed, count=count, bitorder="little")


@instruction(r"VSEL\.(f\d+)\.1", "V")
def select(kind: str, core: StreamCore, target: int, a: int, b: int, config: int) -> None:
    """By its mode, the register has one repeat's conditions, the second source's one value, or an address."""
    mode, register, dtype = config >> 48 & 3, core.register("CMPMASK"), DTYPES[kind.replace("f", "b")]
    repeats, y, first, second = binary_operands(config ^ mode << 48, dtype, target, a, b)
    if (lanes := Lanes.masked(core, repeats, dtype)).total:
        if mode == 0:
            chosen = np.tile(np.unpackbits(register, count=lanes.width, bitorder="little"), lanes.repeats)
        else:
            chosen = read_bits(core, b if mode == 1 else int(register.view("u4")[0]), lanes.total)
        other = register.view(dtype)[0] if mode == 1 else core.read_lanes(dtype, index(second, lanes))
        values = np.where(chosen[active(lanes)], core.read_lanes(dtype, index(first, lanes)), other)
        core.write_lanes(dtype, index(y, lanes), values)
    note(core, "VSEL", lanes, 1 if mode == 1 else 2)


def _groups(core: StreamCore, op: str, x: Operand, lanes: Lanes, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The elements in groups of `size` lanes, without the groups that the mask leaves empty, and their numbers."""
    values = np.full(lanes.repeats * lanes.width, {"ADD": 0, "MAX": -np.inf, "MIN": np.inf}[op], x.dtype)
    values[active(lanes)] = core.read_lanes(x.dtype, index(x, lanes))
    used = np.unique(active(lanes) // size)
    return values.reshape(-1, size)[used], used


def _reduction_operands(core: StreamCore, kind: str, source: int, config: int) -> tuple[int, Operand, Lanes]:
    target_stride, block_stride, repeat_stride, repeats = fields(config, 16, 16, 16, -8, 8)
    x = Operand(source, DTYPES[kind], block_stride, repeat_stride)
    return target_stride, x, Lanes.masked(core, repeats, x.dtype)


@instruction(r"VC([GP])(ADD|MAX|MIN)\.(f\d+)", "V")
def reduce_groups(group: str, op: str, kind: str, core: StreamCore, target: int, source: int, config: int) -> None:
    """Each block, or each pair, to one element."""
    stride, x, lanes = _reduction_operands(core, kind, source, config)
    size = 2 if group == "P" else BLOCK // x.dtype.itemsize
    if lanes.total:
        groups, used = _groups(core, op, x, lanes, size)
        repeat, place = np.divmod(used, results := lanes.width // size)
        places = target // x.dtype.itemsize + repeat * stride * results + place
        core.write_lanes(x.dtype, as_index(places, x.dtype), BINARY[op].reduce(groups, 1))  # type: ignore[attr-defined]
    note(core, f"VC{group}", lanes, 1)


@instruction(r"VC(ADD|MAX|MIN)\.(f\d+)\.order(?:\.v220)?", "V")
def reduce_repeats(op: str, kind: str, core: StreamCore, target: int, source: int, config: int, mode: int) -> None:
    """Each repeat to one element. A register gets the result of them all.

    A sum with mode 1 goes to the register alone. The others' modes write value and lane, lane and value, or only one.
    """
    stride, x, lanes = _reduction_operands(core, kind, source, config)
    bits = DTYPES[kind.replace("f", "b")]
    if lanes.total:
        groups, used = _groups(core, op, x, lanes, lanes.width)
        if op == "ADD":
            sums = groups.sum(1)
            core.registers["ACC.VAL"], parts = int(sums.sum().view(bits)), [[sums.view(bits)], []][mode]
        else:
            find: Any = np.argmax if op == "MAX" else np.argmin
            lane, best = find(groups, 1), int(find(groups))
            core.registers["MAX.MIN.CNT"] = int(groups.flat[best].view(bits)) | best << 32
            value = groups[used, lane].view(bits)
            parts = [[value, lane], [lane, value], [value], [lane]][mode]
        for place, part in enumerate(parts):
            core.write_lanes(bits, as_index(target // bits.itemsize + used * stride * len(parts) + place, bits), part)
    note(core, "VCADD", lanes, 1)
