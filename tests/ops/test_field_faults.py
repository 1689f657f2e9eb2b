"""Kinds of fault that users of other sparse attention kernels have reported.

Those that concern launching and compiling are in kernels/attention/test_launch.py and lowered/test_warmup.py.
"""

import math

import pytest
import torch

from tests.support import DEVICE, batch, indices, tensors
from triton_qsa import block_sparse_attention, merge_attention, sparse_attention
from triton_qsa.bench.workloads import Batch
from triton_qsa.core.attention import reference


@pytest.mark.parametrize(("slot", "heads", "dim"), [(4_194_304, (24, 2), 256), (40_000_000, (6, 1), 64)])
def test_offsets_do_not_wrap_at_32_bits(run, slot, heads, dim):
    q, page, _ = tensors(3, 64, heads, dim)
    pool = torch.empty(slot // 64 + 1, *page.shape, dtype=q.dtype, device=DEVICE)  # One page of it is ever touched.
    pool[-1] = page
    run.slots(q[:1], pool, pool, indices([[slot]]), path="tile")
    b = Batch(q, pool, pool, indices([[0, 1]] * 3), indices([[slot // 64]]), indices([0] * 3), indices([9, 10, 11]))
    run.both(b, path="tile")


def test_unwritten_memory_is_never_weighed(run):
    q, k, v = tensors(2, 64)
    for cache in (k, v):
        cache[:8] = cache[13:] = torch.nan
    run.slots(q, k, v, indices([[8, 9, 10, 11, 12]] * 2), path="tile")  # The rest of the tail's block is NaN.
    run.slots(q, k, v, indices([[8, 9, 10, 11, -1]] * 2), path="tile")


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf, 3e38, -3e38])
@pytest.mark.parametrize("cache", [0, 1], ids=["K", "V"])
def test_a_neighbours_garbage_stays_out(run, garbage, cache):
    q, *caches = tensors(3, 16)
    caches[cache][9] = garbage
    slots = indices([[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 0, 1, 2, 3]])
    out = sparse_attention(q, *caches, slots, backend=run.backend)
    expected = run.slots(q[::2], *caches, slots[::2], path="tile")
    torch.testing.assert_close(out[::2], expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("query", [1.0, 1.5])
def test_a_huge_masked_score_stays_out(run, query):
    q, k, v = tensors(3, 16)
    q[:, :, 0], k[9] = query, 0
    k[9, 0, 0] = 2.0**126
    slots = [[0, 1, 2, 3, -1, -1, -1, -1]] * 2 + [[0, 1, 2, 3, 8, -1, -1, -1]]
    run.slots(q, k, v, indices(slots), path="tile")


def test_padding_is_not_slot_zero(run):
    q, k, v = tensors(1, 4)
    k[0] = v[0] = torch.nan
    assert torch.equal(run.slots(q, k, v, indices([[1, -1, -1]]), path="row")[0, 0], v[1, 0])


def test_padding_does_not_turn_a_selected_inf_into_nan(run):
    q, k, v = tensors(1, 16)
    v[9] = torch.inf
    out = sparse_attention(q, k, v, indices([[3, 9, -1]]), backend=run.backend)
    assert (out.isnan() if run.backend == "cann" else out.isposinf()).all()  # CANN's scores multiply V by zero.


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("key", "scale"), [(torch.inf, 1.0), (3e38, 1.0), (1e20, 1e20)], ids=["Inf", "sum", "scale"])
def test_a_score_that_overflows_is_nan_even_after_a_merge(run, sign, key, scale):
    """An LSE of either infinity would mark the row as empty."""
    q, k, v = tensors(2, 8)
    q[:], k[:4] = 1, sign * key
    slots = indices([[0, 1, 2, 3], [4, 5, 6, 7]])
    parts = [sparse_attention(q, k, v, own, scale, backend=run.backend, return_lse=True) for own in (slots, slots | 4)]
    for result in (*parts[0], *merge_attention(*zip(*parts, strict=True))):
        assert (result[0].isnan().all(), result[1].isfinite().all()) == (True, True)


@pytest.mark.parametrize("core_count", [1, 8], ids=["whole", "split"])
@pytest.mark.parametrize(("score", "place"), [(17.5, 0), (20, 0), (20, 1000)])
def test_fp16_keeps_small_weights(run, cores, core_count, score, place):
    if run.backend == "cann":
        pytest.skip("how the op rounds its weights is its own")
    cores(core_count)
    q, k, v = (x.zero_() for x in tensors(1, 2048, (1, 1), dtype=torch.float16))
    q[0, 0, 0], k[place, 0, 0], v[:] = 1, score, 1000
    v[place] = 0
    out = run.slots(q, k, v, indices(torch.arange(2048)[None]), 1.0, path="tile")
    assert out[0, 0, 0].item() == pytest.approx(1000 / (1 + math.exp(score) / 2047), rel=0.002)


def test_the_absolute_tolerance_scales_with_v(run):
    q, k, v = tensors(2, 64)
    slots = torch.arange(64).repeat(2, 1)
    out = sparse_attention(q, k, v * 1024, indices(slots), backend=run.backend)
    assert not reference.mismatch([out / 1024], reference.attention(q, k, v, slots.tolist()))


def test_masked_lanes_stay_inside_the_pool(run):
    run.slots(*tensors(1, 1), indices([[0, -1, -1]]), path="row")  # The `memory` fixture checks each address.


def test_an_empty_row_is_zero(run):
    run.slots(*tensors(2, 4), indices([[0, 1, 2, 3], [-1] * 4]), path="tr")


def test_a_leading_run_of_padding(run):
    run.slots(*tensors(1, 8), indices([[-1] * 128 + [4, 5, 6, 7]]), path="tile")


def test_a_row_that_has_nothing_in_the_first_segments(run):
    slots = torch.arange(1200).repeat(3, 1)
    slots[2, :1100] = -1
    run.slots(*tensors(3, 1200), indices(slots), path="tile")


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_prefix_that_is_no_multiple_of_four(run, rows):
    run.both(batch((5, rows)), path="tile")


def test_an_fp8_cache_is_refused(run):
    q, k, _ = tensors(1, 4)
    fp8 = torch.empty(k.shape, dtype=torch.float8_e4m3fn, device=DEVICE)
    with pytest.raises(TypeError, match=r"k_cache must be torch\.bfloat16, but is torch\.float8_e4m3fn"):
        sparse_attention(q, fp8, fp8, indices([[0]]), backend=run.backend)


def test_logical_pages_are_not_physical_ones(run):
    b = batch((100, 4), top_k=32)
    straight = run.blocks(b._replace(page_table=indices([[0, 1]])), path="tile")
    assert not torch.equal(run.blocks(b._replace(page_table=indices([[1, 0]])), path="tile"), straight)


@pytest.mark.sweep
def test_six_live_rows_in_a_padded_buffer(run):
    if run.only_rows or run.fused:
        pytest.skip("the padding rows take the row path anyway")
    b = batch((40, 6))
    live = run.blocks(b, path="tile")
    q, blocks, requests, positions = (
        torch.cat([x, x.new_full((2042, *x.shape[1:]), fill)])
        for x, fill in ((b.q, torch.nan), (b.block_indices, 3), (b.request_ids, -1), (b.positions, 2047))
    )
    out = block_sparse_attention(q, *b[1:3], blocks, b.page_table, requests, positions, backend=run.backend)
    torch.testing.assert_close(out[:6], live, atol=0.01, rtol=0.01)
    assert not out[6:].any()


@pytest.mark.interpreter
def test_rows_of_padding_cost_no_attention(triton_run, memory):
    memory.log = []
    q, k, v = tensors(2, 4)
    triton_run.slots(q, k, v, indices(torch.full((2, 2051), -1)), path="row")
    assert not any(k.data_ptr() in addresses for _, addresses in memory.log)
