"""What is particular to the CANN backend, against the stand-in. The tests in ops/ hold it to the contract."""

import sys

import pytest
import torch

from tests.support import Runner, batch, change, indices, tensors
from triton_qsa import sparse_attention
from triton_qsa.backends.cann import CannConfig
from triton_qsa.core import machine

cann = Runner("cann")


def test_packs_only_the_referenced_slots(cann_calls):
    slots = torch.arange(200).view(2, 100) * 1500 + 1
    cann.slots(*tensors(2, 300_000, heads=(3, 1)), indices(slots), path=None)
    (call,) = cann_calls
    assert call["key"].shape == (1, 200, 1, 512)
    assert call["query"].shape == (1, 2, 4, 512)
    assert call["indices"].shape == (1, 2, 1, 128)


def test_chunks_the_rows(cann_calls, monkeypatch):
    change(monkeypatch, "cann", config=CannConfig(chunk_slots=4 * 35))
    cann.both(batch((100, 10)), path=None)
    assert [call["query"].shape[1] for call in cann_calls] == [4, 4, 2] * 2


def test_halves_rows_that_refer_to_too_many_slots(cann_calls):
    slots = torch.arange(270_000).view(3, -1)
    cann.slots(*tensors(3, 270_000, heads=(1, 1), dim=8), indices(slots), path=None)
    assert [call["key"].shape[1] for call in cann_calls] == [180_000, 90_048]


def test_asks_for_statistics_only_with_the_lse(cann_calls):
    sparse_attention(*batch((20, 2)).as_slots(), backend="cann")
    assert not cann_calls[0]["return_softmax_lse"]


@pytest.mark.parametrize(
    ("heads", "dim", "width", "reason"),
    [
        ((2, 1), 512, 4, "the head dimension is 512"),
        ((129, 1), 64, 4, "129 query heads to a KV head"),
        ((2, 1), 64, 262_145, "at most 262144 are packed"),
    ],
)
def test_declines_what_does_not_fit(cann_calls, heads, dim, width, reason):
    with pytest.raises(RuntimeError, match=reason):
        sparse_attention(*tensors(1, 4, heads, dim), indices(torch.zeros(1, width)), backend="cann")
    assert not cann_calls


def test_declines_under_graph_capture_even_after_a_cached_decision(cann_calls, monkeypatch):
    inputs = batch((20, 2)).as_slots()
    cann.slots(*inputs, path=None)
    monkeypatch.setattr(machine, "capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="a graph is being captured"):
        sparse_attention(*inputs, backend="cann")


def test_declines_without_torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(RuntimeError, match="torch_npu can't be imported"):
        sparse_attention(*batch((20, 2)).as_slots(), backend="cann")


def test_declines_with_an_old_torch_npu(cann_calls):
    del sys.modules["torch_npu"].npu_sparse_flash_attention
    with pytest.raises(RuntimeError, match="has no npu_sparse_flash_attention"):
        sparse_attention(*batch((20, 2)).as_slots(), backend="cann")
