import pytest
import torch
import triton
import triton.language as tl

from tests.support import indices
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.indexing import divide


@triton.jit(do_not_specialize=["divisor"])
def quotients(out, x, divisor):
    tl.store(out + tl.arange(0, 512), divide(tl.load(x + tl.arange(0, 512)), divisor))


@pytest.mark.parametrize("divisor", [1, 3, 12, 64, 1000, 2**24 + 1, 2**29 - 1, 2**30 - 1, 2**30])
def test_divide_is_exact_on_both_sides_of_every_multiple(divisor):
    multiples = torch.randint(2**30, (170,)) // divisor * divisor
    x = indices(torch.cat([multiples - 1, multiples, multiples + 1, torch.tensor([0, 2**30 + 64])]).clamp(min=0))
    out = torch.empty_like(x)
    with target.launching_on(x.device):
        quotients[(1,)](out, x, divisor)
    assert torch.equal(out, x // divisor)
