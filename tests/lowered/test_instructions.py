"""Small kernels, which use the instructions that ours don't, agree with torch on the instruction stream."""

import pytest
import torch
import triton
import triton.language as tl

from tune.chip.run import STREAM

pytestmark = [pytest.mark.usefixtures("on_cores"), pytest.mark.parametrize("on_cores", [STREAM], indirect=True)]


@triton.jit
def _grid(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def transpose(out, x):
    tl.store(out + _grid(64, 32), tl.trans(tl.load(x + _grid(32, 64))) + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
def test_transpose(dtype):
    x, out = torch.randint(-99, 99, (32, 64)).to(dtype), torch.zeros(64, 32, dtype=dtype)
    transpose[(1,)](out, x)
    assert torch.equal(out, x.T + 1)


@triton.jit
def product(out, a, b, TRANSPOSED: tl.constexpr):
    left = tl.trans(tl.load(a + _grid(128, 32))) if TRANSPOSED else tl.load(a + _grid(32, 128))
    tl.store(out + _grid(32, 64), tl.dot(left, tl.load(b + _grid(128, 64))).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "result", "transposed"),
    [
        (torch.float16, torch.float16, True),
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.float32, False),
        (torch.float32, torch.float32, True),
        (torch.int8, torch.int32, False),
    ],
    ids=str,
)
def test_product(dtype, result, transposed):
    a, b, out = torch.randint(-9, 9, (32, 128)), torch.randint(-9, 9, (128, 64)), torch.zeros(32, 64, dtype=result)
    product[(1,)](out, (a.T if transposed else a).contiguous().to(dtype), b.to(dtype), transposed)
    assert torch.equal(out, (a @ b).to(result))


@triton.jit
def convert(out, x, ROUNDING: tl.constexpr):
    lane = tl.arange(0, 256)
    tl.store(out + lane, tl.load(x + lane).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (torch.float32, torch.float16),
        (torch.float32, torch.int64),
        (torch.int64, torch.float32),
        (torch.int8, torch.float16),
    ],
    ids=str,
)
def test_convert(before, after):
    x, out = (torch.randn(256) * 30).to(before), torch.zeros(256, dtype=after)
    convert[(1,)](out, x, None)
    assert torch.equal(out, x.to(after))


@triton.jit
def reduce(sums, least, places, x):
    values, row = tl.load(x + _grid(16, 256)), tl.arange(0, 16)
    tl.store(sums + tl.arange(0, 256), tl.sum(values, 0))
    tl.store(sums + 256 + row, tl.sum(values, 1))
    tl.store(sums + 272, tl.sum(tl.load(x + tl.arange(0, 4096))))
    tl.store(least + row, tl.min(values, 1))
    tl.store(places + row, tl.argmax(values, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_reduce(dtype):
    x = torch.randint(-3, 4, (16, 256)).to(dtype)
    sums, least, places = (
        torch.zeros(273, dtype=dtype),
        torch.zeros(16, dtype=dtype),
        torch.zeros(16, dtype=torch.int32),
    )
    reduce[(1,)](sums, least, places, x)
    assert torch.equal(sums, torch.cat([x.sum(0), x.sum(1), x.sum()[None]]))
    assert (least.tolist(), places.tolist()) == (x.amin(1).tolist(), x.argmax(1).tolist())


@triton.jit
def functions(out, x):
    lane = tl.arange(0, 128)
    values = tl.load(x + lane, lane < 101, 2.0)
    tl.store(out + lane, tl.sqrt(values) + tl.rsqrt(values) + tl.floor(values) + tl.sigmoid(values) + tl.sin(values))


def test_functions_and_padding():
    x, out = torch.rand(101) * 5 + 0.1, torch.zeros(128)
    functions[(1,)](out, x)
    x = torch.cat([x, torch.full([27], 2.0)])
    torch.testing.assert_close(out, x.sqrt() + x.rsqrt() + x.floor() + x.sigmoid() + x.sin())


@triton.jit
def pairs(out, x):
    even, odd = tl.split(tl.load(x + _grid(128, 2)))
    tl.store(out + _grid(128, 2), tl.join(odd, even * 2))


def test_split_and_join():
    x, out = torch.randn(128, 2), torch.zeros(128, 2)
    pairs[(1,)](out, x)
    assert torch.equal(out, x.flip(1) * torch.tensor([1, 2]))


@triton.jit
def atomics(sums, most, x):
    lane = tl.arange(0, 64)
    tl.atomic_add(sums + lane, tl.load(x + lane))
    tl.atomic_max(most + lane, tl.load(x + lane).to(tl.int32))


def test_atomic_stores():
    x, sums, most = torch.randn(64) * 9, torch.ones(64), torch.zeros(64, dtype=torch.int32)
    atomics[(1,)](sums, most, x)
    assert torch.equal(sums, x + 1)
    assert torch.equal(most, x.int().clamp(min=0))


@triton.jit
def places_in_grid(out):
    at = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 32
    tl.store(out + at + tl.arange(0, 32), tl.full([32], 1, tl.int32) * at)


def test_a_grid_of_two_axes_and_several_waves():
    out = torch.zeros(7 * 13, 32, dtype=torch.int32)
    places_in_grid[(7, 13)](out)
    assert torch.equal(out, (torch.arange(7 * 13) * 32)[:, None].expand(-1, 32))
