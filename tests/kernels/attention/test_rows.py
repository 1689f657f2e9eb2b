import pytest
import torch

from tests.support import Runner, batch, indices, tensors
from triton_qsa import block_sparse_attention


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.not_ascend)], ids=["staged", "fused"])
def rows(request, configure):
    configure(queries=0, staged=request.param)
    return Runner("triton", only_rows=True)


@pytest.mark.parametrize("core_count", [1, 7, 20])
@pytest.mark.parametrize("heads", [(24, 2), (40, 1)], ids=str)
def test_rows_split_over_cores(rows, cores, core_count, heads):
    cores(core_count)
    b = batch((3001, 1), (40, 1), (9, 1), heads=heads, top_k=200)
    b.request_ids[2] = -1
    rows.both(b, path="row")


@pytest.mark.parametrize("core_count", [1, 20])
def test_blocks_then_tokens_then_gaps_then_padding(rows, cores, core_count):
    cores(core_count)
    q, k, v = tensors(1, 400)
    k[0] = v[0] = torch.nan
    slots = [*range(8, 136), *range(399, 299, -1), *[-1, 7, 7] * 20, *[-1] * 300, 5]
    rows.slots(q, k, v, indices([slots]), path="row")


@pytest.mark.parametrize("column", [0, 600])
def test_a_slot_past_the_pool_in_any_split_spoils_the_row(rows, cores, column):
    cores(20)
    slots = torch.arange(700).repeat(2, 1)
    slots[1, column] = 700
    assert rows.slots(*tensors(2, 700), indices(slots), path="row")[1].isnan().all()


def test_scores_that_overflow_in_one_split_alone_count_for_nothing(rows, cores):
    cores(20)
    q, k, v = tensors(1, 256)
    q[:], k[:128] = 1, -torch.inf
    rows.slots(q, k, v, indices(torch.arange(256)[None]), path="row")


def test_a_batch_invariant_row_is_never_split(cores):
    b, results = batch((3000, 1), top_k=300), []
    for count in (1, 20):
        cores(count)
        results.append(block_sparse_attention(*b, backend="triton", batch_invariant=True, return_lse=True))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("last", [-1, 0, 14, 15, 16, 33, 49])
def test_padding_at_a_rows_end_is_left_out_and_no_slot_with_it(rows, cores, last):
    """The row's last index comes after a long gap. In the block op, the tail follows it."""
    cores(1)
    b = batch((401, 1), top_k=50)
    kept = b.block_indices[0, last].clone()
    b.block_indices[0, int(last > 0) :] = -1
    b.block_indices[0, last] = kept if last >= 0 else -1
    rows.blocks(b, path="row")
    rows.slots(*tensors(1, 101), b.block_indices, path="row")


@pytest.mark.interpreter
def test_a_short_row_moves_no_more_for_its_padding_than_the_indices(triton_run, configure, cores, memory):
    configure(queries=0)
    cores(1)
    traffic = []
    for top_k in 32, 512:
        b, memory.log = batch((100, 1), top_k=top_k), []
        triton_run.blocks(b, path="row")
        traffic.append(sum(len(addresses) for _, addresses in memory.log))
    assert traffic[1] - traffic[0] < 2 * 512
