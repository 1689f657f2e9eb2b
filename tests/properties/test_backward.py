"""Random backward passes, against autograd through the reference. The workspace starts as NaN."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.strategies import dims, draw_indices, draw_selection, floats, seeds, sizes
from tests.support import tensors
from triton_qsa import block_sparse_attention, sparse_attention
from triton_qsa.core.attention.reference import expand_blocks

heads = st.sampled_from([(1, 1), (2, 1), (6, 2), (12, 1), (24, 2), (17, 1), (120, 3)])


def draw_launch(draw, train, cores, configure):
    cores(draw(st.sampled_from([1, 2, 20])))
    if not train.fused:
        configure(segment=draw(st.sampled_from([512, 256])), max_context=draw(st.sampled_from([4.0, 0.0])))


@given(seeds, st.data())
def test_the_block_op_and_the_token_op(train, cores, configure, seed, data):
    torch.manual_seed(seed)
    page_size = data.draw(st.sampled_from([64, 64, 4, 6]))
    selection, pages = draw_selection(data.draw, page_size, 4)
    selection = [draw_indices(data.draw, x) for x in selection]
    slots = expand_blocks(*selection, page_size)
    faulty = [max(row, default=0) >= pages * page_size for row in slots]  # They would only make their gradients NaN.
    selection[2][faulty], slots = -1, [[] if fault else row for fault, row in zip(faulty, slots, strict=True)]
    q, k, v = tensors(len(slots), pages * page_size, data.draw(heads), data.draw(dims), data.draw(floats))
    op, qkv = block_sparse_attention, (q, k.unflatten(0, (pages, -1)), v.unflatten(0, (pages, -1)))
    if data.draw(st.booleans()):
        width = max(map(len, slots))
        # The slots of a very negative page wouldn't fit int64.
        padded = [[max(slot, -(2**62)) for slot in row] + [-1] * (width - len(row)) for row in slots]
        op, selection = sparse_attention, [draw_indices(data.draw, padded)]
    draw_launch(data.draw, train, cores, configure)
    train.gradients(op, qkv, selection, slots, path=None, lse=data.draw(st.booleans()))


@given(seeds, st.lists(sizes(70), max_size=4), st.data())
def test_the_packed_op(train, cores, configure, seed, lengths, data):
    torch.manual_seed(seed)
    draw_launch(data.draw, train, cores, configure)
    options = {"top_k": data.draw(sizes(20)), "padding": data.draw(sizes(3)), "dtype": data.draw(floats)}
    train.pack(lengths, data.draw(heads), data.draw(dims), path=None, **options)
