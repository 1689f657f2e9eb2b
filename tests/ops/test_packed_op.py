"""`packed_sparse_attention`, forwards and backwards."""

import pytest
import torch

from tests.support import pack
from triton_qsa import packed_sparse_attention
from triton_qsa.backends.triton import record_paths
from triton_qsa.core.attention import reference


def test_documents_of_any_length(train):
    """They start at every place in a block. The last ends the tensors with a partial block."""
    train.pack([0, 1, 5, 0, 0, 3, 40, 2, 4, 9], heads=(4, 2))


def test_a_document_that_is_read_in_place_and_then_padding(train, configure):
    configure(staged=not train.fused, segment=128, max_share=1.0)
    train.pack([3, 140], heads=(2, 1), top_k=30, padding=2, path="t" * 143 + "rr")


def test_no_row_reads_another_document_and_all_take_the_tile_path(run):
    (q, k, v), selection, slots = pack([7, 18, 6])
    k[:7] = v[:7] = k[25:] = v[25:] = torch.nan
    out = packed_sparse_attention(q, k, v, *selection, backend=run.backend)
    assert reference.mismatch([out], reference.attention(q, k, v, slots)) is None
    assert out[7:25].isfinite().all()
    if run.backend == "triton" and not run.only_rows:
        with record_paths() as paths:
            packed_sparse_attention(*pack([7, 18, 6])[0], *selection, backend="triton")
        assert paths[0].all()


@pytest.mark.parametrize(("lengths", "padding", "top_k"), [([], 0, 8), ([0], 3, 8), ([6], 0, 0)])
def test_no_document_or_no_block(train, lengths, padding, top_k):
    train.pack(lengths, top_k=top_k, padding=padding, path=None)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([], "cu_seqlens must start with 0, but starts with nothing"),
        ([4, 10], "cu_seqlens must start with 0, but starts with 4"),
        ([0, 6, 4], "cu_seqlens must never fall, but goes from 6 to 4 after index 1"),
        ([0, 11], "cu_seqlens must end within q's 10 tokens, but ends at 11"),
        ([[0, 10]], r"cu_seqlens must be \[documents \+ 1\]"),
    ],
)
def test_bad_bounds(bounds, message):
    qkv, (blocks, _), _ = pack([10])
    with pytest.raises(ValueError, match=message):
        packed_sparse_attention(*qkv, blocks, torch.tensor(bounds, dtype=torch.int32))


@pytest.mark.no_kernel
def test_keys_of_another_length():
    (q, k, v), selection, _ = pack([10])
    with pytest.raises(ValueError, match="k must have q's 10 tokens, but has 9"):
        packed_sparse_attention(q, k[1:], v[1:], *selection)
