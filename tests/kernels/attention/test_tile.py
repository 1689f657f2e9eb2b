import numpy as np
import pytest
import torch

from tests.support import batch, indices, tensors
from triton_qsa import block_sparse_attention
from triton_qsa.kernels.attention import tile


@pytest.mark.interpreter
def test_no_stage_touches_what_another_writes_in_the_same_beat(triton_run, memory, monkeypatch):
    """The interpreter runs a beat's stages in order, but Ascend's cores run them at once."""
    beats = []
    mark_queries = tile.mark_queries

    def start_program(*args):
        memory.log = []
        mark_queries(*args)

    def rendezvous():
        loads, stores = ([at for kind, at in memory.log if kind == wanted] for wanted in ("load", "store"))
        written = np.concatenate([np.zeros(0, np.uint64), *stores])
        assert len(np.unique(written)) == len(written)
        assert not np.isin(np.concatenate(loads), written).any()
        beats.append(len(written))
        memory.log = []

    monkeypatch.setattr(tile, "mark_queries", start_program)
    monkeypatch.setattr(tile, "rendezvous", rendezvous)
    triton_run.blocks(batch((2000, 20), (10, 20), (600, 10), heads=(12, 1), top_k=160), path="tile")
    assert len(beats) > 20


def test_a_tile_that_is_left_out_between_two_that_are_not(triton_run, configure):
    configure(max_share=0.9)
    decode = [(50 + request, 1) for request in range(8)]
    triton_run.blocks(batch((90, 16), *decode, (70, 24), heads=(16, 1)), path="t" * 16 + "r" * 8 + "t" * 24)


@pytest.mark.parametrize(("prefix", "gathered"), [(1100, 2), (1300, 19)], ids=["short context", "long context"])
@pytest.mark.parametrize("heads_first", [False, True])
def test_whole_pages_are_read_in_place(triton_run, memory, monkeypatch, prefix, gathered, heads_first):
    b = batch((prefix, 4), heads=(4, 2), top_k=150)
    if heads_first:
        b = b._replace(v_cache=b.v_cache.transpose(1, 2).contiguous().transpose(1, 2))
    triton_run.blocks(b, path="tile")
    if memory:
        steps = []
        monkeypatch.setattr(tile, "gather_blocks", lambda *args: steps.append(1))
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
    b = batch((3001, 1), top_k=300)
    getattr(b, cache)[b.page_table[0, 3003 // 64], 3003 % 64] = torch.nan  # Just past the tail.
    triton_run.blocks(b, path="row")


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
