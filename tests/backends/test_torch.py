"""The torch indexer's two ways. tests/ops/test_select.py holds the one that this machine takes to the contract."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from triton_qsa import reference
from triton_qsa.backends import torch as backend
from triton_qsa.problem import Scoring

CONFIG = backend.TorchConfig(2**14, 100)
REQUESTS, LENGTHS = [2, 2, 0, 2, -1, 1, 1, 3], [240, 101, 17, 200, 50, 16, 9999, 50]


def scoring(paged, requests=REQUESTS, lengths=LENGTHS, device="cpu"):
    """Three requests with room for 240 keys each, and the right result."""
    q, cache = ((torch.randn(size) * 3).round().bfloat16() for size in ((len(requests), 4, 64), (45, 16, 64)))
    table, requests = torch.randperm(45).view(3, 15), torch.tensor(requests)
    keys, starts = cache[table].flatten(0, 2), requests * 240
    ends = starts + torch.tensor(lengths).clamp(max=240)
    arguments = (q, cache, table, requests, torch.tensor(lengths)) if paged else (q, keys, None, starts, ends)
    expected = reference.select(q, keys[:, None], starts.tolist(), ends.tolist(), 16)
    return Scoring(*(x if x is None else x.to(device) for x in arguments), 16), expected


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_both_ways_select_the_same(monkeypatch, paged, on_host):
    monkeypatch.setattr(backend, "_on_host", lambda _: on_host)
    call, expected = scoring(paged)
    assert backend.select(call, CONFIG).tolist() == expected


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
