"""Random calls of the attention ops, on every backend, against the reference. The workspace starts as NaN."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.properties.strategies import draw_edits, draw_indices, draw_selection, draw_tensors, outliers, seeds, shares
from triton_qsa import block_sparse_attention, merge_attention, sparse_attention
from triton_qsa.backends.triton import forcing, record_paths
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.config import default_config


@contextmanager
def draw_launch(draw, run, cores, q, k):
    """The cores, and a configuration that a table may hold. Hypothesis' statistics show the paths taken."""
    cores(draw(st.sampled_from([1, 2, 3, 20])))
    config = default_config(q.shape[1] // k.shape[-2], "cuda" if run.fused else "npu")
    config = replace(
        config,
        queries=0 if run.only_rows else draw(st.just(config.queries) | st.integers(1, config.queries)),
        segment=draw(st.sampled_from([config.segment, 128] + [256, 1024] * config.staged)),
        max_share=draw(st.sampled_from([1.0] * 5 + [0.5])),
        max_context=draw(st.sampled_from([8.0, 2.0, 0.0])),
    )
    with forcing(config), record_paths() as paths:
        yield
    for tiled in paths:
        event("tile path" if tiled.all() else "both paths" if tiled.any() else "row path")


def draw_slots(draw):
    """Slots that are whole blocks, or have been disturbed. Then the pool's pages and page size."""
    page_size = draw(st.sampled_from([4, 64]))
    selection, pages = draw_selection(draw, page_size, 4)
    rows = reference.expand_blocks(*selection, page_size)
    width = max(map(len, rows)) + draw(st.integers(0, 9))
    slots = torch.tensor([[max(min(s, 2**62), -1) for s in row] + [-1] * (width - len(row)) for row in rows]).long()
    slots[torch.rand(slots.shape) < draw(shares) / 2] = -1
    disturbed = torch.rand(len(slots)) < draw(shares)
    slots[disturbed] = slots[disturbed][:, torch.randint(max(width, 1), (width,))]  # Any order, with repeats.
    slots = slots.roll(draw(st.sampled_from([0] * 6 + [4, 1])), 1)
    draw_edits(draw, slots, outliers(pages * page_size))
    return slots, draw(st.sampled_from([(pages, page_size), (pages * page_size, 1), (pages * 2, page_size // 2)]))


@given(seeds, st.data())
def test_the_block_op(run, cores, seed, data):
    torch.manual_seed(seed)
    page_size = data.draw(st.sampled_from([64] * 6 + [4, 16, 128] * 2 + [1, 6]))
    block_size = data.draw(st.sampled_from([4] * 20 + [1, 3, 8]))
    selection, pages = draw_selection(data.draw, page_size, block_size)
    selection = [draw_indices(data.draw, x) for x in selection]
    slots = reference.expand_blocks(*selection, page_size, block_size)
    q, k, v, scale = draw_tensors(data.draw, len(slots), pages, page_size, slots)
    with draw_launch(data.draw, run, cores, q, k):
        options = {"block_size": block_size, "backend": run.backend, "return_lse": True}
        result = block_sparse_attention(q, k, v, *selection, scale, **options)
    assert reference.mismatch(result, reference.attention(q, k, v, slots, scale)) is None


@given(seeds, st.data())
def test_the_token_op(run, cores, seed, data):
    torch.manual_seed(seed)
    slots, pool = draw_slots(data.draw)
    slots = draw_indices(data.draw, slots)
    q, k, v, scale = draw_tensors(data.draw, len(slots), *pool, slots.tolist())
    with draw_launch(data.draw, run, cores, q, k):
        result = sparse_attention(q, k.squeeze(1), v.squeeze(1), slots, scale, backend=run.backend, return_lse=True)
    assert reference.mismatch(result, reference.attention(q, k, v, slots.tolist(), scale)) is None


@pytest.mark.no_kernel
@given(seeds, st.integers(1, 4), st.data())
def test_merged_parts_give_the_whole(seed, count, data):
    torch.manual_seed(seed)
    slots, pool = draw_slots(data.draw)
    q, k, v, scale = draw_tensors(data.draw, len(slots), *pool, slots.tolist())
    q = q.sign()  # An LSE in fp32 can't hold the count of equal scores beside a very large one.
    owner = torch.randint(count, slots.shape)
    parts = [
        sparse_attention(q, k, v, slots.where(owner == part, -1).to(q.device), scale, backend="torch", return_lse=True)
        for part in range(count)
    ]
    merged = merge_attention(*zip(*parts, strict=True))
    assert reference.mismatch(merged, reference.attention(q, k, v, slots.tolist(), scale)) is None
