"""The plan against Python's sets."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from tests.support import batch
from triton_qsa import block_sparse_attention, sparse_attention


@pytest.fixture
def plan(monkeypatch):
    """Runs the planning kernels alone, and keeps the union kernel's arguments."""
    arguments = {}
    launcher = KernelInterface.__getitem__

    def planning_only(kernel, grid):
        def run(*args, **kwargs):
            if kernel.fn.__name__ == "union_kernel":
                arguments.update(zip(kernel.arg_names, args, strict=False))
            if kernel.fn.__name__ not in ("tile_kernel", "row_kernel"):
                launcher(kernel, grid)(*args, **kwargs)

        return run

    monkeypatch.setattr(KernelInterface, "__getitem__", planning_only)
    return arguments


@pytest.mark.parametrize("heads", [(12, 1), (8, 1), (6, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("op", ["blocks", "slots"])
def test_lists_each_block_once_with_the_rows_that_chose_it(plan, heads, op):
    b = batch((9000, 45), (2000, 25), heads=heads, top_k=512)
    slots = b.as_slots()[3]
    if op == "blocks":
        block_sparse_attention(*b, backend="triton")
    else:
        sparse_attention(*b[:3], slots, backend="triton")

    last_slots = torch.nn.functional.pad(slots, (0, 1), value=-1).unflatten(1, (-1, 4)).amax(2)
    for tile, rows in enumerate(last_slots.split(plan["tile_rows"])):
        expected = {}
        for row, entries in enumerate(rows.tolist()):
            for entry in set(entries) - {-1}:
                expected[entry] = expected.get(entry, 0) | 1 << row
        union = slice(tile * plan["capacity"], tile * plan["capacity"] + int(plan["lengths"][tile]))
        members = (plan["members"][union].long() & 0xFFFFFFFF).tolist()
        assert sorted(zip(plan["entries"][union].tolist(), members, strict=True)) == sorted(expected.items())


def test_abandons_a_union_that_saves_too_little(plan):
    b = batch((200_000, 20), heads=(12, 1), top_k=512, shared=False)
    b.block_indices[10:] = b.block_indices[10]
    block_sparse_attention(*b, backend="triton")
    assert plan["lengths"].tolist() == [0, 512 + 7]
