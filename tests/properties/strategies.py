"""Random calls. Hypothesis draws their sizes and what is odd about them, and a drawn seed fills in the rest."""

import torch
from hypothesis import strategies as st

from tests.support import DEVICE, every_other

# Each takes a [..., heads, dim] tensor, and returns an equal one.
LAYOUTS = {
    "dense": lambda x: x,
    "half of the last axis": lambda x: torch.cat([x, x + torch.nan], -1)[..., : x.shape[-1]],
    "gaps in the first axis": lambda x: every_other(x, 0),
    "heads first": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),
    "odd rows": lambda x: torch.cat([x[..., :3] + torch.nan, x], -1)[..., 3:],
}

seeds = st.integers(0, 2**16)
layouts = st.sampled_from(list(LAYOUTS))
floats = st.sampled_from([torch.bfloat16, torch.bfloat16, torch.float16])
integers = st.sampled_from([torch.int32, torch.int32, torch.int64])
dims = st.sampled_from([64] * 6 + [128, 256])
shares = st.sampled_from([0, 0, 0, 0, 0.02, 0.3, 1])


def sizes(most):
    """Up to `most`, and often beside a power of two."""
    edges = sorted({2**bits + off for bits in range(most.bit_length()) for off in (-1, 0, 1)} & {*range(most + 1)})
    return st.sampled_from(edges) | st.integers(0, most)


def draw_indices(draw, values):
    """As a tensor of either dtype, and perhaps strided. What doesn't fit int32 is cut to its range."""
    dtype = draw(integers)
    x = (
        torch.as_tensor(values, dtype=torch.int64)
        .clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        .to(DEVICE, dtype)
    )
    return every_other(x, draw(st.integers(0, x.ndim - 1))) if draw(st.booleans()) else x


def draw_edits(draw, x, values):
    """Overwrites up to two elements."""
    if x.numel() and draw(st.booleans()):
        for place, value in draw(st.lists(st.tuples(st.integers(0, x.numel() - 1), values), max_size=2)):
            x.view(-1)[place] = value


def outliers(limit):
    """Indices, most of them just outside 0 to `limit`, or far outside."""
    far = [2**24 + 1, 2**30 - 1, 2**30, 2**31 - 1, 2**32, 2**32 + 1, 2**62, -(2**31), -(2**32), -(2**62)]
    return st.sampled_from([-1, 0, limit - 1, limit, limit + 1, -2, *far]) | st.integers(0, max(limit, 0))


def draw_tensors(draw, rows, pages, page_size, slots):
    """q, the caches and the scale, for rows that attend to these lists of slots."""
    kv_heads, group = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 2, 3, 6, 12, 16, 17, 40]))
    dim, dtype, scale = (
        draw(dims),
        draw(floats),
        draw(st.sampled_from([None] * 10 + [0.25, 2**-10] * 3 + [0.0, -0.125])),
    )
    q = torch.randn(rows, kv_heads * group, dim)
    k, v = torch.randn(2, pages * page_size, kv_heads, dim)
    if size := draw(st.sampled_from([0, 0, 0, 4, 12, 40])):  # Very large scores. They are exact, and many are equal.
        q, k = q.round() * 2.0 ** min(size, 12 if dtype == torch.float16 else size), k.round()
        k = k[torch.randint(min(draw(st.sampled_from([2, 30, 1000])), len(k)), (len(k),))]
        scale = 2.0**-4 if scale is None else scale

    spared = draw(st.sampled_from([None, None, rows, rows // 2]))  # The other rows may select NaN.
    if spared is not None:
        spoilt = torch.rand(len(k)) < draw(st.sampled_from([1, 0.01]))
        spoilt[[slot for row in slots[:spared] for slot in row if 0 <= slot < len(k)]] = False
        k[spoilt] = v[spoilt] = torch.nan
        if spared == rows:
            v[spoilt] = draw(st.sampled_from([torch.nan, torch.inf]))
    k, v = (x.unflatten(0, (pages, page_size)) for x in (k, v))
    return *(LAYOUTS[draw(layouts)](x.to(DEVICE, dtype)) for x in (q, k, v)), scale


def draw_selection(draw, page_size, block_size):
    """The block op's four index tensors, and the pages in the pool."""
    requests = draw(
        st.lists(
            st.tuples(st.sampled_from([90, 700]) | sizes(1300), st.sampled_from([1, 1, 2, 4, 9, 33])),
            min_size=1,
            max_size=3,
        )
    )
    top_k, overlap = draw(st.sampled_from([8, 40, 160]) | sizes(170)), draw(st.sampled_from([1, 0.9, 0.5, 0]))
    if sum(rows for _, rows in requests) < 10 and draw(st.integers(0, 5)) == 5:  # The wider sorts.
        requests, top_k = [(prefix * 4, rows) for prefix, rows in requests], draw(st.sampled_from([513, 1025]))
    width = -(-max(map(sum, requests)) // page_size)
    pages = len(requests) * width
    table = torch.randperm(pages).view(len(requests), width)
    ids = torch.tensor([request for request, (_, rows) in enumerate(requests) for _ in range(rows)])
    positions = torch.cat([prefix + torch.arange(rows) for prefix, rows in requests])

    candidates = max(width * page_size // block_size, top_k)
    scores = overlap * torch.rand(len(requests), candidates)[ids] + (1 - overlap) * torch.rand(len(ids), candidates)
    blocks = (scores - (torch.arange(candidates) >= (positions[:, None] + 1) // block_size) * 2).topk(top_k).indices
    blocks[torch.rand(blocks.shape) < draw(shares)] = -1
    if draw(st.booleans()):  # Then tiles mix the requests.
        order = torch.randperm(len(ids))
        blocks, ids, positions = blocks[order], ids[order], positions[order]
    for x, limit in (blocks, candidates), (table, pages), (ids, len(requests)), (positions, width * page_size):
        draw_edits(draw, x, outliers(limit))
    return [blocks, table, ids, positions], pages
