import pytest
import torch
import triton
import triton.language as tl

from tests.support import DEVICE, batch
from triton_qsa.kernels.common import launcher, target


@triton.jit
def _bfloat16_kernel(x, rounded, squares, products):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    value = tl.load(x + at).to(tl.bfloat16)
    tl.store(rounded + at, value)
    tl.store(squares + at, value * value)
    tl.store(products + at, tl.dot(value, value))


@pytest.mark.not_ascend
def test_bfloat16_agrees_with_torch():
    x = torch.randn(16, 16, device=DEVICE)
    rounded, squares, products = x.bfloat16() * 0, x.bfloat16() * 0, x * 0
    with target.launching_on(DEVICE):
        _bfloat16_kernel[(1,)](x, rounded, squares, products)
    assert torch.equal(rounded, x.bfloat16())
    assert torch.equal(squares, rounded * rounded)
    torch.testing.assert_close(products, rounded.float() @ rounded.float(), atol=1e-3, rtol=1e-3)


@triton.jit
def _stray_kernel(x, STEP: tl.constexpr, COUNT: tl.constexpr):
    lane = tl.arange(0, 8)
    tl.load(x + lane, (lane % STEP == 0) & (lane < COUNT))


@pytest.mark.interpreter
@pytest.mark.parametrize(("step", "count", "fault"), [(1, 5, "outside its tensor"), (2, 4, "scattered mask")])
def test_the_watched_memory_catches_stray_loads(step, count, fault):
    with pytest.raises(Exception, match=fault):
        _stray_kernel[(1,)](torch.zeros(8)[:4], step, count)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kernel", "tensor"), [("plan_kernel", "codes"), ("tile_kernel", "k_cache"), ("tile_kernel", "scores")]
)
def test_the_watched_memory_sees_each_named_argument_of_a_real_launch(triton_run, kernel, tensor):
    """The kernel gets only the first half of one tensor, so it reads or writes past that."""

    def halved(launched, programs, arguments):
        if launched.fn.__name__ == kernel:
            arguments[tensor] = arguments[tensor].view(-1)[: arguments[tensor].numel() // 2]
        launcher.run(launched, programs, arguments)

    b = batch((300, 8), top_k=64)
    triton_run.blocks(b, path="tile")
    with launcher.launching_with(halved), pytest.raises(Exception, match="outside its tensor"):
        triton_run.blocks(b, path="tile")
