"""The plan against Python's sets."""

import pytest
import torch

from tests.support import batch, indices
from triton_qsa import block_sparse_attention, sparse_attention
from triton_qsa.kernels.common import launcher


@pytest.fixture
def plan(triton_run):
    """Runs the plan's kernel alone, and keeps its arguments."""
    kept = {}

    def planning_only(kernel, programs, arguments):
        if kernel.fn.__name__ == "plan_kernel":
            kept.update(arguments)
            launcher.run(kernel, programs, arguments)

    with launcher.launching_with(planning_only):
        yield kept


def listed(plan, tile):
    """A tile's (slot, mask) pairs, less the entries that no row selects."""
    length = int(plan["lengths"][tile])
    pairs = zip(plan["entries"][tile, :length].tolist(), plan["members"][tile, :length].tolist(), strict=True)
    return sorted(pair for pair in pairs if pair[1])


def expected(slots):
    """Each whole block once, with the rows that chose it, and then each row's tail."""
    blocks, tails = {}, []
    for row, own in enumerate(slots.tolist()):
        for slot in own[3::4]:
            if slot >= 0:
                blocks[slot] = blocks.get(slot, 0) | 1 << row
        tails += [(max(own[-3:]), 1 << row)] * (max(own[-3:]) >= 0)
    return sorted([*blocks.items(), *tails])


@pytest.mark.parametrize("heads", [(12, 1), (8, 1), (6, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("op", ["blocks", "slots"])
def test_lists_each_block_once_with_the_rows_that_chose_it(plan, heads, op):
    b = batch((9000, 45), (70_000, 1), (2020, 60), (4000, 18), heads=heads, top_k=512)
    slots = b.as_slots()[3]
    if op == "blocks":
        block_sparse_attention(*b, backend="triton")
    else:
        sparse_attention(*b[:3], slots, backend="triton")
    for tile, rows in enumerate(slots.split(plan["tile_rows"])):
        assert listed(plan, tile) == expected(rows)


@pytest.mark.parametrize("top_k", [1000, 2048])
@pytest.mark.parametrize(("prefix", "rows"), [(7000, 6), (20_000, 6), (20_000, 1)])
@pytest.mark.parametrize("op", ["blocks", "slots"])
def test_wide_rows(plan, cores, top_k, prefix, rows, op):
    cores(1)
    b = batch((prefix, rows), *[(0, 1)] * 3, top_k=top_k)
    slots = b.as_slots()[3]
    if op == "blocks":
        block_sparse_attention(*b, backend="triton")
    else:
        sparse_attention(*b[:3], slots, backend="triton")
    assert listed(plan, 0) == expected(slots)


@pytest.mark.parametrize(
    ("requests", "page_size", "paged"),
    [
        ([(1000, 4)], 64, 251),
        ([(4090, 4)], 128, 1023),
        ([(4100, 10)], 64, 1027),
        ([(4100, 2)], 64, 0),
        ([(1000, 4)], 32, 0),
        ([(900, 2), (900, 3)], 64, 0),
    ],
    ids=["within the budget", "twice the budget", "two stretches", "two rows", "small pages", "two requests"],
)
def test_lists_a_short_context_whole(plan, cores, requests, page_size, paged):
    cores(1)
    block_sparse_attention(*batch(*requests, top_k=512, page_size=page_size), backend="triton")
    assert plan["paged"].tolist() == [paged]


@pytest.mark.parametrize(
    ("chosen", "paged", "length"),
    [((832, 831, 900), 1024, 2755), ((831, 1024, 0), 0, 1855), ((900, 0, 1), 1024, 1025), ((900,) * 3, 3072, 3072)],
    ids=str,
)
def test_lists_a_context_whole_as_far_as_it_is_dense(plan, cores, chosen, paged, length):
    """So many blocks are chosen in each stretch of 1,024. The last row repeats a block, so it is left out."""
    cores(1)
    b = batch((12_267, 21), top_k=512)
    b.positions[:] = 4 * 3072 - 1
    blocks = torch.cat([1024 * stretch + torch.randperm(1024)[:count] for stretch, count in enumerate(chosen)])
    b.block_indices[:] = indices(blocks[torch.arange(21 * 512) % len(blocks)]).view(21, 512)
    b.block_indices[20, :20] = 2000
    block_sparse_attention(*b, backend="triton")
    assert (plan["paged"].tolist(), plan["lengths"].tolist()) == ([paged], [length])
    assert listed(plan, 0) == expected(b.as_slots()[3][:20])


def test_abandons_a_union_that_saves_too_little(plan, configure):
    configure(max_share=0.9)
    b = batch((200_000, 20), heads=(12, 1), top_k=512, shared=False)
    b.block_indices[10:] = b.block_indices[10]
    block_sparse_attention(*b, backend="triton")
    assert plan["lengths"].tolist() == [0, 512 + 9]


def test_abandons_a_union_past_its_capacity(plan, cores):
    cores(1)
    block_sparse_attention(*batch((400_000, 10), heads=(12, 1), top_k=2048, shared=False), backend="triton")
    assert plan["lengths"].tolist() == [0]


@pytest.mark.parametrize(("spare", "length"), [(10, 12_800), (9, 0)])
def test_a_union_leaves_room_for_its_tails(plan, cores, spare, length):
    cores(1)
    b = batch((60_000, 10), heads=(12, 1), top_k=2048)
    b.positions[:] = 60_000
    b.block_indices[:] = -1
    b.block_indices[:, :1280] = indices(range(-spare, 12_800 - spare)).view(10, 1280)
    block_sparse_attention(*b, backend="triton")
    assert (plan["capacity"], plan["lengths"].tolist()) == (12_800, [length])
