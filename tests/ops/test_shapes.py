"""Both ops, on every backend, over the shapes and layouts that they promise."""

import pytest
import torch

from tests.support import batch, every_other
from triton_qsa.core.sizes import SHIPPED_SHAPES

OTHER_SHAPES = [pytest.param(own, marks=pytest.mark.sweep) for own in SHIPPED_SHAPES if own not in ((24, 2), (3, 1))]


@pytest.mark.parametrize("heads", SHIPPED_SHAPES, ids=str)
def test_shipped_shape_with_one_row(run, heads):
    run.both(batch((301, 1), heads=heads, dim=256), path="tile")


@pytest.mark.parametrize("heads", [(24, 2), (3, 1), *OTHER_SHAPES], ids=str)
def test_shipped_shape_with_257_rows(run, heads):
    run.blocks(batch((40, 257), heads=heads, dim=256, top_k=7), path="tile")


def test_full_width_past_the_budget(run):
    run.both(batch((6016, 3), heads=(12, 1), dim=256, top_k=512), path="tile")


@pytest.mark.parametrize(("heads", "path"), [((3, 3), "tile"), ((10, 2), "tile"), ((40, 1), "tile"), ((129, 1), "row")])
def test_other_groups(run, heads, path):
    if heads[0] > 128 and run.backend == "cann":
        pytest.skip("the CANN backend declines this")
    run.both(batch((50, 6), heads=heads), path=path)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dims_and_dtypes(run, dim, dtype):
    run.both(batch((90, 5), dim=dim, dtype=dtype), path="tile")


@pytest.mark.parametrize("top_k", [1, 5, 513])
def test_any_top_k(run, top_k):
    run.both(batch((7, 2), top_k=top_k), path="tile")


@pytest.mark.parametrize(("scale", "path"), [(None, "tile"), (0.3, "tile"), (2, "tile"), (0.0, "row"), (-0.2, "row")])
def test_scales(run, scale, path):
    run.both(batch((90, 4)), scale, path=path)


def test_very_large_scores(run):
    b = batch((700, 4), top_k=160)
    run.both(b._replace(q=b.q * 300), path="tile")


def test_int64_indices(run):
    b = batch((90, 5))
    wide = b._replace(**{name: getattr(b, name).long() for name in b._fields[3:]})
    narrow = b._replace(**{name: getattr(b, name).int() for name in b._fields[3:]})
    assert torch.equal(run.blocks(wide, path="tile"), run.blocks(narrow, path="tile"))
    run.slots(*b[:3], b.as_slots()[3].long(), path="tile")


LAYOUTS = {
    "halves of the last axis": lambda k, v: torch.cat([k, v], -1).chunk(2, -1),
    "halves of each slot": lambda k, v: torch.stack([k, v], 2).unbind(2),
    "halves of each page": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "heads first, in K only": lambda k, v: (k.transpose(1, 2).contiguous().transpose(1, 2), v),
    "strided last axis": lambda k, v: (every_other(k, 3), every_other(v, 3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_caches_give_the_same_bits(run, layout):
    b = batch((200, 3), heads=(4, 2))
    if layout == "strided last axis" and (run.backend, b.q.device.type) == ("triton", "npu"):
        pytest.skip("the Triton backend declines this on an NPU")
    k, v = LAYOUTS[layout](b.k_cache, b.v_cache)
    assert not k.is_contiguous()
    expected = run.blocks(b, path="tile")
    assert torch.equal(run.both(b._replace(k_cache=k, v_cache=v), path="tile")[0], expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_strided_queries_and_indices(run, axis):
    b = batch((200, 4), (70, 4), heads=(4, 2))
    names = ("q", *b._fields[3:])
    strided = b._replace(**{n: every_other(getattr(b, n), min(axis, getattr(b, n).ndim - 1)) for n in names})
    assert torch.equal(run.blocks(strided, path="tile"), run.blocks(b, path="tile"))
    run.slots(*strided[:3], every_other(b.as_slots()[3], min(axis, 1)), path="tile")


def test_every_form_of_the_pool_gives_the_same_bits(run):
    q, k, v, slots = batch((200, 5)).as_slots()
    expected = run.slots(q, k, v, slots, path="tile")
    for shape in [(-1, 1, 64), (-1, 1, 1, 64), (-1, 2, 1, 64)]:
        assert torch.equal(run.slots(q, k.view(shape), v.view(shape), slots, path="tile"), expected)
