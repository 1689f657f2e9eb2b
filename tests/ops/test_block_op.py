"""The contract of `block_sparse_attention`, on every backend."""

import pytest
import torch

from tests.support import batch, every_other, indices
from triton_qsa import block_sparse_attention


@pytest.mark.parametrize("tail", [0, 1, 2, 3])
def test_causal_tail(run, tail):
    b = batch((99 + tail, 1))
    assert (b.positions[0] + 1) % 4 == tail
    run.both(b, path="tile")
    run.both(batch((99 + tail, 3), top_k=20), path="tile")


def test_the_first_rows_of_a_request(run):
    b = batch((0, 12))
    out, _ = run.both(b, path="tile")
    assert torch.equal(out[0, 0], b.v_cache[b.page_table[0, 0], 0, 0])


def test_tiles_that_span_requests(run):
    run.both(batch((300, 9), (5, 7), (0, 1), (130, 12), (77, 3), heads=(8, 1)), path="tile")


def test_requests_in_any_order(run):
    b = batch((100, 6), (70, 6))
    order = torch.randperm(12)
    run.both(
        b._replace(**{name: getattr(b, name)[order] for name in ("q", "block_indices", *b._fields[5:])}), path="tile"
    )


def test_two_requests_that_share_a_prefix(run):
    b = batch((128, 5), (128, 5))
    b.page_table[1, :2] = b.page_table[0, :2]
    run.both(b, path="tile")


def test_decode_and_drafts(run):
    run.both(batch((100, 1), (200, 1), (300, 4), (2, 1), (60, 4)), path="tile")


def test_blocks_that_are_negative_or_incomplete_are_ignored(run):
    b = batch((37, 3), top_k=6)
    blocks = indices([[9, 2, -1, 10, 5, 2**31 - 1], [-7, 2, 9, 5, 2**30, 0], [2, 9, 5, 10, -(2**31), 0]])
    run.blocks(b._replace(block_indices=blocks), path="tile")
    run.blocks(b._replace(block_indices=blocks.long() + 2**32 * (blocks == 2)), path="tile")


def test_the_last_position_within_the_limit(run):
    run.blocks(batch((40, 1))._replace(positions=indices([2**30 - 1])), path="row")


@pytest.mark.parametrize("position", [2**30, 2**30 + 3, 2**31 - 1, 2**62 - 1])
@pytest.mark.parametrize("block", [0, -1])
def test_a_position_past_the_limit_is_nan_even_with_no_tail(run, position, block):
    b = batch((40, 1))._replace(block_indices=indices([[block]]), positions=indices([position], torch.int64))
    assert run.blocks(b, path="row").isnan().all()


def test_a_block_twice_counts_twice(run):
    b = batch((40, 3))
    b.block_indices[1, 0] = b.block_indices[1, 5]
    run.both(b, path="trt")


def test_no_blocks_leaves_the_tail(run):
    b = batch((40, 4))
    run.blocks(b._replace(block_indices=b.block_indices[:, :0]), path="tttr")


def test_empty_rows_after_others_in_one_program(run, cores):
    cores(1)
    b = batch((0, 4))._replace(block_indices=indices([[-1]] * 4), positions=indices([3, 0, 3, 3]))
    run.blocks(b, path="rtrr")


def test_no_rows(run):
    b = batch((40, 1))
    run.blocks(b._replace(**{name: getattr(b, name)[:0] for name in ("q", "block_indices", *b._fields[5:])}), path=None)


def test_padding_rows_are_zero(run):
    b = batch((40, 5))
    b.request_ids[1] = -1
    b.positions[3] = -3
    b.q[1] = torch.nan
    run.blocks(b, path="trtrt")


def test_an_empty_page_table(run):
    b = batch((40, 2))
    out = run.blocks(b._replace(page_table=b.page_table[:0], request_ids=indices([-1, 0])), path="row")
    assert out[1].isnan().all()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("top_k", [15, 40], ids=["merged", "whole"])
@pytest.mark.parametrize("page", [-1, 3], ids=["negative is padding", "past the pool is NaN"])
def test_a_bad_page_among_the_blocks(run, rows, top_k, page):
    b = batch((130, rows), top_k=top_k)
    b.page_table[0, 1] = page
    assert (run.blocks(b, path="row" if page > 0 else "tile").isnan() == (page > 0)).all()


@pytest.mark.parametrize(
    ("name", "at", "value", "path"),
    [
        ("page_table", (1, 0), 2, "tttr"),
        ("page_table", (1, 0), 2**31 - 1, "tttr"),
        ("request_ids", 3, 2, "tttr"),
        ("positions", 3, 64, "tttr"),
        ("positions", 3, 2**40, "tttr"),
    ],
)
def test_a_page_out_of_reach_spoils_its_row_alone(run, name, at, value, path):
    b = batch((40, 3), (40, 1))
    getattr(b, name)[at] = value
    out = run.blocks(b, path=path)
    assert out[3].isnan().all()
    assert out[:3].isfinite().all()
    with pytest.raises(ValueError, match="row 3 needs a page that is outside page_table or past the cache's 2 pages"):
        block_sparse_attention(*b, backend=run.backend, validate=True)


@pytest.mark.parametrize("page_size", [1, 4, 6, 12, 16, 48, 192])
def test_page_sizes(run, page_size):
    b = batch((500, 4), top_k=64, page_size=page_size)
    run.blocks(b._replace(v_cache=every_other(b.v_cache, 0)), path="row" if page_size % 4 else "tile")


def test_a_page_table_wider_than_one_look_up(run):
    b = batch((9000, 3), page_size=4)
    b.block_indices[:] = indices([0, 1023, 1024, 1025, 2047, 2048, 2200, 7])
    run.blocks(b, path="tile")


@pytest.mark.parametrize("block_size", [1, 3, 8, 128])
def test_other_block_sizes(run, block_size):
    b = batch((300, 2))
    run.blocks(b._replace(block_indices=indices([[1, 0], [2, 1]])), block_size=block_size, path="row")


@pytest.mark.parametrize("prefix", [600, 900], ids=["pages in place", "gathered"])
def test_the_bits_do_not_depend_on_where_the_pages_lie(run, prefix):
    b = batch((prefix, 5), top_k=100)
    place = torch.randperm(len(b.k_cache) + 3)[: len(b.k_cache)].to(b.q.device)
    k, v = (x.new_full((len(x) + 3, *x.shape[1:]), torch.nan).index_copy_(0, place, x) for x in b[1:3])
    moved = b._replace(k_cache=k, v_cache=v, page_table=place[b.page_table])
    assert torch.equal(run.blocks(moved, path="tile"), run.blocks(b, path="tile"))
