"""Stand-ins for CANN 9.3's GenericBlockSparseAttention, its maker of unions, and LightningIndexerV2.

They raise on all that Huawei's page for the first op rules out. The other two are known only from vLLM-Ascend's calls,
so the layout of a union's mask here is made up.
"""

import sys
from types import ModuleType, SimpleNamespace

import torch

PAGE = 128
_SCHEDULED = (
    *("cu_seqlens_q", "seqused_q", "seqused_kv", "layout_q", "layout_kv", "layout_sparse_pattern", "mask_mode"),
    *("quant_mode", "softmax_precision", "residual_block_mode", "is_consistent_topk", "win_left", "win_right"),
)
_DEFAULTS = {"is_consistent_topk": False, "win_left": -1, "win_right": -1, "dst_type_max": 0}


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"the stand-in for CANN 9.3: {rule}")


def _given(options):
    return {name: x for name, x in options.items() if x is not None and (name, x) not in _DEFAULTS.items()}


def _as_lists(*values):
    return [x.tolist() if torch.is_tensor(x) else x for x in values]


def _schedule(blocks, counts, q_heads, kv_heads, dim, block_shape, *, max_seqlen_q=-1, max_seqlen_kv=-1, **options):
    options = _given(options)
    _require(set(options) <= set(_SCHEDULED), "an unknown keyword")
    _require(max_seqlen_q >= options["cu_seqlens_q"].diff().max(), "max_seqlen_q is too low")
    _require(max_seqlen_kv >= options["seqused_kv"].max(), "max_seqlen_kv is too low")
    return _as_lists(blocks, counts, q_heads, kv_heads, dim, block_shape, *map(options.get, _SCHEDULED))


def _dense_pages(cache, layout):
    _require(cache.ndim == 4 and cache.shape[1 if layout == "PA_BBND" else 2] == PAGE, "pages of 128 tokens")
    _require(cache.stride()[1:] == torch.empty(cache.shape[1:], device="meta").stride(), "dense pages")
    return cache if layout == "PA_BBND" else cache.transpose(1, 2)


def _attention(q, k, v, blocks, counts, block_shape, *, metadata, block_table, softmax_scale=0.0, **options):
    options = _given(options)
    mask, needs_lse = options.pop("attn_mask", None), options.pop("return_softmax_lse", False)
    _require(set(options) <= set(_SCHEDULED), "an unknown keyword")
    k, v = (_dense_pages(cache, options["layout_kv"]) for cache in (k, v))
    (_, q_heads, dim), kv_heads = q.shape, k.shape[2]
    same = _as_lists(blocks, counts, q_heads, kv_heads, dim, block_shape, *map(options.get, _SCHEDULED))
    _require(metadata == same, "the metadata must be made from the same arguments")
    _require({q.dtype, k.dtype, v.dtype} in ({torch.bfloat16}, {torch.float16}), "BF16 or FP16")
    _require(dim <= 256 and q_heads // kv_heads <= 128, "too large a head or group")
    _require((options["layout_q"], options["layout_sparse_pattern"], options["quant_mode"]) == ("TND", 4, 0), "modes")
    bounds, lengths = options["cu_seqlens_q"], options["seqused_kv"]
    _require(bounds.dtype == torch.int64, "int64 bounds")
    _require({x.dtype for x in (blocks, counts, block_table, lengths)} == {torch.int32}, "int32 indices")
    _require(all(x.is_contiguous() for x in (q, blocks, counts, bounds, lengths)), "contiguous tensors")
    _require(len(blocks) == kv_heads and blocks.shape[:2] == counts.shape, "a list for each KV head")
    _require(len(block_table) == len(lengths) == len(bounds) - 1 and bounds[-1] == len(q), "a line for each request")
    modes = block_shape, options["mask_mode"], options["residual_block_mode"], mask is None
    _require(modes in (([1, 4], 1, 1, True), ([8, 4], 3, 0, False)), "it models the plain and the union form only")

    out, lse = torch.full_like(q, torch.nan), q.new_full((len(q), q_heads, 1), torch.nan, dtype=torch.float32)
    first_list, group = 0, q_heads // kv_heads
    for table, length, start, end in zip(block_table, lengths.tolist(), bounds.tolist(), bounds[1:].tolist()):  # noqa: B905
        _require(length >= end - start or not length, "a request has fewer tokens than rows")  # 0 is padding.
        for row, head in ((row, head) for row in range(start, end) for head in range(kv_heads)):
            at, lane = divmod(row - start, block_shape[0])
            listed = blocks[head, first_list + at, : counts[head, first_list + at]].long()
            _require((listed >= 0).all() and (listed.diff() > 0).all(), "blocks must be distinct and ascending")
            tokens, visible = (listed[:, None] * 4 + torch.arange(4)).flatten(), length - (end - 1 - row)
            if mask is None:
                _require((tokens < visible).all(), "a listed block isn't complete")
                tokens = torch.cat([tokens, torch.arange(visible // 4 * 4, visible)])
            else:
                tokens = tokens[mask[head, first_list + at, lane, : len(tokens)]]
            pages, heads = table[tokens // PAGE].long(), slice(head * group, (head + 1) * group)
            _require((pages >= 0).all(), "a negative page")
            scores = q[row, heads].float() @ k[pages, tokens % PAGE, head].float().T * (softmax_scale or dim**-0.5)
            out[row, heads] = scores.softmax(1) @ v[pages, tokens % PAGE, head].float()
            lse[row, heads, 0] = scores.logsumexp(1)
        first_list += -(-(end - start) // block_shape[0])
    return out, lse if needs_lse else lse.new_zeros(0)


def _unions(blocks, counts, *, cu_sqlen_q, seq_used_kv, max_q_seqlen, max_kv_seqlen, **options):
    modes = {"block_shape": (1, 4), "union_size": 8, "mask_type": 1, "residual_block_mode": 1}
    _require(options == modes | {"is_input_idx_sorted": False} and blocks.is_contiguous(), "modes")
    bounds = cu_sqlen_q.tolist() if max_q_seqlen < 0 else range(0, blocks.shape[1] + 1, max_q_seqlen)
    lengths = seq_used_kv.tolist() if max_kv_seqlen < 0 else [max_kv_seqlen] * (len(bounds) - 1)
    unions, masks, room = [], [], 8 * (blocks.shape[2] + 1)
    for length, start, end in zip(lengths, bounds, bounds[1:]):  # noqa: B905
        for first in range(start, end, 8):
            rows = []
            for row in range(first, min(first + 8, end)):
                visible, own = length - (end - 1 - row), blocks[0, row, : counts[0, row]].tolist()
                tokens = {4 * block + i for block in own if 0 <= block < visible // 4 for i in range(4)}
                rows.append(tokens | set(range(visible // 4 * 4, visible)))
            unions.append(sorted({token // 4 for tokens in rows for token in tokens}))
            masks.append(torch.zeros(8, 4 * room, dtype=torch.bool))
            for lane, tokens in enumerate(rows):
                wanted = [4 * block + i in tokens for block in unions[-1] for i in range(4)]
                masks[-1][lane, : len(wanted)] = torch.tensor(wanted)
    padded = torch.tensor([union + [-1] * (room - len(union)) for union in unions], dtype=torch.int32)
    return padded[None], (padded >= 0).sum(1, dtype=torch.int32)[None], torch.stack(masks)[None]


def _index_schedule(heads, key_heads, dim, top_k, *, batch_size, **options):
    _require((key_heads, dim) == (1, 128), "one key head of dimension 128")
    return _as_lists(heads, top_k, batch_size, *options.values())


def _indexer(q, keys, weights, top_k, *, block_table, metadata, return_value, **options):
    _require(metadata == _as_lists(q.shape[1], top_k, len(block_table), *options.values()), "other metadata")
    _require(keys.shape[1:] in ((32, 1, 128), (128, 1, 128)) and weights.dtype == torch.float32, "keys and weights")
    _require([options[name] for name in ("layout_q", "layout_k", "mask_mode")] == ["TND", "PA_BBND", 3], "modes")
    bounds, complete, rest = (options[name] for name in ("cu_seqlens_q", "seqused_k", "cmp_residual_k"))
    _require({x.dtype for x in (bounds, complete, rest, block_table)} == {torch.int32}, "int32 indices")
    out, ratio = q.new_full((len(q), 1, top_k), -1, dtype=torch.int32), options["cmp_ratio"]
    for table, length, start, end in zip(block_table, complete * ratio + rest, bounds, bounds[1:]):  # noqa: B905
        for row in range(start, end):
            own = keys[table].flatten(0, 2)[: max(length - (end - 1 - row), 0) // ratio]
            scores = weights[row] @ (q[row].float() @ own.float().T).relu()
            out[row, 0, : min(top_k, len(own))] = scores.argsort(descending=True, stable=True)[:top_k]
    return out, None


def install(monkeypatch):
    """Returns the list of the names of the ops that run, the schedules aside."""
    calls = []

    def noted(name, op):
        return lambda *args, **kwargs: calls.append(name) or op(*args, **kwargs)

    path = "cann_ops_transformer.ops.attention.generic_block_sparse_attention"
    modules = {name: ModuleType(name) for name in ("cann_ops_nn", *(path.rsplit(".", n)[0] for n in range(4)))}
    modules[path].generic_block_sparse_attention_metadata = _schedule
    modules[path].generic_block_sparse_attention = noted("gbsa", _attention)
    modules["cann_ops_nn"].union_sparse_gen = noted("unions", _unions)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    ops = SimpleNamespace(lightning_indexer_metadata=_index_schedule, lightning_indexer=noted("indexer", _indexer))
    monkeypatch.setattr(torch.ops, "cann_ops_transformer", ops, raising=False)
    return calls
