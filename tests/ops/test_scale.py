"""Ten times the rows and the pool, the limits, and calls that overlap. tests/kernels has Triton's workspace."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.allocations import Allocations
from tests.support import DEVICE, batch
from triton_qsa import block_sparse_attention, select_blocks, select_paged_blocks, sparse_attention
from triton_qsa.backends import BACKENDS
from triton_qsa.backends.cann import CannConfig
from triton_qsa.backends.torch import TorchConfig
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.arguments import AttentionCall, Blocks


def copies(count):
    return batch(*[(300, 24)] * count)


@pytest.mark.parametrize(("backend", "config"), [("torch", TorchConfig(2**15)), ("cann", CannConfig(35 * 24))])
def test_ten_times_the_requests_take_ten_times_the_work_in_the_same_workspace(cann_calls, backend, config):
    sizes = []
    for b in copies(2), copies(20):
        with Allocations() as allocations:
            BACKENDS[backend].ops["attention"](AttentionCall(*b[:3], Blocks(*b[3:], 4), 0.1, True), config)
        sizes.append(allocations.sizes[2:])  # After the output and the LSE.
    assert max(sizes[1]) <= 1.25 * max(sizes[0])  # What CANN packs varies with the selection.
    assert sum(sizes[1]) == pytest.approx(10 * sum(sizes[0]), rel=0.1)


def test_canns_workspace_does_not_grow_with_rows_of_many_heads(cann_calls):
    b = batch((20, 64), heads=(32, 1), top_k=1)
    with Allocations() as allocations:
        BACKENDS["cann"].ops["attention"](
            AttentionCall(*b[:3], Blocks(*b[3:], 4), 0.1, True), CannConfig(chunk_heads=256)
        )
    assert len(cann_calls) == 64 * 32 // 256
    assert max(allocations.sizes[2:]) <= 256 * 512 * 4


@pytest.mark.interpreter
@pytest.mark.parametrize("op", ["blocks", "slots", pytest.param("select", marks=pytest.mark.sweep)])
def test_ten_times_the_requests_take_the_kernels_at_most_ten_times_the_traffic(triton_run, memory, op):
    traffic = []
    for count in 1, 10:
        b, memory.log = batch(*[(300, 42)] * count), []
        if op == "select":
            keys, starts = b.k_cache.flatten(0, 1), b.request_ids * 384
            select_blocks(b.q[:, :4], keys, starts, starts + 300, 8, backend="triton")
        else:
            call, arguments = (block_sparse_attention, b) if op == "blocks" else (sparse_attention, b.as_slots())
            call(*arguments, backend="triton")
        traffic.append(sum(len(addresses) for _, addresses in memory.log))
    assert 7 * traffic[0] < traffic[1] <= 10.5 * traffic[0]


def vast(*shape, dtype=torch.bfloat16):
    """It takes no memory, but whatever tried to compute with it would run out."""
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


@pytest.mark.parametrize("backend", ["auto", "triton", "cann", "torch"])
@pytest.mark.parametrize(
    ("rows", "pages", "width", "message"),
    [
        (2**28, 1, 8, "the rows times the heads may come to 1073741823, but come to 1073741824"),
        (9, 2**24, 8, "the cache's slots or keys may come to 1073741823, but come to 1073741824"),
        (9, 1, 2**21 + 3, "a row's slots or selected keys may come to 2097152, but come to 2097155"),
    ],
)
def test_a_size_past_a_limit_is_refused(backend, rows, pages, width, message):
    tensors = vast(rows, 4, 64), *[vast(pages, 64, 1, 64)] * 2
    with pytest.raises(ValueError, match=re.escape(message)):
        sparse_attention(*tensors, vast(rows, width, dtype=torch.int32), backend=backend)
    selection = (vast(*shape, dtype=torch.int32) for shape in ((rows, width // 4), (1, 1), (rows,), (rows,)))
    with pytest.raises(ValueError, match=re.escape(message)):
        block_sparse_attention(*tensors, *selection, backend=backend)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("rows", "keys", "top_k"), [(2**28, 9, 8), (9, 2**30, 8), (9, 9, 2**21 + 1)])
def test_a_size_past_the_indexers_limits_is_refused(backend, rows, keys, top_k):
    ranges = [vast(rows, dtype=torch.int32)] * 2
    with pytest.raises(ValueError, match="may come to"):
        select_blocks(vast(rows, 4, 64), vast(keys, 1, 64), *ranges, top_k, backend=backend)


def test_triton_declines_a_page_table_with_room_for_too_many_keys():
    selection = (vast(*shape, dtype=torch.int32) for shape in ((4096, 16_384), (1,), (1,)))
    with pytest.raises(RuntimeError, match="there is room for 1073741824 index keys"):
        select_paged_blocks(vast(1, 4, 64), vast(9, 16, 1, 64), *selection, backend="triton")


def test_the_last_slot_within_the_limit(run):
    cache = torch.randn(1, 1, 64).to(DEVICE, torch.bfloat16).expand(2**30 - 1, -1, -1)
    slots = torch.tensor([[2**30 - 2], [2**30 - 1]], device=DEVICE)
    out = sparse_attention(vast(2, 1, 64), cache, cache, slots, backend=run.backend)
    assert (torch.equal(out[0], cache[0]), bool(out[1].isnan().all())) == (True, True)


@pytest.mark.no_kernel
def test_threads_get_their_own_results(run):
    batches, start = [batch((50 + 40 * thread, 5)) for thread in range(4)], threading.Barrier(4)

    def call(b):
        start.wait()
        return block_sparse_attention(*b, backend=run.backend, return_lse=True)

    with ThreadPoolExecutor(4) as pool:
        for b, result in zip(batches, pool.map(call, batches), strict=True):
            assert reference.mismatch(result, reference.attention(*b[:3], b.as_slots()[3].tolist())) is None


def test_no_workspace_outlives_its_call(triton_run, memory, monkeypatch):
    """So no thread, stream or device can share it: torch's allocator keeps a stream's memory to that stream."""
    workspace, new_empty = [], torch.Tensor.new_empty

    def watched(*args, **options):
        x = new_empty(*args, **options)
        workspace[-1].append(weakref.ref(x))
        return x

    b = batch((3000, 2), top_k=200)
    calls = [
        lambda: block_sparse_attention(*b, backend="triton"),
        lambda: select_blocks(b.q, b.k_cache.flatten(0, 1), b.request_ids, b.positions, 8, backend="triton"),
    ]
    for call in calls:  # A first call also makes tensors that have no data.
        call()
    monkeypatch.setattr(torch.Tensor, "new_empty", watched)
    for call in calls * 2:
        workspace.append([])
        call()
    gc.collect()
    assert len(workspace[2]) == len(workspace[0]) > (10 if memory else 2)  # `memory` keeps the buffers apart.
    assert len(workspace[3]) == len(workspace[1]) > (5 if memory else 1)
    assert not any(alive() is not None for each in workspace for alive in each)
