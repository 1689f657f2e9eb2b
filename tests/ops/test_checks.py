import re

import pytest
import torch

from tests.support import batch
from triton_qsa import block_sparse_attention, explain, sparse_attention

BAD_TENSORS = [
    ("q", lambda x: x[0], ValueError, "q must be [rows, q_heads, dim], but has shape [4, 64]"),
    ("q", lambda x: x.float(), TypeError, "q must be torch.bfloat16 or torch.float16, but is torch.float32"),
    ("q", lambda x: x.tolist(), TypeError, "q must be a torch.Tensor, but is a list"),
    ("q", lambda x: x[:, :3], ValueError, "q's heads must be a positive multiple of k_cache's 2 heads, but are 3"),
    ("q", lambda x: x[..., :32], ValueError, "one positive head dimension, but have 32 and 64"),
    ("k_cache", lambda x: x[0, 0], ValueError, "[pages, page_size, kv_heads, dim], but has shape [2, 64]"),
    ("k_cache", lambda x: x.to("meta"), ValueError, "k_cache must be on q's device"),
    ("v_cache", lambda x: x.half(), TypeError, "v_cache must be torch.bfloat16, but is torch.float16"),
    ("v_cache", lambda x: x[:, :8], ValueError, "v_cache must have k_cache's shape, [1, 64, 2, 64], but has [1, 8, "),
]
BAD_SLOTS = [
    ("token_slots", lambda x: x[0], ValueError, "token_slots must be [rows, width], but has shape [35]"),
    (
        "token_slots",
        lambda x: x.short(),
        TypeError,
        "token_slots must be torch.int32 or torch.int64, but is torch.int16",
    ),
    ("token_slots", lambda x: x[:2], ValueError, "token_slots must have q's 3 rows, but has 2"),
]
BAD_BLOCKS = [
    ("k_cache", lambda x: x[0], ValueError, "k_cache must be [pages, page_size, kv_heads, dim], but"),
    ("block_indices", lambda x: x[:1], ValueError, "block_indices must have q's 3 rows, but has 1"),
    ("page_table", lambda x: x[0], ValueError, "page_table must be [requests, pages], but has shape [1]"),
    ("request_ids", lambda x: x.to("meta"), ValueError, "request_ids must be on q's device"),
    ("positions", lambda x: x.float(), TypeError, "positions must be torch.int32 or torch.int64"),
    ("block_size", lambda _: 0, ValueError, "block_size must be positive, but is 0"),
    ("block_size", lambda _: 4.0, TypeError, "block_size must be an int, but is a float"),
    ("softmax_scale", lambda _: torch.nan, ValueError, "softmax_scale must be finite, but is nan"),
    ("softmax_scale", lambda _: "1", TypeError, "softmax_scale must be a float or None, but is a str"),
    (
        "backend",
        lambda _: "cuda",
        ValueError,
        "backend must be one of ['auto', 'triton', 'gbsa', 'cann', 'torch'], but is 'cuda'",
    ),
]


@pytest.mark.parametrize("function", [sparse_attention, explain])
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_TENSORS + BAD_SLOTS)
def test_token_op_names_the_bad_argument(function, name, spoil, error, message):
    names = "q", "k_cache", "v_cache", "token_slots"
    arguments = dict(zip(names, batch((40, 3), heads=(4, 2)).as_slots(), strict=True))
    with pytest.raises(error, match=re.escape(message)):
        function(**{**arguments, name: spoil(arguments[name])})


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_TENSORS + BAD_BLOCKS)
def test_block_op_names_the_bad_argument(name, spoil, error, message):
    arguments = batch((40, 3), heads=(4, 2))._asdict()
    with pytest.raises(error, match=re.escape(message)):
        block_sparse_attention(**{**arguments, name: spoil(arguments.get(name))})
