"""The backend on GenericBlockSparseAttention, against a strict stand-in unless there is an NPU."""

import sys

import pytest
import torch

from tests.support import DEVICE, Runner, batch, every_other, passes, restart, wrap
from triton_qsa import block_sparse_attention, explain, sparse_attention
from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.trials import TINY_WORKLOADS
from triton_qsa.backends import gbsa
from triton_qsa.cli import check, main
from triton_qsa.core.attention.op import AttentionShape

RUN, SHAPE, OPTIONS = Runner("gbsa"), AttentionShape(2, 1, 64), ("--heads", "2,1", "--dim", "64")


@pytest.fixture(autouse=True)
def ops(request):
    if DEVICE.type != "npu":
        request.getfixturevalue("gbsa_calls")
    elif reason := gbsa.BACKEND.absence():
        pytest.skip(reason)


def chosen(b, **options):
    return explain(*b[:4], page_table=b.page_table, **options)


def spread(b, order):
    """With K and V as views of one allocation, whose axes [K or V, pages, tokens, heads] lie in this order."""
    both = torch.stack(b[1:3]).permute(*order, 4).contiguous().permute(*map(order.index, range(4)), 4)
    return b._replace(k_cache=both[0], v_cache=both[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", [(6, 1), (4, 2)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (1, 0, 3, 2)])
def test_pages_of_128_in_both_layouts(heads, order, dtype):
    RUN.blocks(
        spread(batch((300, 6), (0, 9), (127, 2), heads=heads, page_size=128, dtype=dtype), order), 0.2, path=None
    )


@pytest.mark.parametrize("page_size", [4, 64, 256])
def test_other_pages_are_viewed_as_its_own(page_size):
    b = batch((250, 6), (121, 7), heads=(4, 2), page_size=page_size)
    assert gbsa._in_cann_pages(b.k_cache)[0].data_ptr() == b.k_cache.data_ptr()
    RUN.blocks(b, path=None)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_all_that_the_op_itself_rules_out(dtype, monkeypatch):
    monkeypatch.setattr(gbsa, "CHUNK_SLOTS", 100)
    b = batch((300, 8), (200, 2), page_size=128)
    b.block_indices[0, :4] = b.block_indices[0, 4:]  # Repeats.
    b.block_indices[1, ::2] = torch.tensor([-1, -7, 75, 2**30])  # Padding, and blocks that aren't complete.
    b.block_indices[3], b.request_ids[4], b.positions[5] = -1, -1, -1  # Rows with nothing.
    b.page_table[1, 1] = -1  # Among these rows' blocks, and under their tails.
    RUN.blocks(b._replace(**{name: x.to(dtype) for name, x in list(b._asdict().items())[3:]}), path=None)


def test_a_page_past_the_pool_makes_only_its_rows_nan():
    b = batch((100, 2), (100, 2), page_size=128)
    b.page_table[1] = 2
    assert block_sparse_attention(*b, backend="gbsa").isnan().flatten(1).all(1).tolist() == [False] * 2 + [True] * 2


def test_it_reads_no_tensor_on_the_host(monkeypatch):
    """These tensors have no data."""
    monkeypatch.setattr(gbsa, "run_op", lambda q, *_, **__: (q, q[..., :1].float()))
    monkeypatch.setattr("triton_qsa.core.machine.capturing", lambda _: True)
    b = batch((100, 2), page_size=128)
    assert chosen(b, backend="gbsa").backend == "gbsa"
    q, k, v, *selection = (x.to("meta") for x in b)
    assert gbsa.attend(gbsa.AttentionCall(q, k, v, gbsa.Blocks(*selection, 4), 1.0, True), None)[1].shape == (2, 6)


@pytest.mark.parametrize(
    ("caches", "options", "cause"),
    [
        (lambda k, v: (k[:, :64], v[:, :64]), {}, "dense pages"),
        (lambda k, v: (k, every_other(v, 1)), {}, "dense pages"),
        (lambda k, v: (k, v.transpose(1, 2).contiguous().transpose(1, 2)), {}, "lie alike"),
        (lambda k, v: (k, v), {"block_size": 8}, "blocks of 4"),
        (lambda k, v: (k, v), {"softmax_scale": 0}, "take 0 for its default"),
        (lambda k, v: (k, v), {"batch_invariant": True}, "doesn't promise"),
    ],
)
def test_what_it_declines(caches, options, cause):
    b = batch((200, 2), heads=(4, 2), page_size=128)
    with pytest.raises(RuntimeError, match=cause):
        block_sparse_attention(b.q, *caches(*b[1:3]), *b[3:], backend="gbsa", **options)


def test_it_has_no_token_op():
    with pytest.raises(RuntimeError, match="it has no sparse_attention"):
        sparse_attention(*batch((100, 2), page_size=128).as_slots(), backend="gbsa")


def test_auto_waits_for_a_pass(npu):
    b = batch((100, 2), heads=(2, 1), page_size=128)
    assert (chosen(b).backend, "hasn't passed" in chosen(b).reasons["gbsa"]) == ("cann", True)
    passes(SHAPE, "gbsa")
    assert (chosen(b).backend, explain(*b.as_slots()).backend, chosen(b, backend="cann").backend) == (
        "gbsa",
        "cann",
        "cann",
    )
    passes(SHAPE)
    assert chosen(b).backend == "triton"


@pytest.mark.parametrize("error", [1, 1.05])
def test_check_passes_it_only_if_it_is_right(npu, monkeypatch, capsys, error):
    monkeypatch.setattr(check, "check_trials", lambda *_, **__: [])
    monkeypatch.setattr(check, "_config_rows", lambda *_: [])
    wrap(
        monkeypatch, "gbsa", "attention", lambda run, call, config: (run(call, config)[0] * error, run(call, config)[1])
    )
    assert main(["check", *OPTIONS]) == (error != 1)
    assert "backend gbsa" in capsys.readouterr().out
    restart()
    assert chosen(batch((100, 2), heads=(2, 1), page_size=128)).backend == ("gbsa" if error == 1 else "cann")


def test_it_serves_where_tune_finds_it_fastest(npu, monkeypatch):
    def run(real, call, config):
        npu.now_us += 7
        return real(call, config)

    wrap(monkeypatch, "gbsa", "attention", run)
    monkeypatch.setitem(sys.modules, "cann_ops_nn", None)  # The stand-in clock doesn't run for the union form.
    monkeypatch.setattr(Attention, "axes", lambda *_: {})
    monkeypatch.delitem(TINY_WORKLOADS, "tiny chunk")
    assert main(["tune", *OPTIONS]) == 0
    restart()
    b = batch((70, 2), heads=(2, 1), top_k=16)
    assert (chosen(b).backend, explain(*b.as_slots()).backend) == ("gbsa", "triton")
