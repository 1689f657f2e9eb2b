"""The ops as torch sees them."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import triton_qsa
from tests.support import batch, pack


@pytest.fixture(autouse=True)
def poisoned_workspace():
    """Dynamo needs torch's own `new_empty`."""


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(backend, return_lse):
    b = batch((20, 3))
    options = None, backend, return_lse, False, False
    ops = torch.ops.triton_qsa
    qkv, selection, _ = pack([2, 5])
    for x in (*b[:3], *qkv) if return_lse else ():
        x.requires_grad_()
    for op, arguments in (
        (ops.block_sparse_attention, (*b, 4)),
        (ops.sparse_attention, b.as_slots()),
        (ops.packed_sparse_attention, (*qkv, *selection)),
    ):
        assert set(torch.library.opcheck(op, (*arguments, *options)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_compiles_to_one_graph_for_any_row_count(backend):
    def layer(b, slots):
        out, lse = triton_qsa.block_sparse_attention(*b, 0.1, backend=backend, return_lse=True)
        return out + triton_qsa.sparse_attention(*b[:3], slots, backend=backend), lse

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (3, "default"), (5, "fail_on_recompile"):
        b = batch((100, rows))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(b, b.as_slots()[3]), layer(b, b.as_slots()[3]), rtol=0, atol=0)


def test_a_tracer_sees_the_op_and_meta_tensors_get_a_shape():
    inputs = batch((20, 3)).as_slots()
    assert "triton_qsa.sparse_attention" in make_fx(lambda *x: triton_qsa.sparse_attention(*x))(*inputs).code
    assert triton_qsa.sparse_attention(*(x.to("meta") for x in inputs), backend="triton").shape == inputs[0].shape


def test_the_profiler_sees_the_op():
    with torch.profiler.profile() as profile:
        triton_qsa.sparse_attention(*batch((20, 3)).as_slots())
    assert "triton_qsa::sparse_attention" in {event.name for event in profile.events()}


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "reentrant checkpoint"])
def test_gradients_are_the_same_through(wrapper):
    qkv, selection, _ = pack([9, 14])

    def layer(*qkv):
        return triton_qsa.packed_sparse_attention(*qkv, *selection, 0.1).square()

    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in qkv]
        function(*leaves).sum().backward()
        return [x.grad for x in leaves]

    wrapped = partial(checkpoint, layer, use_reentrant=wrapper != "checkpoint")
    if wrapper == "compile":
        wrapped = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(gradients(wrapped), gradients(layer))


def test_a_second_derivative_is_refused():
    b = batch((20, 3))
    out = triton_qsa.block_sparse_attention(b.q.requires_grad_(), *b[1:])
    (dq,) = torch.autograd.grad(out.sum(), b.q, create_graph=True)
    with pytest.raises(RuntimeError, match="has first derivatives only"):
        dq.sum().backward()


def test_inference_mode():
    b = batch((20, 3))
    with torch.inference_mode():
        out = triton_qsa.block_sparse_attention(*b)
    assert torch.equal(out, triton_qsa.block_sparse_attention(*b))


def test_importing_loads_no_kernels_and_no_integrations():
    program = """
import sys
import triton_qsa.cli
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
from triton_qsa import *
print(sorted({"triton", "torch_npu", "sglang", "transformers"} & set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_served_call_imports_nothing_of_the_tuner_the_benchmark_or_the_commands():
    """import-linter holds the layers too, but can't see a module that is imported by its name."""
    program = """
import sys, torch, triton_qsa
from triton_qsa.core.machine import default_device
from triton_qsa.integrations.sglang import policy
from triton_qsa.integrations.vllm import hooks
x = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device=default_device())
index = x[0, :, 0].int()
for backend in "auto", "triton":
    triton_qsa.sparse_attention(x, x, x, index[None], backend=backend)
    triton_qsa.select_blocks(x, x, index, index, backend=backend)
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("triton_qsa.")}))
"""
    layers = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert layers == ["backends", "core", "dispatch", "integrations", "kernels", "ops"]


def test_traces_with_sizes_that_have_no_bound():
    class Layer(torch.nn.Module):
        def forward(self, q, cache, slots, live):
            rows = live.nonzero()[:, 0]
            return triton_qsa.sparse_attention(q[rows], cache, cache, slots[rows])

    q, cache, _, slots = batch((100, 5)).as_slots()
    arguments = q, cache, slots, torch.tensor([True, False, True, True, False], device=q.device)
    rows, pages = ({0: torch.export.Dim(name)} for name in ("rows", "pages"))
    exported = torch.export.export(Layer(), arguments, dynamic_shapes=(rows, pages, rows, rows))
    assert torch.equal(exported.module()(*arguments), Layer()(*arguments))


class Sized(torch.nn.Module):
    """Every number comes from a shape."""

    def forward(self, b, sizes):
        size, keys = sizes.shape[0], b[1].flatten(0, 1)
        return (
            triton_qsa.select_blocks(b[0], keys, b[5], b[6], size // 2),
            triton_qsa.select_paged_blocks(*b[:2], *b[4:], size),
            triton_qsa.block_sparse_attention(*b, size**-0.5, block_size=size // 2),
            triton_qsa.sparse_attention(*b[:4], size),
        )


def export(b, strict=False):
    dynamic = [None] * len(b), {0: torch.export.Dim("size", min=4)}  # Torch sets sizes of 0 and 1 apart.
    return torch.export.export(Sized(), (b, torch.zeros(8)), dynamic_shapes=dynamic, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_numbers_from_a_dynamic_shape(strict):
    b = list(batch((100, 3)))
    program = export(b, strict).module()
    for sizes in torch.zeros(8), torch.zeros(5):
        torch.testing.assert_close(program(b, sizes), Sized()(b, sizes), rtol=0, atol=0)


def test_importing_after_torch_registers_the_ops_and_loads_nothing_else(tmp_path):
    b = list(batch((100, 3)))
    torch.export.save(export(b), tmp_path / "program.pt2")
    torch.save(((b, torch.zeros(5)), Sized()(b, torch.zeros(5))), tmp_path / "call.pt")
    program = """
import sys, torch
before = set(sys.modules)
import triton_qsa
assert set(sys.modules) - before == {"triton_qsa", "triton_qsa.core", "triton_qsa.ops", "triton_qsa.ops.library"}
arguments, expected = torch.load(f"{sys.argv[1]}/call.pt")
torch.testing.assert_close(torch.export.load(f"{sys.argv[1]}/program.pt2").module()(*arguments), expected)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("sparse_attention", "q k_cache v_cache token_slots {}"),
        ("block_sparse_attention", "q k_cache v_cache block_indices page_table request_ids positions block_size {}"),
        ("packed_sparse_attention", "q k_cache v_cache block_indices cu_seqlens {}"),
        ("select_blocks", "q keys page_table firsts lasts top_k backend"),
    ],
)
def test_the_names_that_saved_programs_hold_stay(op, names):
    arguments = getattr(torch.ops.triton_qsa, op).default._schema.arguments
    options = "softmax_scale backend return_lse validate batch_invariant"
    assert [argument.name for argument in arguments] == names.format(options).split()
