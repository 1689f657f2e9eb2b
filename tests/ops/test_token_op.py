"""The contract of `sparse_attention`, on every backend."""

import pytest
import torch

from tests.support import batch, indices, tensors
from triton_qsa import sparse_attention


@pytest.mark.parametrize("width", [1, 63, 64, 65, 2051])
def test_unordered_slots(run, width):
    slots = torch.stack([torch.randperm(3000)[:width] for _ in range(2)]) * 2 + 1  # Odd, so that none starts a block.
    run.slots(*tensors(2, 6000), indices(slots), path="row")


def test_rows_too_wide_to_plan(run):
    slots = torch.full((2, 8200), -1)
    slots[:, -8:] = torch.arange(8)
    run.slots(*tensors(2, 8), indices(slots), path="row")


def test_padding_between_blocks_and_before_the_tail(run):
    slots = [[8, 9, 10, 11, -1, -5, -1, -1, 0, 1, 2, 3, 12, 13, -1], [-1] * 4 + [0, 1, 2, 3, 8, 9, 10, 11, 12, 13, 14]]
    run.slots(*tensors(2, 16), indices(slots), path="tile")


@pytest.mark.parametrize(
    "odd",
    [
        [0, 1, 2, 3, 0, 1, 2, 3, -1],
        [4, -1, -1, -1, 4, -1, -1, -1, 8],
        [0, -1, 2, 3, 4, 5, 6, 7, 8],
        [-1, 0, 1, 2, 4, 5, 6, 7, 8],
        [1, 2, 3, 4, 8, 9, 10, 11, -1],
        [0, 2, 1, 3, 4, 5, 6, 7, 8],
        [0, 1, 2, 2, 4, 5, 6, 7, 8],
        [0, 1, 2, 3, 4, 5, 6, 7, 9],
    ],
    ids=[
        "block twice",
        "partial block twice",
        "hole",
        "late start",
        "unaligned",
        "shuffled",
        "slot twice",
        "unaligned tail",
    ],
)
def test_a_row_without_clean_blocks_alone_leaves_the_tile(run, odd):
    clean = list(range(9))
    run.slots(*tensors(3, 16), indices([clean, odd, clean]), path="trt")


def test_a_partial_block_that_is_also_selected_whole_counts_twice(run):
    run.slots(*tensors(2, 8), indices([[4, 5, 6, 7, 4, 5]] * 2), path="tile")


def test_repeats_over_a_short_cache(run):
    run.slots(*tensors(1, 2), indices([[0] * 99 + [1] * 30]), path="row")


@pytest.mark.parametrize("padding", [0, 2], ids=["as the tail", "among the blocks"])
def test_a_pool_that_ends_inside_a_block(run, padding):
    slots = [[0, 1, 2, 3, -1, -1]] * 2 + [[0, 1, 2, 3, 4, 5]]
    run.slots(*tensors(3, 6), indices([row + [-1] * padding for row in slots]), path="ttr")


def test_a_tail_that_jumps_to_another_block(run):
    run.slots(*tensors(2, 16), indices([[0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 9]]), path="tr")


@pytest.mark.parametrize(("rows", "slots", "width"), [(0, 8, 4), (3, 8, 0), (0, 0, 0), (3, 0, 4)])
def test_nothing_to_attend_to(run, rows, slots, width):
    run.slots(*tensors(rows, slots), indices(torch.full((rows, width), -1)), path=None)


def test_any_slot_is_past_an_empty_pool(run):
    run.slots(*tensors(2, 0), indices([[-1, -1], [-1, 0]]), path=None)


@pytest.mark.parametrize(
    ("start", "dtype"), [(16, torch.int32), (2**31 - 4, torch.int32), (2**32, torch.int64), (2**63 - 4, torch.int64)]
)
def test_a_slot_past_the_cache_spoils_its_row_alone(run, start, dtype):
    slots = indices([[0, 1, 2, 3, 4, 5, 6, 7]] * 3, dtype)
    slots[1, 4:] = torch.arange(4) + start
    inputs = *tensors(3, 16), slots
    assert run.slots(*inputs, path="trt")[1].isnan().all()
    with pytest.raises(ValueError, match=f"row 1 of token_slots has slot {start}, past the cache's 16 slots"):
        sparse_attention(*inputs, backend=run.backend, validate=True)


def test_a_very_negative_slot_is_padding(run):
    run.slots(*tensors(2, 8), indices([[0, 1, 2, 3, -(2**32) + 4, -(2**63)]] * 2, torch.int64), path="tile")


def test_without_the_lse_and_with_validation_the_bits_are_the_same(run):
    inputs = batch((90, 5)).as_slots()
    assert torch.equal(sparse_attention(*inputs, backend=run.backend, validate=True), run.slots(*inputs, path="tile"))


def test_a_cache_rewritten_between_calls(run):
    q, k, v, slots = batch((90, 5)).as_slots()
    before = run.slots(q, k, v, slots, path="tile")
    k.normal_()
    v.normal_()
    assert not torch.equal(run.slots(q, k, v, slots, path="tile"), before)


def test_inputs_are_left_as_they_were(run):
    b = batch((90, 5))
    copies = [x.clone() for x in b]
    run.both(b, path="tile")
    assert all(torch.equal(x, copy) for x, copy in zip(b, copies, strict=True))


def test_autocast_changes_nothing(run):
    inputs = batch((90, 5), dtype=torch.float16).as_slots()
    expected = run.slots(*inputs, path="tile")
    if run.backend != "cann":  # Its stand-in computes with torch, which the real op doesn't.
        with torch.autocast(expected.device.type, torch.bfloat16):
            assert torch.equal(sparse_attention(*inputs, backend=run.backend), expected)
