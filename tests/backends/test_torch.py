"""The torch backend's chunks, and its indexer's two ways. tests/ops has the contract, on this machine's way."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.allocations import Allocations
from tests.support import indices, tensors
from triton_qsa.backends import torch as backend
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.arguments import AttentionCall, TokenSlots
from triton_qsa.core.indexer import reference as indexer_reference
from triton_qsa.core.indexer.arguments import IndexerCall

CONFIG = backend.TorchConfig(2**14, 100)
REQUESTS, LENGTHS = [2, 2, 0, 2, -1, 1, 1, 3], [240, 101, 17, 200, 50, 16, 9999, 50]


def scoring(paged, requests=REQUESTS, lengths=LENGTHS, device="cpu"):
    """Three requests with room for 240 keys each, and the right result."""
    q, cache = ((torch.randn(size) * 3).round().bfloat16() for size in ((len(requests), 4, 64), (45, 16, 64)))
    table, requests = torch.randperm(45).view(3, 15), torch.tensor(requests)
    keys, starts = cache[table].flatten(0, 2), requests * 240
    ends = starts + torch.tensor(lengths).clamp(max=240)
    arguments = (q, cache, table, requests, torch.tensor(lengths)) if paged else (q, keys, None, starts, ends)
    expected = indexer_reference.select(q, keys[:, None], starts.tolist(), ends.tolist(), 16)
    return IndexerCall(*(x if x is None else x.to(device) for x in arguments), 16), expected


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_both_ways_select_the_same(monkeypatch, paged, on_host):
    monkeypatch.setattr(backend.indexer, "_on_host", lambda _: on_host)
    call, expected = scoring(paged)
    assert backend.select(call, CONFIG).tolist() == expected


@pytest.mark.parametrize("on_host", [False, True])
def test_both_ways_pass_over_missing_pages(monkeypatch, on_host):
    monkeypatch.setattr(backend.indexer, "_on_host", lambda _: on_host)
    call, _ = scoring(paged=True)
    call.page_table[:, ::2] = torch.tensor([[-1], [45], [-7]])
    expected = indexer_reference.select_paged(call.q, call.keys[:, :, None], call.page_table, REQUESTS, LENGTHS, 16)
    assert backend.select(call, CONFIG).tolist() == expected


@pytest.mark.parametrize(
    ("rows", "heads", "width"),
    [(64, (128, 1), 4), (2, (1024, 1), 300), (2, (512, 512), 4), (2, (4, 2), 2000)],
    ids=["rows of many heads", "a large group", "many KV heads", "a wide row"],
)
def test_attentions_temporaries_are_bounded_for_every_shape(rows, heads, width):
    q, k, v = tensors(rows, 40, heads)
    slots = indices(torch.randint(40, (rows, width)))
    slots[0, : width // 2] = -1
    with Allocations() as allocations:
        result = backend.attend(AttentionCall(q, k[:, None], v[:, None], TokenSlots(slots), 0.2, True), CONFIG)
    assert max(allocations.sizes[2:]) <= 4 * CONFIG.chunk_elements  # After the output and the LSE.
    assert not reference.mismatch(result, reference.attention(q, k, v, slots.tolist(), 0.2))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(("rows", "heads", "keys"), [(64, 64, 3), (1, 200, 300)])
def test_the_indexers_temporaries_are_bounded_for_many_heads(monkeypatch, on_host, rows, heads, keys):
    monkeypatch.setattr(backend.indexer, "_on_host", lambda _: on_host)
    q, k = (torch.randint(-3, 4, size).bfloat16() for size in ((rows, heads, 64), (keys, 1, 64)))
    call = IndexerCall(q, k[:, 0], None, torch.full((rows,), 0), torch.full((rows,), keys), 2)
    with Allocations() as allocations:
        out = backend.select(call, CONFIG)
    assert max(allocations.sizes) <= 4 * CONFIG.chunk_elements
    assert out.tolist() == indexer_reference.select(q, k, [0] * rows, [keys] * rows, 2)


@pytest.mark.parametrize("paged", [False, True])
def test_off_the_host_no_value_is_read(monkeypatch, paged):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses the meta device.
    assert backend.select(scoring(paged, device="meta")[0], CONFIG).shape == (len(REQUESTS), 16)


@pytest.mark.parametrize("paged", [False, True])
def test_on_the_host_a_request_scores_only_its_own_keys(paged):
    call, _ = scoring(paged, [0, 0, 1, 2], [30, 30, 16, 200])
    with FlopCounterMode(display=False) as counter:
        backend.select(call, CONFIG)
    assert counter.get_total_flops() == 2 * 4 * 64 * (30 + 30 + 200)
