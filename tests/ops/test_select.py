"""The indexer against the oracle. Its inputs are small integers, so every score is exact and ties are many."""

import pytest
import torch

from tests.support import DEVICE, change, indices
from triton_qsa import select_blocks, select_paged_blocks, warmup_indexer
from triton_qsa.backends import triton
from triton_qsa.core import machine
from triton_qsa.core.indexer import reference
from triton_qsa.core.sizes import INDEXER_SHAPES


def integers(*shape, spread=3.0, dtype=torch.bfloat16):
    return (torch.randn(shape) * spread).round().to(DEVICE, dtype)


def check(backend, q, k, starts, ends, top_k, dtype=torch.int32):
    out = select_blocks(q, k, indices(starts, dtype), indices(ends, dtype), top_k, backend=backend)
    assert (out.dtype, out.device) == (torch.int32, q.device)
    assert out.tolist() == reference.select(q, k, starts, ends, top_k)
    return out


def with_scores(scores):
    """One query, and keys that get these scores from it. They may have 24 bits."""
    scores, k = torch.as_tensor(scores).float(), torch.zeros(len(scores), 1, 64)
    for part in range(3):
        k[:, 0, part] = (scores - k[:, 0].sum(1)).bfloat16()
    q = torch.zeros(1, 4, 64)
    q[0, 1, :3] = 1
    return q.to(DEVICE, torch.bfloat16), k.to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize(("heads", "dim"), [*INDEXER_SHAPES, (3, 64)])
def test_the_indexers_shapes(selector, heads, dim):
    check(selector, integers(5, heads, dim), integers(2500, 1, dim), [0] * 5, [2500, 2499, 2048, 513, 512], 512)


@pytest.mark.parametrize("top_k", [1, 7, 513, 2048])
def test_any_top_k(selector, top_k):
    q, k = integers(2, 4, 64, dtype=torch.float16), integers(7000, 1, 64, dtype=torch.float16)
    check(selector, q, k, [0, 100], [7000, 2200], top_k)


def test_the_default_configuration_over_three_segments():
    check("triton", integers(3, 4, 128), integers(20_000, 1, 128), [0, 0, 9000], [20_000, 8193, 19_000], 512)


def test_ranges_anywhere_in_tiles_that_mix_them(selector):
    starts, ends = torch.randint(0, 5000, (2, 37)).tolist()
    check(selector, integers(37, 4, 64), integers(5000, 1, 64), starts, ends, 24)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_empty_short_and_outlying_ranges(selector, dtype):
    huge = torch.iinfo(dtype).max
    ranges = (0, 0), (50, 40), (5, 6), (10, 26), (10, 27), (-1, 90), (70, huge), (huge, huge), (100, 105), (3, -huge)
    out = check(selector, integers(10, 4, 64), integers(100, 1, 64), *map(list, zip(*ranges, strict=True)), 16, dtype)
    assert (out >= 0).sum(1).tolist() == [0, 0, 1, 16, 16, 0, 16, 0, 0, 0]


@pytest.mark.parametrize(
    "scores",
    [
        pytest.param(torch.zeros(8320).index_fill(0, torch.arange(100) * 83 + 7, 2), id="100 positive, the rest zero"),
        pytest.param(torch.ones(513), id="513 equal"),
        pytest.param(-torch.ones(3000), id="all zero"),
        pytest.param(1 + torch.arange(5000) * 7 % 11 * 2.0**-23, id="a range of 11 floats"),
        pytest.param(torch.arange(9000), id="rising"),
        pytest.param(torch.arange(9000).flip(0), id="falling"),
        pytest.param(torch.arange(9000) // 700, id="rising in steps"),
        pytest.param(2.0 ** (torch.arange(3000) * 37 % 240 - 120), id="every exponent"),
        pytest.param(torch.cat([torch.arange(600) * 2.0**-100, torch.tensor([2.0**127])]), id="one far over the rest"),
    ],
)
def test_awkward_scores(selector, scores):
    check(selector, *with_scores(scores), [0], [len(scores)], 512)


def test_rising_scores_never_overfill_a_rows_list(selector, cores):
    cores(1)
    check(selector, *with_scores(torch.arange(10_240)), [0], [10_240], 500)


@pytest.mark.parametrize("share", [0.01, 0.9, 0.999, 1])
def test_a_nan_score_is_never_selected(selector, share):
    q, k = integers(4, 4, 64), integers(4500, 1, 64)
    k[torch.rand(4500) < share] = torch.nan
    q[1, 2, 0] = torch.nan
    out = check(selector, q, k, [0, 0, 2000, 7], [4500, 4500, 4400, 30], 32)
    assert (out[1].max(), out[3, :23].tolist()) == (-1, list(range(23)))


def test_infinite_scores_tie(selector):
    q, k = torch.ones(1, 4, 64, dtype=torch.bfloat16, device=DEVICE), integers(300, 1, 64)
    k[::10, 0, 0] = torch.inf
    assert check(selector, q, k, [0], [300], 8).tolist() == [list(range(0, 80, 10))]


def test_strided_arguments(selector):
    q, k = integers(3, 8, 128)[:, 2:6, :64], integers(600, 2, 128)[::2, 1:, 64:]
    bounds = indices([[0, 300], [20, 250], [1, 100]])
    expected = reference.select(q, k, *bounds.T.tolist(), 16)
    assert select_blocks(q, k, bounds[:, 0], bounds[:, 1], 16, backend=selector).tolist() == expected


@pytest.mark.parametrize(("rows", "keys", "top_k"), [(0, 9, 4), (2, 0, 4), (2, 9, 0)])
def test_nothing_to_do(selector, rows, keys, top_k):
    assert (
        check(selector, integers(rows, 4, 64), integers(keys, 1, 64), [0] * rows, [9] * rows, top_k).shape[1] == top_k
    )


@pytest.mark.parametrize(("page_size", "per_request"), [(16, 1), (16, 4), (48, 2), (64, 5)])
def test_the_paged_form(selector, page_size, per_request):
    width = 2400 // page_size
    cache, table = integers(3 * width, page_size, 1, 64), indices(torch.randperm(3 * width).view(3, width))
    requests = [request for request in (2, 0, 1) for _ in range(per_request)]
    lengths = [base + row for base in (2100, 10, 300) for row in range(per_request)]
    check_paged(selector, integers(len(requests), 4, 64), cache, table, requests, lengths, 24)


def check_paged(backend, q, cache, table, requests, lengths, top_k):
    out = select_paged_blocks(q, cache, table, indices(requests), indices(lengths), top_k, backend=backend).tolist()
    assert out == reference.select_paged(q, cache, table, requests, lengths, top_k)
    return out


def test_the_paged_forms_padding_and_outliers(selector):
    cache, table = integers(4, 16, 1, 64), indices([[2, -1, 99], [1, 3, 0]], torch.int64)
    check_paged(selector, integers(5, 4, 64), cache, table, [0, -1, 2, 1, 1], [48, 9, 9, 999, -3], 8)


@pytest.mark.parametrize(("missing", "nearest"), [(-1, 0), (4, 3), (2**40, 3)])
def test_a_page_outside_the_cache_does_not_score_as_another_requests(selector, missing, nearest):
    q, cache = integers(1, 4, 64).abs(), torch.zeros(4, 16, 1, 64).to(DEVICE, torch.bfloat16)
    cache[nearest], cache[2, :4] = 9, 1
    table, present = indices([[1, missing, 2]], torch.int64), [*range(16), *range(32, 48)]
    assert check_paged(selector, q, cache, table, [0], [48], 6) == [[0, 1, 32, 33, 34, 35]]
    for top_k in 40, 48:  # Too few keys are left; the range fits.
        assert check_paged(selector, q, cache, table, [0], [48], top_k) == [present + [-1] * (top_k - 32)]


@pytest.mark.parametrize("page_size", [16, 48, 2560])
def test_missing_pages_in_any_segment(selector, page_size):
    width = 5200 // page_size + 1
    cache, table = integers(2 * width, page_size, 1, 64), torch.randperm(2 * width).view(2, width)
    table[0, 1::3], table[1, ::2] = -1, 2 * width
    check_paged(selector, integers(4, 4, 64), cache, indices(table), [0, 0, 1, 1], [5200, 99, 5199, 100], 100)


def test_what_the_kernels_decline_goes_to_torch_or_raises():
    q, k = integers(1, 4, 64), integers(3000, 1, 64)
    check("auto", q, k, [0], [3000], 2049)
    for backend, top_k, reason in ("triton", 2049, "a top_k of up to 2048"), ("cann", 8, "it has attention only"):
        with pytest.raises(RuntimeError, match=reason):
            check(backend, q, k, [0], [3000], top_k)
    paged = q, k.view(250, 12, 1, 64), indices([range(250)]), indices([0]), indices([3000]), 8
    assert select_paged_blocks(*paged).tolist() == reference.select(q, k, [0], [3000], 8)
    with pytest.raises(RuntimeError, match="a page has 12 index keys"):
        select_paged_blocks(*paged, backend="triton")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index_q": torch.zeros(2, 4, 64)}, TypeError, "index_q must be torch.bfloat16 or torch.float16"),
        ({"index_k": torch.zeros(9, 1, 64).to(torch.float8_e4m3fn)}, TypeError, "index_k must be torch.bfloat16"),
        ({"index_k": torch.zeros(9, 64).bfloat16()}, ValueError, r"index_k must be \[keys, 1, dim\]"),
        ({"index_k": torch.zeros(9, 2, 64).bfloat16()}, ValueError, "index_k must have one head"),
        ({"row_ends": torch.zeros(3).int()}, ValueError, "row_ends must have q's 2 rows"),
        ({"top_k": -1}, ValueError, "top_k must not be negative"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"index_q": integers(2, 4, 64).cpu(), "index_k": integers(9, 1, 64).cpu()}
    with pytest.raises(error, match=message):
        select_blocks(**good | dict.fromkeys(("row_starts", "row_ends"), torch.zeros(2).int()) | change)


@pytest.mark.parametrize("top_k", [0, 8, 4000])
def test_warming_up_takes_any_top_k(monkeypatch, top_k):
    warmed = []
    monkeypatch.setattr(machine, "interpreting", lambda: False)
    monkeypatch.setattr(triton, "cores", lambda _: 2)
    monkeypatch.setitem(triton.BACKEND.ops, "indexer", lambda call, _: warmed.append(call.top_k))
    change(monkeypatch, "triton", limits=lambda _: None)
    warmup_indexer(4, 64, top_k=top_k, backend="triton")
    assert warmed == [8] * 4 * (top_k == 8)


def test_compiles_to_one_graph_and_takes_inputs_with_gradients():
    q, k, starts, ends = integers(3, 4, 64), integers(99, 1, 64), indices([0] * 3), indices([99] * 3)
    compiled = torch.compile(select_blocks, fullgraph=True, backend="aot_eager")
    assert compiled(q, k, starts, ends, 8).tolist() == reference.select(q, k, [0] * 3, [99] * 3, 8)
    assert torch.equal(select_blocks(q.requires_grad_(), k, starts, ends, 8), compiled(q.detach(), k, starts, ends, 8))
