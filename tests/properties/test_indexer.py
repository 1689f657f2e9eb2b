"""Random calls of the indexer, on every backend, against the oracle. Every score is exact, and ties are many."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.strategies import LAYOUTS, dims, draw_edits, draw_indices, floats, layouts, outliers, seeds, sizes
from tests.support import DEVICE
from triton_qsa import select_blocks, select_paged_blocks
from triton_qsa.core.indexer import reference

row_counts = st.sampled_from([1, 2, 3, 7, 19])
top_ks = sizes(40) | sizes(600) | st.sampled_from([1025, 2048])


def draw_tensors(draw, rows, *keys):
    heads, dim, dtype = draw(st.sampled_from([4, 4, 1, 3, 16, 33])), draw(dims), draw(floats)
    spread = draw(st.sampled_from([3, 0.3]))
    q, k = (torch.randn(rows, heads, dim) * spread).round(), (torch.randn(*keys, 1, dim) * spread).round()
    if draw(st.booleans()):  # Scores that rise along the keys raise a row's floor again and again.
        q[..., 0] = 8
        k[..., 0, 0] = torch.linspace(-100, 250, k[..., 0, 0].numel()).round().view(keys)
    if dtype == torch.bfloat16:
        q *= 2.0 ** draw(st.sampled_from([0, 0, 100, -100]))
    k[torch.rand(keys) < draw(st.sampled_from([0, 0, 0.01, 0.95]))] = torch.nan
    return [LAYOUTS[draw(layouts)](x.to(DEVICE, dtype)) for x in (q, k)]


@given(seeds, row_counts, sizes(7000), top_ks, st.data())
def test_packed_keys(selector, seed, rows, keys, top_k, data):
    torch.manual_seed(seed)
    ranges = torch.randint(keys + 1, (2, rows)).sort(0).values
    if data.draw(st.booleans()):  # As in prefill.
        ranges = torch.stack([ranges[0, :1].expand(rows) // 8, keys - torch.arange(rows) // 4])
    draw_edits(data.draw, ranges, outliers(keys))
    starts, ends = (draw_indices(data.draw, x) for x in ranges)
    q, k = draw_tensors(data.draw, rows, keys)
    out = select_blocks(q, k, starts, ends, top_k, backend=selector)
    assert out.tolist() == reference.select(q, k, starts.tolist(), ends.tolist(), top_k)


@given(seeds, row_counts, st.integers(1, 4), sizes(2600), st.sampled_from([16, 48, 64]), top_ks, st.data())
def test_paged_keys(selector, seed, rows, requests, keys, page_size, top_k, data):
    torch.manual_seed(seed)
    width = keys // page_size + 1
    pages, room = requests * width, width * page_size
    table, ids = torch.randperm(pages).view(requests, width), torch.randint(requests, (rows,)).sort().values
    lengths = (torch.randint(keys + 1, (requests,))[ids] + torch.randint(3, (rows,))).contiguous()
    for x, limit in (table, pages), (ids, requests), (lengths, room):
        draw_edits(data.draw, x, outliers(limit))
    table, ids, lengths = (draw_indices(data.draw, x) for x in (table, ids, lengths))
    q, cache = draw_tensors(data.draw, rows, pages, page_size)
    out = select_paged_blocks(q, cache, table, ids, lengths, top_k, backend=selector)
    assert out.tolist() == reference.select_paged(q, cache, table, ids.tolist(), lengths.tolist(), top_k)
