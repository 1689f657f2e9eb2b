"""Stands in for SGLang's model runner and scheduler, around its real QSA backend, KV pool and attention layer."""

import sys
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, patch

import torch

with suppress(RuntimeError):  # Beside a CPU build of torch, torchvision imports only once these exist.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

from sglang.srt.layers.attention import qwen_sparse_attn_backend as module
from sglang.srt.layers.attention.qsa import kernel
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.model_executor.forward_mode import ForwardMode

from triton_qsa.core.attention import reference

TOP_K, DIM = 512, 64
BUDGET = 4 * TOP_K


class LooksLikeCuda(torch.Tensor):
    """Sends SGLang down its CUDA branch, whose Triton kernels the interpreter can run.

    Its tensors on an NPU say the same, since it imports torch-npu's `transfer_to_npu`.
    """

    is_cuda = True


def install_sgl_kernel_npu(monkeypatch):
    """Its attention is SGLang's own reference here. Returns the list of its calls."""
    calls, attention = [], ModuleType("sgl_kernel_npu.operators.attention")
    attention.qsa_sparse_attention = lambda *a: calls.append(a) or kernel.qsa_sparse_attention_reference(*a)
    monkeypatch.setitem(sys.modules, attention.__name__, attention)
    monkeypatch.setattr("triton_qsa.integrations.sglang.policy.NPU_DIM", DIM)  # It is for these smaller heads.
    return calls


def pool_class(page_shape):
    """The NPU's pool shows its buffers as [pages, page_size, heads, dim] or as [slots, 1, heads, dim]."""

    class Pool(MHATokenToKVPool):
        def get_key_buffer(self, layer_id):
            return super().get_key_buffer(layer_id).unflatten(0, page_shape)

        def get_value_buffer(self, layer_id):
            return super().get_value_buffer(layer_id).unflatten(0, page_shape)

    return Pool


class Server:
    """`branch` is "cpu", "cuda", "npu" or "npu fia". Every request has the same room, on pages in no order."""

    def __init__(
        self, branch, heads=(6, 1), tokens=256, page_size=64, cache_dtype=torch.bfloat16, tp=(1, 0), block_size=4
    ):
        torch.manual_seed(0)
        self.branch, self.heads, self.block_size, requests = branch, heads, block_size, 4
        budget = TOP_K * block_size
        pages = -(-tokens // page_size)
        self.pool = QSATokenToKVPool(
            size=requests * pages * page_size,
            dtype=cache_dtype,
            page_size=page_size,
            head_num=heads[1],
            head_dim=DIM,
            full_attention_layer_ids=[0, 1],
            device="cpu",
            mamba_pool=None,
            qsa_index_kv_heads=1,
            qsa_index_head_dim=128,
            qsa_compress_ratio=block_size,
            qsa_token_topk=budget,
            num_request_slots=requests,
            qsa_max_rows_per_request=4,
            full_kv_pool_class={"npu": pool_class((-1, page_size)), "npu fia": pool_class((-1, 1))}.get(branch),
        )
        for buffer in (*self.pool.full_kv_pool.k_buffer, *self.pool.full_kv_pool.v_buffer):
            buffer.view(cache_dtype).copy_(torch.randn(buffer.shape))
        firsts = (1 + torch.randperm(requests * pages)).view(requests, pages, 1) * page_size
        self.table = (firsts + torch.arange(page_size)).flatten(1).int()

        indexer = {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": budget, "compress_ratio": block_size}
        model = SimpleNamespace(
            hf_text_config=SimpleNamespace(**{f"indexer_{name}": value for name, value in indexer.items()}),
            num_attention_heads=heads[0] * tp[0],
            get_total_num_kv_heads=lambda: heads[1],
            head_dim=DIM,
            dtype=torch.bfloat16,
        )
        runner = SimpleNamespace(
            token_to_kv_pool=self.pool,
            req_to_token_pool=SimpleNamespace(req_to_token=self.table, row_width=self.table.shape[1]),
            model_config=model,
            device="cpu",
            is_draft_worker=False,
        )
        self.parallel = SimpleNamespace(attn_tp_size=tp[0], attn_tp_rank=tp[1], dcp_enabled=False)
        with patch("triton_qsa.integrations.sglang.hooks.get_parallel", lambda: self.parallel):
            self.backend = module.QwenSparseAttnBackend(runner)
        self.layers = [RadixAttention(heads[0], DIM, 0.1, heads[1], layer_id) for layer_id in (0, 1)]

    def batch(self, mode, *requests, padding=0):
        """For (prefix, rows) requests. `padding` rows belong to none, as under data parallelism."""
        mode, (prefixes, rows) = ForwardMode[mode], torch.tensor(requests).T
        positions = torch.cat([torch.arange(prefix, prefix + count) for prefix, count in requests])
        lines = 3 - torch.arange(len(requests))
        lengths = prefixes if mode.is_target_verify() else prefixes + rows
        return SimpleNamespace(
            forward_mode=mode,
            batch_size=len(requests),
            req_pool_indices=lines,
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            extend_seq_lens=rows,
            extend_seq_lens_cpu=rows.tolist(),
            positions=torch.nn.functional.pad(positions, (0, padding)),
            input_ids=torch.zeros(len(positions) + padding),
            out_cache_loc=torch.nn.functional.pad(self.table[lines.repeat_interleave(rows), positions], (0, padding)),
            spec_info=SimpleNamespace(draft_token_num=int(rows[0]), num_tokens_per_req=int(rows[0])),
            rids=[str(line) for line in lines.tolist()],
            mrope_positions=None,
            attn_cp_metadata=None,
        )

    def inputs(self, batch):
        """q, k, v and the logical indices. A row's depend only on its request and position."""
        lines = batch.req_pool_indices.repeat_interleave(batch.extend_seq_lens).tolist()
        tensors, blocks = [], torch.full((len(lines), TOP_K), -1)
        for row, position in enumerate(batch.positions.tolist()):
            seeded = torch.Generator().manual_seed(position * 4 + lines[min(row, len(lines) - 1)])
            tensors.append(torch.randn(self.heads[0] + 2 * self.heads[1], DIM, generator=seeded))
            chosen = torch.randperm((position + 1) // self.block_size, generator=seeded)
            chosen = chosen[: min(TOP_K, len(chosen) - len(chosen) // 8)]
            blocks[row : row + 1, : len(chosen)] = chosen
        positions = batch.positions[: len(lines)]
        size = self.block_size
        logical = kernel.expand_qsa_block_indices(blocks, positions, positions + 1, size, TOP_K * size)
        parts = torch.stack(tensors).bfloat16().split([self.heads[0], self.heads[1], self.heads[1]], 1)
        return *(part.flatten(1) for part in parts), logical

    def running(self):
        """With an all-to-all that leaves everything where it is."""
        return patch.multiple(
            module,
            _is_npu=self.branch.startswith("npu"),
            get_parallel=lambda: self.parallel,
            qsa_all_to_all=lambda tensor, _: tensor,
        )

    def capture(self, rows):
        """From now on, decode has a graph's metadata."""
        zeros = torch.zeros
        with (
            self.running(),
            patch.multiple(module, maybe_create_verify_mask=Mock(), get_spec=Mock()),
            patch("torch.zeros", lambda *size, pin_memory=False, **options: zeros(*size, **options)),
        ):
            self.backend.init_cuda_graph_state(rows, rows)
            self.backend.init_forward_metadata_out_graph(self.batch("DECODE", *[(0, 1)] * rows), in_capture=True)

    def replay(self, batch):
        """As `forward`."""
        with self.running():
            self.backend.init_forward_metadata_out_graph(batch)
            inputs = self.inputs(batch)
            return self.attend(batch, *inputs), inputs[3]

    def attend(self, batch, q, k, v, logical, layer_id=0, **options):
        with (
            patch("sglang.srt.layers.radix_attention.get_attn_backend", lambda: self.backend),
            patch("sglang.srt.layers.radix_attention.padded_extend_real_tokens", lambda *_: None),
        ):
            q = q.as_subclass(LooksLikeCuda) if self.branch != "cpu" else q
            return self.layers[layer_id](q, k, v, batch, topk_indices=logical, **options).as_subclass(torch.Tensor)

    def forward(self, batch, change=lambda logical: logical, **options):
        """One layer's output, and the logical indices that it had."""
        with self.running():
            self.backend.init_forward_metadata(batch)
            *tensors, logical = self.inputs(batch)
            if layout := self.backend.forward_metadata.indexer_metadata.prefill_tp_layout:
                logical = logical[layout.attention_slice]
            return self.attend(batch, *tensors, change(logical), **options), change(logical)

    def expected(self, batch, logical, layer_id=0):
        """By the float64 oracle, from the pool as it is now."""
        lines = batch.req_pool_indices.repeat_interleave(batch.extend_seq_lens)
        slots = self.table[lines[:, None], logical.clamp(min=0)].masked_fill(logical < 0, -1).tolist()
        q = self.inputs(batch)[0].unflatten(1, (-1, DIM))
        buffers = self.pool.full_kv_pool.k_buffer, self.pool.full_kv_pool.v_buffer
        k, v = (buffer[layer_id].view(self.pool.dtype).float() for buffer in buffers)
        return reference.attention(q, k, v, slots + [[]] * (len(q) - len(slots)), 0.1)[0].flatten(1)
