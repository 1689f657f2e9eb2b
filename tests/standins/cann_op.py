"""A stand-in for `torch_npu.npu_sparse_flash_attention`, with torch-npu 2.10's schema.

It raises where the real op does, and is wrong where the real op is silently wrong.
"""

from types import ModuleType

import torch

SCHEMA = (
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, *, "
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, "
    'Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1, str layout_query="BSND", '
    'str layout_kv="BSND", int sparse_mode=3, int pre_tokens=9223372036854775807, '
    "int next_tokens=9223372036854775807, int attention_mode=0, bool return_softmax_lse=False) "
    "-> (Tensor, Tensor, Tensor)"
)


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"npu_sparse_flash_attention: {rule}")


def _attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    block_table=None,
    actual_seq_lengths_query=None,
    actual_seq_lengths_kv=None,
    query_rope=None,
    key_rope=None,
    sparse_block_size=1,
    layout_query="BSND",
    layout_kv="BSND",
    sparse_mode=3,
    pre_tokens=2**63 - 1,
    next_tokens=2**63 - 1,
    attention_mode=0,
    return_softmax_lse=False,
):
    _require(attention_mode == 2, "attention_mode must be 2")
    _require(not (return_softmax_lse and layout_kv == "PA_BSND"), "no softmax statistics with a paged cache")
    modelled = (layout_query, layout_kv, sparse_block_size, sparse_mode, block_table) == ("BSND", "BSND", 1, 0, None)
    _require(modelled, "the stand-in models unpaged BSND, sparse_block_size=1 and sparse_mode=0 only")
    _require(query_rope is not None and key_rope is not None, "the RoPE inputs must be present")
    floats = query, key, value, query_rope, key_rope
    _require(all(x.is_contiguous() and x.numel() for x in (*floats, sparse_indices)), "contiguous, non-empty tensors")
    _require({x.dtype for x in floats} in ({torch.bfloat16}, {torch.float16}), "BF16 or FP16")
    batch, rows, group, dim = query.shape
    length = key.shape[1]
    _require(dim == key.shape[3] == 512, "dimension 512")
    _require(key.shape == value.shape == (batch, length, 1, 512), "one KV head")
    _require(query_rope.shape == (batch, rows, group, 64) and key_rope.shape == (batch, length, 1, 64), "RoPE 64 wide")
    _require(group.bit_count() == 1 and group <= 128, "the group must be a power of two, at most 128")
    _require(sparse_indices.dtype == torch.int32 and sparse_indices.shape[:-1] == (batch, rows, 1), "int32 indices")
    lengths = [x for x in (actual_seq_lengths_query, actual_seq_lengths_kv) if x is not None]
    _require(all(x.dtype == torch.int32 and x.shape == (batch,) for x in lengths), "int32 lengths")

    out = torch.full_like(query, torch.nan)
    row_max, row_sum = (query.new_full((batch, 1, rows, group), torch.nan, dtype=torch.float32) for _ in range(2))
    for b in range(batch):
        kv_length = length if actual_seq_lengths_kv is None else int(actual_seq_lengths_kv[b])
        for row in range(rows if actual_seq_lengths_query is None else int(actual_seq_lengths_query[b])):
            read = sparse_indices[b, row, 0, :kv_length]
            read = read[(read < 0).cumsum(0) == 0]  # The gather stops at a negative index.
            _require(bool((read < kv_length).all()), "an index is past the cache")
            if len(read):  # A row with none is undefined.
                gathered = key[b, read, 0].float()  # It serves as `value` too.
                scores = (
                    query[b, row].float() @ gathered.T + query_rope[b, row].float() @ key_rope[b, read, 0].float().T
                )
                row_max[b, 0, row] = (scores * scale_value).amax(1)
                weights = (scores * scale_value - row_max[b, 0, row, :, None]).exp()
                row_sum[b, 0, row] = weights.sum(1)
                out[b, row] = weights.to(query.dtype).float() @ gathered / row_sum[b, 0, row, :, None]
    return (out, row_max, row_sum) if return_softmax_lse else (out, row_max.new_zeros(0), row_sum.new_zeros(0))


_library = torch.library.Library("standin_npu", "DEF")
_library.define(SCHEMA)
_library.impl("npu_sparse_flash_attention", _attention, "CompositeExplicitAutograd")


def make():
    module = ModuleType("torch_npu")
    module.calls = []

    def npu_sparse_flash_attention(*args, **kwargs):
        module.calls.append(dict(zip(("query", "key", "value", "indices", "scale"), args, strict=True)) | kwargs)
        return torch.ops.standin_npu.npu_sparse_flash_attention(*args, **kwargs)

    module.npu_sparse_flash_attention = npu_sparse_flash_attention
    return module
