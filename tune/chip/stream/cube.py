"""The cube core's instructions: into L1, on into L0A and L0B, the product, and out of L0C.

A *fractal* is 16 rows of one block each. L1 and L0C hold a matrix in strips that are one fractal wide. L0A holds the
left operand's fractals row by row, and L0B those of the right operand's transpose, strip by strip.
"""

import numpy as np

from tune.chip import rates
from tune.chip.core import Work
from tune.chip.memref import Memref, dense, from_strips, to_strips
from tune.chip.stream.copies import aligned, note_copy, store_global
from tune.chip.stream.core import BLOCK, DTYPES, StreamCore, fields, instruction, refuse, scalar_of

ROWS = 16
FRACTAL = ROWS * BLOCK  # Bytes.
BYTES = DTYPES["u8"]
ONE_BY_ONE = 1 | 1 << 6 | 1 << 12 | 1 << 20 | 1 << 28 | 1 << 36  # A convolution's strides, filter and dilation.
ORDERED_FROM = 10  # Fractals. After a smaller result, the next product needs a barrier to add to it.
STORED_AS = {0: None, 1: "f16", 16: "bf16"}  # By the mode of quantisation.


def _raw(kind: str) -> np.dtype:
    """Copies move bits."""
    return np.dtype(f"u{DTYPES[kind].itemsize}")


def _fractals(core: StreamCore, space: str, address: int, dtype: np.dtype, *counts: int) -> Memref:
    shape = (*counts, ROWS, BLOCK // dtype.itemsize)
    return core.on_chip(space, aligned(address), dtype, shape, *dense(shape)[:-1])


def _whole(count: int, size: int) -> int:
    return -(-count // size)


@instruction(r"MOV\.OUT\.TO\.L1\.MULTI\.ND2NZ\.([a-z]+\d+)s?", "MTE2")
def load_strips(kind: str, core: StreamCore, target: int, source: int, config: int, strides: int) -> None:
    matrices, rows, columns, _ = fields(config, -4, 12, 16, 16, 16)
    source_stride, strip_stride, row_stride, _ = fields(strides, 16, 16, 16, 16)
    if matrices != 1:
        refuse(f"a copy of {matrices} matrices")
    if rows * columns:
        dtype, width = _raw(kind), BLOCK // _raw(kind).itemsize
        x = core.in_global(source, dtype, (rows, columns), source_stride)
        strips = to_strips(core.read(x), width)
        y = core.on_chip("L1", aligned(target), dtype, strips.shape, strip_stride * width, row_stride * width)
        core.write(y, strips)
        note_copy(core, "MTE2", x, rows)


@instruction(r"MOV\.OUT\.TO\.L1\.v220", "MTE2")
def load_blocks(core: StreamCore, target: int, source: int, config: int, padding: int) -> None:
    (bursts, blocks, source_gap, target_gap), dtype = fields(config, -4, 12, 16, 16, 16), DTYPES["u16"]
    fields(padding)
    if bursts * blocks:
        width = BLOCK // dtype.itemsize
        x = core.in_global(source, dtype, (bursts, blocks * width), (blocks + source_gap) * width)
        core.write(core.on_chip("L1", aligned(target), dtype, x.shape, (blocks + target_gap) * width), core.read(x))
        note_copy(core, "MTE2", x, bursts if source_gap else 1)


@instruction(r"CREATE\.CBUF\.MATRIX\.(?:v2\.u16|b?f\d+\.(?:h|ori))", "MTE2")
def fill(core: StreamCore, target: int, config: int, word: int) -> None:
    (repeats, blocks, gap), dtype = fields(config, 15, -1, 15, -1, 15), DTYPES["u16"]
    if repeats * blocks:
        width = BLOCK // dtype.itemsize
        y = core.on_chip("L1", aligned(target), dtype, (repeats, blocks * width), (blocks + gap) * width)
        core.write(y, scalar_of(word, dtype))
        core.note("MTE2", Work("fill", repeats * blocks * BLOCK / rates.L1_FILL))


def _feed(core: StreamCore, y: Memref, values: np.ndarray) -> None:
    core.write(y, values)
    core.note("MTE1", Work(f"load {y.name}", values.nbytes / rates.L1_TO_L0[y.name]))


@instruction(r"LOAD\.L1\.TO\.(L0[AB])\.2D\.V220\.(b?f16|f32|s8)\.addr", "MTE1")
def feed_fractals(space: str, kind: str, core: StreamCore, target: int, source: int, config: int, *modes: int) -> None:
    first, repeats, stride, gap = fields(config, 16, 8, 16, -4, 16)
    if any(modes):
        refuse("a load of fractals that transposes them, or counts down")
    if repeats:
        x = core.on_chip("L1", aligned(source) + first * FRACTAL, BYTES, (repeats, FRACTAL), stride * FRACTAL)
        _feed(core, core.on_chip(space, aligned(target), BYTES, x.shape, (1 + gap) * FRACTAL), core.read(x))


@instruction(r"LOAD\.L1\.TO\.(L0[AB])\.2D\.TRANSPOSE\.s8", "MTE1")
def feed_squares(space: str, core: StreamCore, target: int, source: int, config: int, inner_gap: int) -> None:
    """Each repeat transposes a square of bytes, which is two fractals."""
    first, repeats, stride, gap = fields(config, 16, 8, 16, -4, 16)
    if repeats:
        start, square = aligned(source) + first * 2 * FRACTAL, (repeats, BLOCK, BLOCK)
        values = core.read(core.on_chip("L1", start, BYTES, square, stride * 2 * FRACTAL, BLOCK)).swapaxes(1, 2)
        strides = (1 + gap) * FRACTAL, (1 + inner_gap) * FRACTAL
        y = core.on_chip(space, aligned(target), BYTES, (repeats, 2, FRACTAL), *strides)
        _feed(core, y, values.reshape(y.shape))


@instruction(r"LOAD\.L1\.TO\.(L0[AB])\.3DV2\.(f\d+)", "MTE1")
def feed_matrix(space: str, kind: str, core: StreamCore, target: int, source: int, config: int, window: int) -> None:
    """It is made for convolutions. With a filter of one element, it moves part of a matrix that lies in strips."""
    columns, rows, first_column, first_row = fields(config, 16, 16, 16, 16)
    filters, transposes, second_map, _channels = fields(window, 46, 1, 1, 16)
    map_width, map_height = fields(core.register("FMATRIX.B" if second_map else "FMATRIX"), 16, 16)
    if filters != ONE_BY_ONE or first_column or first_row:
        refuse("convolutions")
    if rows * columns:
        dtype, width = _raw(kind), BLOCK // _raw(kind).itemsize
        shape = _whole(columns, width), rows, width
        matrix = from_strips(
            core.read(core.on_chip("L1", aligned(source), dtype, shape, map_width * map_height * width, width))
        )
        if transposes or space == "L0B":
            matrix = matrix.T
        strips = to_strips(to_strips(matrix.T, ROWS).transpose(0, 2, 1).reshape(-1, matrix.shape[1]), width)
        fractals = strips.reshape(len(strips), -1, ROWS, width)
        fractals = fractals.swapaxes(0, 1) if space == "L0A" else fractals
        _feed(core, _fractals(core, space, target, dtype, *fractals.shape[:2]), fractals)


@instruction(r"MAD\.(b?f16|f32|s8)(?:2f32)?", "M")
def multiply(kind: str, core: StreamCore, target: int, left: int, right: int, config: int) -> None:
    m, k, n, unit_mode, k_in_sixteens, clears = fields(config, 12, 12, 12, -19, 2, -1, 1, -4, 1)
    if not m * k * n:
        return
    dtype, sums = DTYPES[kind], DTYPES["s32" if kind == "s8" else "f32"]
    width, tall, wide = BLOCK // dtype.itemsize, _whole(m, ROWS), _whole(n, ROWS)
    deep = _whole(_whole(k, ROWS) * ROWS if k_in_sixteens else k, width)
    a, b = _fractals(core, "L0A", left, dtype, tall, deep), _fractals(core, "L0B", right, dtype, deep, wide)
    c = core.on_chip("L0C", aligned(target), sums, (wide, tall * ROWS, ROWS), tall * ROWS * ROWS, ROWS)
    with core.unit_flags("M", c, enabled=unit_mode > 1, flips=unit_mode == 3):
        exact = np.float64 if kind == "s8" else np.float32
        first = core.read(a).swapaxes(1, 2).astype(exact, order="C").reshape(tall * ROWS, -1)[:, :k]
        second = core.read(b).transpose(1, 2, 0, 3).astype(exact, order="C").reshape(wide * ROWS, -1)[:, :k]
        core.rely_on(a, first[:m], multiplied=True)
        core.rely_on(b, second[:n], multiplied=True)
        product = to_strips(first @ second.T, ROWS)
        core.write(c, product if clears else product + core.read(c))
        core.note("M", Work("product", rates.product_cycles(m, k, n, dtype.itemsize)))
    if (m // ROWS) * (n // ROWS) >= ORDERED_FROM:
        core.keep_order("M")


@instruction(r"FIX\.L0C\.TO\.OUT\.(f32|f2h|f322bf16|s32)", "FIX")
def store_product(kind: str, core: StreamCore, target: int, source: int, config: int, modes: int) -> None:
    n, m, target_stride = fields(config, -4, 12, 16, 32)
    strip_stride, unit_mode, quantisation, relu, as_rows = fields(modes, 16, -16, 2, 5, 1, -3, 1)
    if not as_rows or quantisation not in STORED_AS or core.register("ND.PARA") & 0xFFFF != 1:
        refuse(f"the store of a product with the modes {modes:#x}")
    if m * n:
        sums = DTYPES["s32" if kind == "s32" else "f32"]
        dtype = DTYPES[stored] if (stored := STORED_AS[quantisation]) else sums
        x = core.on_chip("L0C", aligned(source), sums, (_whole(n, ROWS), m, ROWS), strip_stride * ROWS, ROWS)
        y = core.in_global(target, dtype, (m, n), target_stride)
        with core.unit_flags("FIX", x, enabled=unit_mode > 1, flips=unit_mode == 3):
            values = from_strips(core.read(x))[:, :n]
            store_global(core, y, x, (np.maximum(values, 0) if relu else values).astype(dtype))
            note_copy(core, "FIX", y, m)
