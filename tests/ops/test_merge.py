import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import batch
from triton_qsa import merge_attention, sparse_attention
from triton_qsa.core.attention import reference


def parts_of(count, scale=None):
    *tensors, slots = batch((100, 3), (0, 2)).as_slots()
    slots[1] = -1
    shares = (slots.where(slots // 4 % count == part, -1) for part in range(count))
    parts = [sparse_attention(*tensors, share, scale, backend="torch", return_lse=True) for share in shares]
    return *map(list, zip(*parts, strict=True)), reference.attention(*tensors, slots.tolist(), scale)


@pytest.mark.parametrize(("count", "scale"), [(1, None), (2, None), (5, None), (3, 50.0)])
def test_parts_give_the_whole(count, scale):
    outputs, lses, expected = parts_of(count, scale)
    out, lse = merge_attention(outputs, lses)
    assert not reference.mismatch((out, lse), expected)
    assert (out.dtype, lse.dtype, bool(out[1].any())) == (torch.bfloat16, torch.float32, False)
    assert torch.equal(merge_attention(torch.stack(outputs), torch.stack(lses))[0], out)


def test_an_empty_part_may_hold_anything_and_a_faulty_one_spreads():
    outputs, lses, expected = parts_of(2)
    for output, lse in zip(outputs, lses, strict=True):
        output[lse.isneginf()] = torch.nan
    assert not reference.mismatch(merge_attention(outputs, lses), expected)
    lses[0][0] = torch.nan
    assert [x.isnan().flatten(1).all(1).tolist() for x in merge_attention(outputs, lses)] == [[1, 0, 0, 0, 0]] * 2


@pytest.mark.parametrize("empty", [torch.inf, -torch.inf])
def test_either_infinity_marks_an_empty_part(empty):
    outputs = torch.ones(3, 1, 4), torch.full((3, 1, 4), torch.nan)
    lses = torch.tensor([[0.5], [torch.inf], [torch.nan]]), torch.full((3, 1), empty)
    out, lse = merge_attention(outputs, lses)
    torch.testing.assert_close(out[:, 0, 0], torch.tensor([1, 0, torch.nan]), equal_nan=True)
    torch.testing.assert_close(lse[:, 0], torch.tensor([0.5, -torch.inf, torch.nan]), equal_nan=True)


def test_equal_parts_with_huge_scores_are_averaged():
    one, lse = torch.ones(1, 1, 4), torch.full((1, 1), 1e9)
    assert merge_attention([one, 3 * one], [lse, lse])[0].tolist() == [[[2] * 4]]


def test_compiles_to_one_graph():
    outputs, lses, expected = parts_of(2)
    assert not reference.mismatch(
        torch.compile(merge_attention, fullgraph=True, backend="eager")(outputs, lses), expected
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda o, s: (o, s[:1]), ValueError, "equally long and not empty, but have 2 and 1"),
        (lambda o, s: ([], []), ValueError, "not empty"),
        (
            lambda o, s: ([o[0], o[1][:1]], s),
            ValueError,
            r"outputs\[1\] must be \[5, 6, 64\] on .*, but is \[1, 6, 64\]",
        ),
        (lambda o, s: ([o[0], o[1].half()], s), TypeError, r"outputs\[1\] must be torch.bfloat16"),
        (lambda o, s: (o, [s[0], s[1].T]), ValueError, r"lses\[1\] must be \[5, 6\]"),
        (lambda o, s: (o, [s[0].to("meta"), s[1]]), ValueError, r"lses\[0\] .* on meta"),
    ],
)
def test_bad_parts_are_named(change, error, message):
    with pytest.raises(error, match=message):
        merge_attention(*change(*parts_of(2)[:2]))


@pytest.mark.no_kernel
def test_two_processes_with_half_the_pages_each_give_the_single_result(tmp_path):
    command = [sys.executable, "-m", "tests.ops.context_parallel_rank", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment, cwd=Path(__file__).parents[2]) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in "01"]
    for result in results:
        for merged in result["merged"]:
            assert not reference.mismatch(merged, tuple(x.double() for x in result["single"]))
    only_on_one = results[0]["empty"] ^ results[1]["empty"]
    assert (only_on_one.sum() >= 3, (results[0]["empty"] & results[1]["empty"]).sum()) == (True, 1)
