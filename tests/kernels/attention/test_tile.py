import pytest
import torch

from tests.support import batch, indices, rising_scores, tensors
from triton_qsa import block_sparse_attention
from triton_qsa.backends.triton import record_paths
from triton_qsa.kernels.attention import tile


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rise", [3, 30, 300, -300])
def test_scores_that_change_along_the_union(triton_run, configure, cores, dtype, rise):
    """By `rise` in each of seven segments. A small rise keeps the references, and a large one overflows."""
    configure(segment=128)
    cores(1)
    triton_run.slots(*rising_scores(rise, dtype=dtype), path="tile")


def test_a_tile_that_is_left_out_between_two_that_are_not(triton_run, configure):
    configure(max_share=0.9)
    decode = [(50 + request, 1) for request in range(8)]
    triton_run.blocks(batch((90, 16), *decode, (70, 24), heads=(16, 1)), path="t" * 16 + "r" * 8 + "t" * 24)


@pytest.mark.parametrize(("prefix", "gathered"), [(1100, 1), (2500, 19)], ids=["short context", "long context"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_whole_pages_are_read_in_place(triton_run, memory, monkeypatch, prefix, gathered, heads_first):
    b = batch((prefix, 4), heads=(4, 2), top_k=150)
    if heads_first:
        b = b._replace(v_cache=b.v_cache.transpose(1, 2).contiguous().transpose(1, 2))
    triton_run.blocks(b, path="tile")
    if memory:
        steps = []
        monkeypatch.setattr(tile, "gather_step", lambda *args: steps.append(1))
        block_sparse_attention(*b, backend="triton")
        assert len(steps) == gathered * 4  # K and V, of two heads.


@pytest.mark.parametrize("count", [3, 7, 20])
@pytest.mark.parametrize("heads", [(24, 2), (40, 1)], ids=str)
def test_unions_split_over_cores(triton_run, cores, count, heads):
    cores(count)
    b = batch((3000, 2), (40, 1), (5000, 1), (9, 1), heads=heads, top_k=200)
    b.request_ids[4] = -1
    triton_run.both(b, path="ttttr")


def test_a_last_split_that_is_shorter_than_the_others(triton_run, configure):
    configure(segment=128)
    triton_run.both(batch((3000, 1), top_k=150), path="tile")


@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_garbage_in_one_split_sends_the_rows_back(triton_run, cores, cache):
    cores(20)
    b = batch((3001, 2), top_k=300)
    theirs = int(next(block for block in b.block_indices[1] if block not in b.block_indices[0])) * 4
    getattr(b, cache)[b.page_table[0, theirs // 64], theirs % 64] = torch.nan
    with record_paths() as paths:
        out = block_sparse_attention(*b, backend="triton")
    assert (paths[0].any(), out[0].isfinite().all(), out[1].isnan().any()) == (False, True, True)


@pytest.mark.parametrize("core_count", [1, 20], ids=["whole", "split"])
@pytest.mark.parametrize("prefix", [700, 3001], ids=["in place", "gathered"])
def test_nan_past_a_requests_last_token_stays_on_the_tile_path(triton_run, cores, prefix, core_count):
    cores(core_count)
    b = batch((prefix, 5), top_k=200)
    page, end = b.page_table[0, -1], (prefix + 5) % 64
    b.k_cache[page, end:] = b.v_cache[page, end:] = torch.nan
    triton_run.both(b, path="tile")


@pytest.mark.parametrize("prefix", [4000, 9000], ids=["in place", "gathered"])
@pytest.mark.parametrize("missing", [slice(1, 2), slice(0, -2), slice(-2, None)], ids=str)
def test_negative_pages_stay_on_the_tile_path(triton_run, prefix, missing):
    b = batch((prefix + 200, 6), top_k=1024 if prefix == 4000 else 512)
    b.k_cache[b.page_table[0, missing].long()] = torch.nan
    b.page_table[0, missing] = -1
    triton_run.blocks(b, path="tile")


@pytest.mark.parametrize("staged", [True, pytest.param(False, marks=pytest.mark.not_ascend)])
def test_a_row_that_no_split_served_is_not_done_at_any_scale(triton_run, configure, cores, staged):
    cores(20)
    configure(staged=staged, segment=512 if staged else 128)
    q, k, v = tensors(1, 1024)
    triton_run.slots(q * 1e-9, k, v, indices(torch.randperm(1024)[None]), 3e8, path="row")


@pytest.mark.parametrize("staged", [True, pytest.param(False, marks=pytest.mark.not_ascend)])
def test_splits_keep_the_count_of_equal_scores_however_large(triton_run, configure, cores, staged):
    """Were a split's sum folded into an LSE, fp32 would lose it beside such a maximum."""
    cores(20)
    configure(staged=staged, segment=128)
    q, k, v = tensors(1, 132)
    triton_run.slots(q.sign() * 2.0**30, k[:1].sign().expand_as(k), v, indices(torch.arange(132)[None]), path="tile")
