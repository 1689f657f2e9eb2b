"""The oracle against torch's own attention, and against numbers worked out by hand."""

import math
import sys

import torch

from triton_qsa.core.attention import reference


def test_agrees_with_scaled_dot_product_attention():
    q, k, v = (torch.randn(shape).double() for shape in ((5, 6, 8), (20, 2, 8), (20, 2, 8)))
    mask = torch.rand(5, 20) < 0.5
    out, lse = reference.attention(q, k, v, [row.nonzero().flatten().tolist() for row in mask])
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(0, 1))
    assert math.isclose(lse[0, 5], math.log(sum(math.exp(q[0, 5] @ key / 8**0.5) for key in k[mask[0], 1])))


def test_expands_blocks_then_the_tail():
    blocks, table = torch.tensor([[2, -1, 0, 3]] * 3), torch.tensor([[5, 3]])
    rows = reference.expand_blocks(blocks, table, torch.tensor([0, -1, 1]), torch.tensor([13, 13, 0]), page_size=8)
    assert rows == [[24, 25, 26, 27, 40, 41, 42, 43, 28, 29], [], [sys.maxsize]]


def test_each_gate_can_fail():
    out, lse = torch.ones(1, 1, 64).double(), torch.zeros(1, 1).double()
    assert reference.mismatch((out, lse), (out, lse)) is None
    assert "atol" in reference.mismatch((out * torch.nan, lse), (out, lse))
    assert "L2" in reference.mismatch((out * 1.01, lse), (out, lse))
    assert "LSE" in reference.mismatch((out, lse + 0.01), (out, lse))
