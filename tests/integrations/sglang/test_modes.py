"""SGLang's real loader, backend, pool and attention layer, in every mode, against the float64 oracle."""

import logging
import sys
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.standins.sglang_server import BUDGET, Server, module
from triton_qsa.backends import BACKENDS
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.arguments import Blocks, TokenSlots

PREFILL = {
    "no prefix": ("EXTEND", (0, 9), (0, 3)),
    "cached prefix": ("EXTEND", (128, 7), (0, 2), (64, 1)),
    "mixed": ("MIXED", (68, 6), (200, 1)),
}
DECODE = {
    "decode": ("DECODE", (70, 1), (131, 1), (0, 1)),
    "verify": ("TARGET_VERIFY", (70, 4), (125, 4)),
    "draft extend": ("DRAFT_EXTEND_V2", (66, 3), (9, 3)),
}
MODES = PREFILL | DECODE


def check(server, batch, **options):
    out, logical = server.forward(batch, **options)
    assert reference.relative_l2(out, server.expected(batch, logical)) < 0.004
    return out


def on_tile_path(calls):
    return [bool(flags.all()) for flags in calls]


@pytest.mark.parametrize("branch", ["cpu", "npu", "npu fia"])
@pytest.mark.parametrize("mode", MODES)
def test_our_kernels_serve_every_mode(plugin, triton_calls, sglangs_npu_calls, branch, mode):
    plugin("all")
    server = Server(branch, heads=(4, 2) if branch == "npu" else (6, 1))
    check(server, server.batch(*MODES[mode]))
    assert (on_tile_path(triton_calls), sglangs_npu_calls) == ([True], [])


@pytest.mark.parametrize("branch", ["cpu", "npu"])
@pytest.mark.parametrize(("swap", "ours"), [(None, {}), ("off", {}), ("1", PREFILL), ("decode", DECODE)])
def test_the_switch_chooses_the_modes(plugin, problems, sglangs_npu_calls, branch, swap, ours):
    plugin(swap, "torch")
    server = Server(branch)
    for name, mode in MODES.items():
        problems.clear()
        check(server, server.batch(*mode))
        assert [type(p.selection) for p in problems] == [Blocks if name in PREFILL else TokenSlots] * (name in ours)
    assert len(sglangs_npu_calls) == (len(MODES) - len(ours)) * (branch == "npu")


def test_no_kernel_of_ours_runs_with_the_switch_off(plugin, triton_calls):
    plugin(None, "triton")
    for server in Server("cpu"), Server("npu"):
        check(server, server.batch(*MODES["cached prefix"]))
    assert not triton_calls


def test_chunked_prefill_past_the_budget(plugin, triton_calls):
    plugin("1")
    server = Server("npu", tokens=2560)
    for chunk in (2400, 4), (2404, 3):
        check(server, server.batch("EXTEND", chunk))
    assert on_tile_path(triton_calls) == [True, True]


def test_a_mixed_batch_on_an_npu_decodes_at_any_position(plugin, triton_calls):
    plugin("1")
    server = Server("npu")
    check(server, server.batch("MIXED", (64, 5), (101, 1), (30, 1), (7, 1)))
    assert on_tile_path(triton_calls) == [True]


@pytest.mark.parametrize("page_size", [4, 48, 128])
@pytest.mark.parametrize("branch", ["cpu", "npu"])
def test_any_page_size_takes_the_tile_path(plugin, triton_calls, branch, page_size):
    plugin("1")
    server = Server(branch, page_size=page_size)
    check(server, server.batch("EXTEND", (140, 5)))
    assert on_tile_path(triton_calls) == [True]


@pytest.mark.parametrize("branch", ["npu", "cuda"])
def test_padded_rows_are_zero(plugin, triton_calls, branch):
    plugin("1")
    server = Server(branch)
    out = check(server, server.batch("EXTEND", (64, 3), (0, 2), padding=3))
    assert (len(out), out[5:].any(), len(triton_calls)) == (8, False, 1)


def test_prefill_builds_no_tensor_as_wide_as_the_selection(plugin):
    class Widths(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim == 2 and not result._is_view():
                self.widest = max(getattr(self, "widest", 0), result.shape[1])
            return result

    widest = {}
    for swap in ("0", "1"):
        plugin.unload()
        plugin(swap, "torch")
        server = Server("npu")
        batch = server.batch(*MODES["cached prefix"])
        inputs = server.inputs(batch)
        with server.running(), patch.dict(BACKENDS["torch"].ops, attention=lambda call, _: (call.q, None)):
            server.backend.init_forward_metadata(batch)
            with Widths() as seen:
                server.attend(batch, *inputs)
        widest[swap] = seen.widest
    assert widest == {"0": BUDGET + 3, "1": BUDGET // 4}


def test_layers_share_a_pass_s_page_table_and_passes_do_not(plugin, problems):
    plugin("1", "torch")
    server = Server("npu")
    for requests in [(64, 5), (0, 2)], [(128, 2), (4, 5)]:
        batch = server.batch("EXTEND", *requests)
        check(server, batch)
        *tensors, logical = server.inputs(batch)
        with server.running():
            out = server.attend(batch, *tensors, logical, layer_id=1)
        assert reference.relative_l2(out, server.expected(batch, logical, layer_id=1)) < 0.004
    assert len({id(problem.selection.page_table) for problem in problems}) == 2


def test_draft_steps_with_a_reused_selection(plugin, triton_calls):
    plugin("all")
    server = Server("npu")
    shared = module.QSAMTPSharedSparseIndices(
        layer_ids=[0], num_requests=4, token_topk=BUDGET + 3, tail_width=4, device="cpu"
    )
    accepted, step = server.batch("DECODE", (69, 1), (130, 1)), server.batch("DECODE", (72, 1), (133, 1))
    shared.capture(server.inputs(accepted)[3], accepted.req_pool_indices, accepted.seq_lens, 0)
    server.backend.set_mtp_shared_sparse_indices(shared)
    check(server, step, change=lambda _: shared.lookup(step.req_pool_indices, step.positions, 0))
    assert on_tile_path(triton_calls) == [True]


def test_a_graphs_metadata_follows_the_replayed_batch(plugin, triton_calls):
    plugin("all")
    server = Server("npu")
    server.capture(2)
    for requests in [(70, 1), (9, 1)], [(3, 1), (200, 1)]:
        batch = server.batch("DECODE", *requests)
        out, logical = server.replay(batch)
        assert reference.relative_l2(out, server.expected(batch, logical)) < 0.004
    assert (server.backend.forward_metadata.is_cuda_graph, len(triton_calls)) == (True, 2)


@pytest.mark.parametrize(("rank", "rows"), [(0, 10), (3, 10), (3, 9), (2, 5)])
def test_tensor_parallel_fragments_share_one_call(plugin, triton_calls, sglangs_npu_calls, rank, rows):
    outputs = []
    for swap in ("0", "1"):
        plugin.unload()
        plugin(swap)
        server = Server("npu", heads=(3, 1), tp=(4, rank))
        outputs.append(server.forward(server.batch("EXTEND", (64, rows - 2), (128, 2)))[0])
    torch.testing.assert_close(outputs[1], outputs[0], atol=0.01, rtol=0.01)
    assert (len(sglangs_npu_calls), len(triton_calls)) == (4, 1)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_in_batch_invariant_mode_a_rows_bits_are_its_own(plugin, triton_calls, monkeypatch, backend):
    monkeypatch.setattr("sglang.srt.batch_invariant_ops.batch_invariant_ops._batch_invariant_MODE", True)
    plugin("1", backend)
    server = Server("npu")
    batches = ("EXTEND", (68, 3)), ("MIXED", (70, 1), (64, 2)), ("DECODE", (70, 1))
    rows = [check(server, server.batch(*batch))[row] for batch, row in zip(batches, (2, 0, 0), strict=True)]
    assert torch.equal(rows[0], rows[1])
    assert torch.equal(rows[0], rows[2])
    assert [bool(flags.any()) for flags in triton_calls] == [False] * 3 * (backend == "triton")


@pytest.mark.parametrize("mode", PREFILL)
def test_cuda_prefill_is_swapped_too(plugin, triton_calls, mode):
    plugin("1")
    server = Server("cuda")
    check(server, server.batch(*MODES[mode]))
    assert on_tile_path(triton_calls) == [True]


def test_cuda_decode_stays_with_one_line(plugin, triton_calls, monkeypatch, caplog):
    plugin("decode")
    monkeypatch.setattr(module, "_resolve_trtllm_sparse_decode", lambda: None)
    monkeypatch.setattr(module, "_resolve_fa3_sparse_decode", object)
    monkeypatch.setattr(module.QwenSparseAttnBackend, "_forward_fa3_paged", lambda _, __, q, *rest: q)
    monkeypatch.setattr(module.logger, "info_once", lambda _: None, raising=False)
    server = Server("cuda")
    server.forward(server.batch(*MODES["decode"]))
    monkeypatch.setattr("triton_qsa.core.machine.default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr("triton_qsa.core.machine.device_name", lambda _: "H100")
    monkeypatch.setattr("triton_qsa.integrations.sglang.hooks.get_parallel", lambda: server.parallel)
    server.backend.runner.device = "cuda"
    for _ in range(2):
        module.QwenSparseAttnBackend(server.backend.runner)
    (warning,) = [message for _, level, message in caplog.record_tuples if level == logging.WARNING]
    assert ("leaves decode to SGLang" in warning, triton_calls) == (True, [])


def test_slots_that_reach_an_unknown_kernel_are_an_error(plugin):
    plugin("1")
    server = Server("npu")
    with (
        patch.object(module, "_npu_sparse_attention", lambda q, *_: q),
        pytest.raises(RuntimeError, match="a kernel that triton-qsa's plugin doesn't know"),
    ):
        server.forward(server.batch(*MODES["mixed"]))


def test_torch_compile_runs_swapped_decode_and_is_not_disturbed_otherwise(plugin, problems, monkeypatch):
    monkeypatch.setattr(sys.modules["sgl_kernel_npu.operators.attention"], "qsa_sparse_attention", lambda q, *_: q)
    graphs = {}
    for swap in ("0", "prefill", "all"):
        plugin.unload()
        plugin(swap, "torch")
        torch.compiler.reset()
        server, graphs[swap] = Server("npu"), 0
        batch = server.batch(*MODES["decode"])
        q, k, v, logical = server.inputs(batch)

        def count(graph, _, swap=swap):
            graphs[swap] += 1
            return graph

        with server.running():
            server.backend.init_forward_metadata(batch)
            compiled = torch.compile(server.backend.forward_decode, backend=count)
            out = compiled(q, k, v, server.layers[0], batch, False, logical)
    assert (graphs["prefill"], len(problems)) == (graphs["0"], 1)
    assert reference.relative_l2(out, server.expected(batch, logical)) < 0.004
