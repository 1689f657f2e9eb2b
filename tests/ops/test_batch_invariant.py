import pytest
import torch

from tests.support import batch
from triton_qsa import block_sparse_attention, sparse_attention
from triton_qsa.backends.triton import record_paths
from triton_qsa.core.attention import reference


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_rows_bits_are_the_same_alone_and_in_any_batch(backend):
    b = batch((200, 5), (30, 2), top_k=24)
    slots, options = b.as_slots()[3], {"backend": backend, "batch_invariant": True, "return_lse": True}

    def results(rows):
        per_row = b.block_indices[rows], b.page_table, b.request_ids[rows], b.positions[rows]
        blocks = block_sparse_attention(b.q[rows], *b[1:3], *per_row, **options)
        return *blocks, *sparse_attention(b.q[rows], *b[1:3], slots[rows], **options)

    with record_paths() as paths:
        whole = results(slice(None))
    assert not any(flags.any() for flags in paths)
    assert not reference.mismatch(whole[:2], reference.attention(*b[:3], slots.tolist()))
    for rows in [3], [6, 0, 2]:
        assert all(torch.equal(part, full[rows]) for part, full in zip(results(rows), whole, strict=True))


def test_cann_declines(cann_calls):
    with pytest.raises(RuntimeError, match="doesn't promise that a row's bits are independent"):
        sparse_attention(*batch((20, 2)).as_slots(), backend="cann", batch_invariant=True)
