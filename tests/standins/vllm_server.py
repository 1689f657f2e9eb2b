"""Stands in for vLLM's model runner, projections and NPU libraries, around vLLM-Ascend's real QSA layer.

Importing it does not import vLLM-Ascend. The first `Server` does.
"""

import os
import sys
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from triton_qsa.core.attention import reference
from triton_qsa.core.indexer import reference as index_reference

os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, although it has no driver.
os.environ["VLLM_PLUGINS"] = "triton_qsa"  # vLLM-Ascend's own need an NPU.
with suppress(RuntimeError):  # Beside a CPU build of torch, torchvision imports only once these exist.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

from vllm.models.qwen4_exp.amd import model  # noqa: F401

# isort: split
from vllm.models.qwen4_exp.amd import qsa as upstream
from vllm.models.qwen4_exp.common import qsa_indexer
from vllm.v1.attention.backend import CommonAttentionMetadata

PACKAGE = "vllm_ascend.models.qwen4_exp"
PAGE, DIM, INDEX_HEADS, INDEX_DIM = 128, 64, 4, 128
REQUESTS, MAX_ROWS = 4, 64


class _ClaimsAnNpu(torch.Tensor):
    device = type("Name", (str,), {"type": "npu"})("cpu")


def _on_npu(function):
    """vLLM-Ascend's Triton kernels run in the interpreter, once their launchers are past a check of the device."""
    return wraps(function)(lambda x, *args, **kwargs: function(x.as_subclass(_ClaimsAnNpu), *args, **kwargs))


@cache
def vllm_ascend():
    """Its modules, by their short names."""
    fakes = {name: MagicMock(__spec__=ModuleSpec(name, None)) for name in ("torch_npu", "acl", "acl.rt")}
    sys.modules.update(fakes)
    with patch.object(torch, "npu", MagicMock(), create=True):
        import_module("vllm_ascend.ops")
        names = "qsa", "gbsa", "attention_dispatch", "lightning_indexer", "hisparse"
        modules = SimpleNamespace(**{name: import_module(f"{PACKAGE}.{name}") for name in names})
    del sys.modules["torch_npu"]
    prepare = modules.gbsa.prepare_qsa_gbsa_inputs

    def sorted_by_torch(*args, **kwargs):
        """The interpreter lacks Ascend's sort."""
        blocks, counts, *rest = prepare(*args, sort_complete_groups=False, **kwargs)
        unused = torch.arange(blocks.shape[2]) >= counts[..., None]
        return blocks.masked_fill(unused, 2**30).sort().values.masked_fill(unused, -1), counts, *rest

    modules.gbsa.prepare_qsa_gbsa_inputs = sorted_by_torch
    modules.qsa.qsa_store_cache_rows_fused = _on_npu(modules.qsa.qsa_store_cache_rows_fused)
    indexer = modules.lightning_indexer
    indexer.pack_qsa_group_indices_npu = _on_npu(indexer.pack_qsa_group_indices_npu)
    return modules


def _without_projections(layer, *, vllm_config, layer_id, prefix, **_):
    """In place of the constructor of the layer's base class."""
    qsa, indexer = vllm_ascend().qsa, object.__new__(vllm_ascend().qsa.AscendQSAIndexer)
    for module in layer, indexer:
        torch.nn.Module.__init__(module)
    vars(indexer).update(layer_id=layer_id, index_n_heads=INDEX_HEADS, index_head_dim=INDEX_DIM, skip_topk=False)
    vars(indexer).update(token_topk=4 * vllm_config.top_k, compress_ratio=4, _update_and_compress=lambda *_, **__: None)
    indexer.raw_key_cache, indexer.compressed_key_cache = (SimpleNamespace(prefix="index") for _ in range(2))
    layer.num_heads, layer.num_kv_heads = vllm_config.heads
    layer.impl = qsa.AscendQSAImpl(layer.num_heads, DIM, DIM**-0.5, layer.num_kv_heads, "auto")
    vars(layer).update(head_dim=DIM, layer_name="main", attn_output_gate=False, indexer=indexer)
    layer.topk_indices_buffer = torch.full((MAX_ROWS, indexer.output_width), 2**20, dtype=torch.int32)


class Server:
    """One layer. Every request has the same room, on pages in no order, and the caches start full of random values."""

    def __init__(self, heads=(6, 1), heads_first=False, tokens=256, top_k=13, index_page=32):
        torch.manual_seed(0)
        self.modules, self.top_k = vllm_ascend(), top_k
        config = SimpleNamespace(
            heads=heads,
            top_k=top_k,
            model_config=SimpleNamespace(dtype=torch.bfloat16),
            cache_config=SimpleNamespace(cache_dtype="auto", kv_cache_dtype_skip_layers=[]),
            parallel_config=SimpleNamespace(prefill_context_parallel_size=1, decode_context_parallel_size=1),
            attention_config=SimpleNamespace(hisparse_config=None),
        )
        with patch.object(upstream.Qwen4ExpQSAAttention, "__init__", _without_projections):
            self.layer = self.modules.qsa.AscendQwen4ExpQSAAttention(
                vllm_config=config, config=config, layer_id=3, prefix="layers.3.self_attn"
            )

        self.table, self.index_table = (
            torch.randperm(REQUESTS * tokens // size).view(REQUESTS, -1).int() for size in (PAGE, 4 * index_page)
        )
        page = (heads[1], PAGE) if heads_first else (PAGE, heads[1])
        self.layer.kv_cache = torch.randn(self.table.numel(), 2, *page, DIM).bfloat16().unbind(1)
        self.k, self.v = (x.transpose(1, 2) if heads_first else x for x in self.layer.kv_cache)
        self.keys = self._integers(self.index_table.numel(), index_page, 1)
        self.layer.indexer.compressed_key_cache.kv_cache = self.keys

    def _integers(self, *shape):
        """Their scores are exact, and positive, so that no two are tied."""
        return (torch.randn(*shape, INDEX_DIM) * 32 + 16).round().bfloat16()

    def batch(self, *requests, prefill=0, padding=0):
        """For (prefix, rows) requests, of which the last `prefill` don't decode. `padding` rows belong to none."""
        prefixes, counts = torch.tensor(requests).T
        bounds, lengths = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), (prefixes + counts).int()
        rows, decodes = int(bounds[-1]) + padding, len(requests) - prefill
        common = CommonAttentionMetadata(
            query_start_loc=bounds, query_start_loc_cpu=bounds, seq_lens=lengths, num_reqs=len(requests),
            num_actual_tokens=rows, max_query_len=int(counts.max()), max_seq_len=2**17,
            block_table_tensor=self.index_table[: len(requests)], slot_mapping=torch.zeros(rows, dtype=torch.int64),
        )  # fmt: skip
        buffers = (torch.zeros(MAX_ROWS, dtype=kind) for kind in (torch.int32, torch.int64) * 2)
        sizes = {"storage_block_size": self.keys.shape[1], "compress_ratio": 4}
        owners, positions, visible, index_slots = qsa_indexer._build_qsa_metadata_torch(common, *buffers, **sizes)
        index = qsa_indexer.QSAIndexerMetadata(
            common.block_table_tensor, index_slots, lengths, bounds, owners, positions, visible, None, None, rows,
            decodes, int(bounds[decodes]), prefill, rows - int(bounds[decodes]), common.max_query_len, 1,
            common.max_seq_len, **sizes,
        )  # fmt: skip
        table, plan, dispatch = self.table[: len(requests)], None, self.modules.attention_dispatch
        if prefill:
            plan = dispatch.build_qsa_request_plan(bounds, rows, torch.arange(len(requests)) >= decodes)
            plan = dispatch.prepare_qsa_union_batches(plan, lengths, table, candidate_slots=self.top_k)
        slots = (table[owners, positions // PAGE] * PAGE + positions % PAGE).masked_fill(positions < 0, -1)
        main = SimpleNamespace(num_actual_tokens=rows, block_table=table, slot_mapping=slots, qsa_request_plan=plan)
        main.max_query_len = common.max_query_len
        heads = self.layer.num_heads, self.layer.num_kv_heads, self.layer.num_kv_heads
        q, k, v = (torch.randn(rows, count, DIM).bfloat16() for count in heads)
        return SimpleNamespace(main=main, index=index, q=q, k=k, v=v, index_q=self._integers(rows, INDEX_HEADS))

    def forward(self, batch, draft=False):
        """Selects unless it is a draft step, stores K and V, and attends."""
        self.layer.indexer.skip_topk, out = draft, torch.full_like(batch.q, torch.nan)
        context = SimpleNamespace(attn_metadata={"main": batch.main, "index": batch.index})
        projected = {"projected_index_query": batch.index_q, "projected_index_key": batch.index_q[:, :1]}
        with patch.object(self.modules.qsa, "get_forward_context", lambda: context):
            self.layer._run_qsa(batch.q, batch.index.logical_positions, batch.q, batch.k, batch.v, out, **projected)
        return out

    def selection(self, batch):
        return self.layer.topk_indices_buffer[: len(batch.q)]

    def expected_blocks(self, batch):
        """By the reference, each row's in ascending order."""
        keys = self.keys[self.index_table].flatten(0, 2)
        starts = batch.index.token_to_req * (len(keys) // REQUESTS)
        ends = starts + (batch.index.logical_positions + 1) // 4
        rows = index_reference.select(batch.index_q, keys, starts.tolist(), ends.tolist(), self.top_k)
        return [[block for block in row if block >= 0] for row in rows]

    def expected(self, batch):
        """By the float64 oracle, on the tokens that vLLM-Ascend's own preparation says CANN would read."""
        index, table = batch.index, batch.main.block_table
        given = self.selection(batch), index.logical_positions, index.seq_lens, index.token_to_req, table, 1
        blocks, counts, lengths, _, tables = self.modules.gbsa.prepare_qsa_gbsa_inputs(*given)
        slots = []
        for own, count, length, pages in zip(blocks[0].tolist(), counts[0], lengths, tables.tolist(), strict=True):
            tokens = [4 * block + i for block in own[:count] for i in range(4)] + list(range(length // 4 * 4, length))
            slots.append([pages[token // PAGE] * PAGE + token % PAGE for token in tokens])
        return reference.attention(batch.q, self.k, self.v, slots)[0]
