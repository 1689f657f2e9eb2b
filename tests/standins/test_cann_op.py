"""The stand-in is only worth what it enforces."""

import pytest
import torch

import tests.standins.cann_op  # noqa: F401


def call(selected=(0, 1), group=4, length=8, dim=512, **changes):
    key = torch.arange(length, dtype=torch.bfloat16).view(1, -1, 1, 1).repeat(1, 1, 1, dim)
    arguments = {
        "query": key.new_zeros(1, 1, group, dim),
        "key": key,
        "value": key + 100,
        "sparse_indices": torch.tensor(selected, dtype=torch.int32).view(1, 1, 1, -1),
        "scale_value": 1.0,
        "query_rope": key.new_zeros(1, 1, group, 64),
        "key_rope": key.new_zeros(1, length, 1, 64),
        "sparse_mode": 0,
        "attention_mode": 2,
    }
    return torch.ops.standin_npu.npu_sparse_flash_attention(**arguments | changes)[0][0, 0, 0, 0].item()


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"attention_mode": 0}, "attention_mode"),
        ({"dim": 256}, "dimension 512"),
        ({"key_rope": None}, "must be present"),
        ({"query_rope": torch.zeros(1, 1, 4, 32).bfloat16()}, "64 wide"),
        ({"key": torch.zeros(1, 8, 2, 512).bfloat16()}, "one KV head"),
        ({"query": torch.zeros(1, 1, 4, 512)}, "BF16 or FP16"),
        ({"query": torch.zeros(1, 1, 4, 1024).bfloat16()[..., :512]}, "contiguous"),
        ({"sparse_indices": torch.zeros(1, 1, 1, 0).int()}, "non-empty"),
        ({"group": 12}, "power of two"),
        ({"group": 256}, "at most 128"),
        ({"sparse_indices": torch.zeros(1, 1, 1, 2).long()}, "int32 indices"),
        ({"layout_kv": "PA_BSND", "return_softmax_lse": True}, "paged cache"),
    ],
)
def test_raises_like_the_real_op(changes, rule):
    with pytest.raises(RuntimeError, match=rule):
        call(**changes)


def test_is_silently_wrong_like_the_real_op():
    assert call((2, 4)) == 3  # The keys serve as the values.
    assert call((2, -1, 4)) == 2
    assert call((0, 0, 1, 1), length=2) == 0
    assert call((-1, -1)) != call((-1, -1))
