"""The guard pages catch what would fault the device."""

import pytest
import torch
import triton
import triton.language as tl

from tests.standins.linalg.run import DeviceFault


@triton.jit
def gather_rows(out, pool, slots, count, CLAMP: tl.constexpr):
    lane, d = tl.arange(0, 16), tl.arange(0, 64)[None, :]
    slot = tl.load(slots + lane)
    valid = (slot >= 0) & (slot < count)
    at = tl.where(valid, slot, 0) if CLAMP else slot
    tl.store(out + lane[:, None] * 64 + d, tl.load(pool + at[:, None] * 64 + d, valid[:, None], 0.0))


@pytest.mark.parametrize("padding", [-1, 3], ids=["before the pool", "past it"])
def test_a_masked_lane_with_an_unclamped_address_faults(padding):
    """Triton's semantics allow it, and the interpreter gives the right result."""
    pool, out = torch.randn(3, 64), torch.empty(16, 64)
    slots = torch.tensor([2, padding] * 8, dtype=torch.int32)
    gather_rows[(1,)](out, pool, slots, 3, CLAMP=True)
    assert torch.equal(out, torch.stack([pool[2], torch.zeros(64)] * 8))
    with pytest.raises(DeviceFault, match="gather_rows: an access outside a tensor"):
        gather_rows[(1,)](out, pool, slots, 3, CLAMP=False)


@triton.jit
def copy_first(out, x, count):
    lane = tl.arange(0, 64)
    tl.store(out + lane, tl.load(x + lane, lane < count, 0.0))


def test_one_element_too_many_faults():
    out = torch.empty(64)
    copy_first[(1,)](out, torch.ones(10), 10)
    assert out.tolist() == [1] * 10 + [0] * 54
    for arguments in (out, torch.ones(10), 11), (out[:63], torch.ones(10), 10):
        with pytest.raises(DeviceFault, match="outside a tensor"):
            copy_first[(1,)](*arguments)
