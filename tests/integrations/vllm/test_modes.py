"""vLLM's real loader and vLLM-Ascend's real attention layer, in every mode, against the float64 oracle."""

from copy import copy

import pytest
import torch

from tests.standins.vllm_server import PAGE, Server
from tests.support import wrap
from triton_qsa.backends import BACKENDS
from triton_qsa.core.attention import reference
from triton_qsa.core.recordings import read_windows
from triton_qsa.integrations.vllm import indexer

PREFILL = {
    "prefill": ([(0, 9), (125, 7)], {"prefill": 2}),
    "mixed": ([(201, 1), (70, 1), (130, 6)], {"prefill": 1, "padding": 2}),
}
DECODE = {
    "decode": ([(70, 1), (131, 1), (0, 1)], {"padding": 1}),
    "verify": ([(70, 4), (125, 4)], {}),
}
MODES = PREFILL | DECODE


def check(server, batch, **options):
    """The selection, the stored K and V, and the output."""
    out, live = server.forward(batch, **options), batch.index.logical_positions >= 0
    if not options:
        chosen = [sorted(block for block in row if block >= 0) for row in server.selection(batch)[:, :-3].tolist()]
        assert chosen == server.expected_blocks(batch)
    slots = batch.main.slot_mapping[live]
    for cache, new in (server.k, batch.k), (server.v, batch.v):
        assert torch.equal(cache[slots // PAGE, slots % PAGE], new[live])
    assert reference.relative_l2(out[live], server.expected(batch)[live]) < 0.004
    return out


def run(server, mode):
    batch = server.batch(*MODES[mode][0], **MODES[mode][1])
    return check(server, batch), batch.index.logical_positions >= 0


@pytest.fixture
def selections(monkeypatch):
    seen = []
    for backend in "triton", "torch":
        wrap(monkeypatch, backend, "indexer", lambda run, call, config: seen.append(call) or run(call, config))
    return seen


@pytest.mark.parametrize(("heads", "heads_first"), [((6, 1), False), ((4, 2), False), ((4, 2), True)])
@pytest.mark.parametrize("mode", MODES)
def test_our_kernels_serve_every_mode_in_both_layouts(plugin, triton_calls, selections, heads, heads_first, mode):
    """CANN's ops are absent, so nothing else could."""
    plugin("all")
    out, live = run(Server(heads, heads_first), mode)
    (tiled,) = triton_calls
    assert (bool(tiled[: int(live.sum())].all()), bool(out[~live].any())) == (True, False)
    assert [call.page_table is None for call in selections] == {"prefill": [True], "mixed": [True, False]}.get(
        mode, [False]
    )


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_pool_is_read_in_place(plugin, problems, heads_first):
    plugin("all", "torch")
    server = Server((4, 2), heads_first)
    run(server, "mixed")
    assert (problems[0].k_cache.data_ptr(), problems[0].v_cache.data_ptr()) == (
        server.k.data_ptr(),
        server.v.data_ptr(),
    )


@pytest.mark.parametrize("length", [69, 71, 72])
def test_draft_steps_keep_the_first_steps_blocks_and_tail(plugin, triton_calls, length):
    plugin("all")
    server = Server()
    check(server, server.batch((length - 1, 1), (2, 1), (40, 1)))
    for step in range(2):  # The last row is now padding, with a stale selection.
        out = check(server, server.batch((length + step, 1), (3 + step, 1), padding=1), draft=True)
    assert ([bool(flags[:2].all()) for flags in triton_calls], bool(out[2].any())) == ([True] * 3, False)


@pytest.mark.parametrize(
    ("swap", "ours"), [(None, {}), ("off", {}), ("1", PREFILL), ("decode", {*DECODE, "mixed"}), ("indexer", {})]
)
def test_the_switch_chooses_the_parts(plugin, problems, selections, gbsa_calls, swap, ours):
    """With `decode` alone, a mixed batch's prefill stays with vLLM-Ascend."""
    plugin(swap, "torch")
    server = Server()
    for mode in MODES:
        for seen in problems, selections, gbsa_calls:
            seen.clear()
        run(server, mode)
        theirs = mode not in ours or (swap, mode) == ("decode", "mixed")
        assert (bool(problems), "gbsa" in gbsa_calls) == (mode in ours, theirs)
        assert (bool(selections), "indexer" in gbsa_calls) == (swap == "indexer", swap != "indexer")


def test_sizes_come_from_the_call(plugin, triton_calls):
    plugin("all")
    server = Server(tokens=2560, top_k=512, index_page=128)
    check(server, server.batch((2301, 1), (2400, 5), prefill=1))
    assert bool(triton_calls[0].all())


def test_only_the_keys_that_a_prefill_has_are_packed(plugin, selections):
    plugin("all", "torch")
    server = Server(tokens=1024)
    check(server, server.batch((900, 1), (0, 3), (300, 9), (20, 9), prefill=3))
    assert len(selections[0].keys) == (0 + 3 + 1) * 32


def test_too_many_keys_to_pack_are_read_in_place(plugin, selections, monkeypatch):
    monkeypatch.setattr(indexer, "PACKED_BYTES", 1000)
    plugin("all", "torch")
    run(Server(), "mixed")
    assert [call.page_table is None for call in selections] == [False]


def test_a_view_of_some_requests_selects_as_the_whole_batch_does(plugin):
    """Decode context parallelism makes such views, and leaves the whole batch's counts in them."""
    plugin("all", "torch")
    server = Server()
    batch = server.batch((201, 1), (70, 1), (130, 6), prefill=1)
    check(server, batch)
    view, whole = copy(batch.index), batch.index
    vars(view).update(block_table=whole.block_table[1:], seq_lens=whole.seq_lens[1:], num_actual_tokens=7)
    vars(view).update(token_to_req=whole.token_to_req[1:] - 1, logical_positions=whole.logical_positions[1:])
    select = server.modules.qsa.qsa_select_paged_tokens_lightning_v2
    assert torch.equal(select(batch.index_q[1:], server.keys, view, 4 * server.top_k, 4), server.selection(batch)[1:])


def test_layers_share_a_batchs_work_and_batches_do_not(plugin, selections):
    plugin("all", "torch")
    server = Server()
    for requests in [(70, 5), (0, 6)], [(200, 6), (90, 5)]:
        batch = server.batch(*requests, prefill=2)
        for _ in range(2):
            check(server, batch)
    assert len({id(call.lasts) for call in selections}) == 2


def test_decode_follows_metadata_that_is_updated_in_place(plugin):
    """As a graph's is, and that of the draft steps."""
    plugin("all", "torch")
    server = Server()
    batch, later = server.batch((70, 1), (9, 1)), server.batch((3, 1), (200, 1))
    check(server, batch)
    for name in "seq_lens", "logical_positions", "visible_blocks":
        getattr(batch.index, name).copy_(getattr(later.index, name))
    batch.main.slot_mapping.copy_(later.main.slot_mapping)
    check(server, batch)


@pytest.mark.parametrize("first_in_capture", [False, True])
def test_draft_steps_follow_a_selection_that_is_rewritten(plugin, problems, monkeypatch, first_in_capture):
    """Each has the sizes and the buffer of the last. What a capture made has no values outside its graph."""
    plugin("all", "torch")
    server = Server()
    for length in 70, 72, 201:
        monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _, n=length: first_in_capture and n == 70)
        check(server, server.batch((length - 1, 1)))
        check(server, server.batch((length, 1)), draft=True)
    assert len({call.selection.positions.data_ptr() for call in problems[1::2]}) == 1 + first_in_capture


def test_a_call_from_outside_the_layer_is_served_too(plugin, triton_calls):
    """HiSparse gathers each row's slots into pages of its own."""
    plugin("decode")
    q, pool, slots = torch.randn(2, 6, 64).bfloat16(), torch.randn(40, 128).bfloat16(), torch.randint(40, (2, 11))
    slots[1, 5:] = -1
    Server().modules.hisparse._attend_resolved_rows(q, pool[None], slots, 1, out := torch.empty_like(q))
    expected, _ = reference.attention(q, *pool[:, None].chunk(2, 2), slots.tolist())
    assert (reference.relative_l2(out, expected) < 0.004, len(triton_calls)) == (True, 1)


def test_such_a_call_with_a_requests_chunk_is_prefill(plugin, triton_calls):
    plugin("prefill,indexer")
    server = Server()
    batch = server.batch((70, 6), prefill=1)
    out, index = check(server, batch), batch.index
    rows = server.selection(batch), batch.main.block_table, index.token_to_req, index.logical_positions, index.seq_lens
    again = server.modules.hisparse.qsa_gbsa_attention(batch.q, server.k, server.v, *rows, torch.empty_like(out))
    assert (torch.equal(again, out), len(triton_calls)) == (True, 2)


@pytest.mark.parametrize("draft", [False, True])
def test_decode_never_reads_a_tensor_on_the_host(plugin, monkeypatch, draft):
    """These tensors have no data."""
    monkeypatch.setitem(BACKENDS["torch"].ops, "attention", lambda call, _: (call.q, None))
    monkeypatch.setitem(BACKENDS["torch"].ops, "indexer", lambda call, _: call.firsts.new_empty(4, call.top_k))
    plugin("all", "torch")
    server = Server()
    batch = server.batch(*DECODE["decode"][0], padding=1)
    for holder in batch, batch.main, batch.index, server.layer.indexer.compressed_key_cache:
        vars(holder).update({name: x.to("meta") for name, x in vars(holder).items() if torch.is_tensor(x)})
    layer = server.layer
    layer.kv_cache, layer.topk_indices_buffer = (
        tuple(x.to("meta") for x in layer.kv_cache),
        layer.topk_indices_buffer.to("meta"),
    )
    monkeypatch.setattr(server.modules.lightning_indexer, "pack_qsa_group_indices_npu", lambda *a, **_: a[-1])
    monkeypatch.setattr(server.modules.qsa, "qsa_store_cache_rows_fused", lambda *_: None)
    assert server.forward(batch, draft).shape == batch.q.shape


def test_in_batch_invariant_mode_a_rows_bits_are_its_own(plugin, triton_calls, gbsa_calls, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    plugin("prefill,indexer")
    server = Server()
    whole, alone = server.batch((68, 3), prefill=1), server.batch((70, 1))
    vars(alone).update({name: getattr(whole, name)[2:] for name in ("q", "k", "v", "index_q")})
    assert torch.equal(check(server, whole)[2], check(server, alone)[0])
    assert ([bool(flags.any()) for flags in triton_calls], gbsa_calls) == ([False] * 2, ["indexer"] * 2)


def test_prefill_is_recorded(plugin, tmp_path):
    plugin("all", "torch", record=tmp_path / "own.npz")
    server = Server()
    batch = server.batch((70, 1), (200, 20), prefill=1)
    check(server, batch)
    blocks, positions = read_windows(tmp_path / "own.npz")["ctx220_layer3"]
    assert (blocks.tolist(), positions.tolist()) == (server.expected_blocks(batch)[1:], list(range(200, 220)))
