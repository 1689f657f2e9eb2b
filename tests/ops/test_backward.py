"""The gradients of the token op and the block op, against autograd through the float64 reference."""

import pytest
import torch

from tests.support import Runner, batch, change, every_other, indices, tensors
from triton_qsa import block_sparse_attention, merge_attention, packed_sparse_attention, sparse_attention
from triton_qsa.backends.torch import TorchConfig
from triton_qsa.core.attention.reference import expand_blocks
from triton_qsa.core.backward import reference
from triton_qsa.kernels.common import launcher


def blocks(train, b, **options):
    return train.gradients(block_sparse_attention, b[:3], b[3:], expand_blocks(*b[3:], b.k_cache.shape[1]), **options)


def slots(train, q, k, v, listed, scale=None, **options):
    listed = indices(listed)
    return train.gradients(sparse_attention, (q, k, v), [listed], listed.tolist(), scale, **options)


def test_the_block_op_with_a_gradient_through_its_lse(train):
    """One tile is gathered over several segments, one mixes requests, and one reads its context in place."""
    blocks(train, batch((3000, 13), (7, 7), (600, 10), heads=(24, 2), top_k=100), path="tile", lse=True)


def test_the_token_op_in_fp16_on_strided_tensors(train):
    q, k, v, listed = batch((300, 25), heads=(3, 1), top_k=20, dtype=torch.float16).as_slots()
    slots(train, every_other(q, 0), every_other(k, 0), v, listed, 0.2, path="tile")


def test_padding_repeats_empty_rows_and_single_slots(train):
    """What nobody selected holds NaN, but for the rest of a tail's block."""
    q, k, v = tensors(5, 43)
    k[:4] = v[:4] = k[24:] = v[24:] = torch.nan
    listed = [
        [8, 9, 10, 11, -1, -1, -1, -1, 20, 21],
        [8, 9, 10, 11, 8, 9, 10, 11, -1, -1],
        [-1] * 10,
        [13, 5, 6, -1, 19, 4, 4, 7, 9, 11],
        [16, 17, 18, 19, 8, 9, 10, 11, 4, -1],
    ]
    slots(train, q, k, v, listed, path="trrrt", lse=True)


def test_a_row_with_nan_spoils_only_what_it_selected(train):
    q, k, v = tensors(3, 32)
    v[5] = torch.nan
    listed = indices([[4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 99]])
    leaves = [x.requires_grad_() for x in (q, k, v)]
    found = torch.autograd.grad(sparse_attention(*leaves, listed, backend=train.backend), leaves, torch.ones_like(q))
    spoilt = [x.isnan().flatten(1).any(1).nonzero()[:, 0].tolist() for x in found]
    assert spoilt == [[0, 2], [4, 5, 6, 7, 12, 13, 14], [12, 13, 14]]


def test_scores_too_large_for_the_lse(train):
    """Its 24 bits can't hold how many scores are equal."""
    q, k, v = tensors(2, 16)
    q[:, :, 0], k[:, :, 0] = 2.0**30, 1
    q[:, :, 1:] = 0
    slots(train, q, k, v, torch.arange(16).repeat(2, 1), path="row")


@pytest.mark.parametrize(("kind", "runs"), [("means", 1), ("a sink", 2)])
def test_the_rounding_of_the_saved_output_does_no_harm(train, kind, runs):
    """A delta from that output alone is a little off. Means in K and V carry that into dq, and a sink into dk too."""
    q, k, v = tensors(8, 768)
    if kind == "means":
        k, v = k + torch.randn_like(k[0]), v + torch.randn_like(v[0])
    else:
        q[:, :, 0], k[:, :, 0], k[301, :, 0] = 8, 0, 10
    launches, real = [], launcher.run
    with launcher.launching_with(lambda kernel, *rest: launches.append(kernel.fn.__name__) or real(kernel, *rest)):
        slots(train, q, k, v, torch.arange(768).repeat(8, 1), path="tile")
    assert launches.count("delta_kernel") == (runs if train.backend == "triton" else 0)


@pytest.mark.no_kernel
def test_what_needs_a_sync_stays_out_of_a_graph(monkeypatch):
    leaves = [x.requires_grad_() for x in tensors(2, 2)]
    out = sparse_attention(*leaves, indices([[0], [1]]), backend="triton")
    monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="a graph is being captured, and judging"):
        out.sum().backward()
    with pytest.raises(RuntimeError, match="a graph can't capture packed_sparse_attention"):
        packed_sparse_attention(*leaves, indices([[0], [0]]), torch.tensor([0, 2]))


def test_a_call_that_no_tile_can_serve(train):
    blocks(train, batch((50, 3), page_size=6), path="row")


@pytest.mark.parametrize("rows", [0, 2])
def test_nothing_to_attend_to(train, rows):
    leaves = [x.requires_grad_() for x in tensors(rows, 8)]
    sparse_attention(*leaves, indices(torch.zeros(rows, 0)), backend=train.backend).sum().backward()
    assert [(x.grad.shape, bool(x.grad.any())) for x in leaves] == [(x.shape, False) for x in leaves]


def test_deterministic_calls_use_no_atomic_kernel(train):
    b, before = batch((100, 12)), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.manual_seed(0) and blocks(train, b, path="row") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(before)
    assert all(map(torch.equal, first, second))


@pytest.mark.no_kernel
def test_the_torch_backend_in_small_chunks(monkeypatch):
    change(monkeypatch, "torch", config=TorchConfig(2**9))
    blocks(Runner("torch"), batch((30, 3), heads=(12, 2), top_k=4), path=None, lse=True)


def test_merged_parts_have_the_gradient_of_the_whole(train):
    """The first row has nothing in either part, and the second has nothing in the second part."""
    leaves, listed = [x.requires_grad_() for x in tensors(3, 16)], indices(torch.arange(16).repeat(3, 1))
    listed[0], listed[1, 8:] = -1, -1
    parts = [sparse_attention(*leaves, half, backend=train.backend, return_lse=True) for half in listed.chunk(2, 1)]
    out, _ = merge_attention(*zip(*parts, strict=True))
    upstream = torch.randn_like(out)
    found = torch.autograd.grad(out, leaves, upstream)
    assert reference.mismatch(found, reference.gradients(leaves, listed.tolist(), [upstream])) is None


@pytest.mark.no_kernel
def test_only_the_inputs_the_output_and_the_lse_are_saved():
    b, saved = batch((20, 3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        results = block_sparse_attention(b.q.requires_grad_(), *b[1:], return_lse=True)
    assert sorted(saved) == sorted(x.data_ptr() for x in (*b, *results))


@pytest.mark.no_kernel
def test_cann_has_no_backward_pass_so_auto_takes_another(cann_calls, monkeypatch):
    with pytest.raises(RuntimeError, match="backend='cann' can't serve this call: it has attention only"):
        blocks(Runner("cann"), batch((20, 3)), path=None)
    monkeypatch.setenv("TRITON_QSA_BACKEND", "cann")
    blocks(Runner("auto"), batch((20, 3)), path=None)
    assert len(cann_calls) == 2
