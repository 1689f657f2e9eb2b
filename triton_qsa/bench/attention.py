"""Inputs for attention, in both its forms, and what is timed on them."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from triton_qsa.backends import TORCH
from triton_qsa.bench import cann_peers
from triton_qsa.bench.catalogue import PAGE_SIZE
from triton_qsa.bench.inputs import Call, Inputs, Suite, UnsuitedError
from triton_qsa.bench.workloads import Batch, fill_batch, runs, scatter
from triton_qsa.core import machine, peers
from triton_qsa.core.attention import reference
from triton_qsa.core.attention.arguments import Blocks
from triton_qsa.core.attention.paths import CANN_PAGE_SIZE
from triton_qsa.core.machine import SOCS_950
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import is_decode
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

MAX_HEAD_ERROR = 0.02  # Relative L2 of one head of one row, between two rounded results.


class AttentionInputs(Inputs):
    """`batch` and `slots` are the two forms' arguments."""

    def __init__(self, batch: Batch, scattered: bool = False) -> None:
        self.batch, self.scattered, self.device = batch, scattered, batch.q.device
        q, k_cache, v_cache, token_slots = batch.as_slots()
        if scattered:
            token_slots = scatter(token_slots.cpu(), k_cache.shape[:2].numel()).to(q.device)
        self.slots = q, k_cache, v_cache, token_slots
        self.useful_flops = 4 * q.shape[1] * q.shape[2] * int((token_slots >= 0).sum())
        super().__init__(len(q))

    def error(self, result: Sequence[Tensor]) -> float:
        return reference.relative_l2(result[0][self.sampled_rows], self._expected[0])

    def _take_sample(self) -> None:
        batch, rows = self.batch, self.sampled_rows
        if self.scattered:
            listed = self.slots[3][rows].tolist()
        else:
            selection = batch.block_indices[rows], batch.page_table, batch.request_ids[rows], batch.positions[rows]
            listed = reference.expand_blocks(*selection, batch.k_cache.shape[1])
        self._expected = reference.attention(batch.q[rows], batch.k_cache, batch.v_cache, listed)

    def _sample_fault(self, result: Sequence[Tensor]) -> str | None:
        return reference.mismatch([x[self.sampled_rows] for x in result], self._expected)

    def _by_torch(self) -> Tensor:
        return cast(Tensor, sparse_attention(*self.slots, backend=TORCH))

    def _wrong_rows(self, result: Sequence[Tensor], whole: Tensor) -> Tensor:
        errors, sizes = (x.float().norm(dim=2) for x in (result[0] - whole, whole))
        return (~(errors <= MAX_HEAD_ERROR * sizes)).any(1)


def random_batch(shape: Shape, blocks: Blocks, device: torch.device) -> Batch:
    """Its pool is also a whole number of the pages that CANN's paged op reads."""
    heads, dtype = (shape.q_heads, shape.kv_heads), getattr(torch, shape.dtype)
    return fill_batch(blocks, heads, shape.dim, dtype=dtype, device=device, pool_step=CANN_PAGE_SIZE // PAGE_SIZE)


def _make_inputs(shape: Shape, blocks: Blocks, scattered: bool, device: torch.device) -> AttentionInputs:
    return AttentionInputs(random_batch(shape, blocks, device), scattered)


def _blocks(inputs: AttentionInputs) -> Batch:
    if inputs.scattered:
        raise UnsuitedError("it takes blocks, and these are single slots")
    return inputs.batch


def _block_op(backend: str, inputs: AttentionInputs) -> Call:
    return partial(block_sparse_attention, *_blocks(inputs), backend=backend)


def _token_op(backend: str, inputs: AttentionInputs) -> Call:
    return partial(sparse_attention, *inputs.slots, backend=backend)


def _flat(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """K and V by slot, and each request's slot for each position."""
    page_size = batch.k_cache.shape[1]
    within = torch.arange(page_size, dtype=torch.int32, device=batch.q.device)
    table = (batch.page_table[:, :, None] * page_size + within).flatten(1)
    return batch.k_cache.flatten(0, 1), batch.v_cache.flatten(0, 1), table


def _sgl_kernel_npu_attention(module: str, function: str, inputs: AttentionInputs) -> Call:
    attention = getattr(import_module(f"sgl_kernel_npu.{module}"), function)
    q, _, _, token_slots = inputs.slots
    k, v, _ = _flat(inputs.batch)
    return partial(attention, q, k, v, _valid_first(token_slots), q.shape[2] ** -0.5)


def _sgl_kernel_npu_prefill(inputs: AttentionInputs) -> Call:
    prefill = import_module("sgl_kernel_npu.operators.attention").qsa_prefill
    if machine.device_name(inputs.device).startswith(SOCS_950):
        raise ValueError("it isn't built for the Ascend 950")
    batch = _blocks(inputs)
    k, v, table = _flat(batch)
    calls = [  # It takes one request at a time.
        partial(prefill, batch.q[rows], k, v, batch.block_indices[rows], table, table.new_tensor([request]).long(),
                length, length - (rows.stop - rows.start))
        for rows, request, length in runs(batch.request_ids, batch.positions)
    ]  # fmt: skip
    return calls[0] if len(calls) == 1 else lambda: torch.cat([call() for call in calls])


def _valid_first(indices: Tensor) -> Tensor:
    """As SGLang lays them out."""
    return indices.gather(1, (indices < 0).float().argsort(dim=1, stable=True))


def _sglang_operands(inputs: AttentionInputs) -> tuple[Any, Batch, Tensor]:
    """SGLang's kernels, and the logical positions that they take."""
    kernels = import_module("sglang.srt.layers.attention.qsa.sparse_attn")
    batch = _blocks(inputs)
    in_order = torch.arange(batch.page_table.shape[1], device=batch.q.device).expand_as(batch.page_table)
    return kernels, batch, _valid_first(batch._replace(page_table=in_order).as_slots()[3])


def _sglang_prefill(inputs: AttentionInputs) -> Call:
    kernels, batch, positions = _sglang_operands(inputs)
    k, v, table = _flat(batch)
    rows, requests, lengths = zip(*runs(batch.request_ids, batch.positions), strict=True)
    counts = [run.stop - run.start for run in rows]
    extents = table.new_tensor([0, *accumulate(counts)]), table.new_tensor(lengths)
    arguments = batch.q, k, v, table[list(requests)], positions, *extents, batch.q.shape[2] ** -0.5
    return partial(kernels.sparse_gqa_paged_prefill_triton, *arguments, max_q=max(counts))


def _sglang_decode(inputs: AttentionInputs) -> Call:
    kernels, batch, positions = _sglang_operands(inputs)
    if not is_decode(len(batch.q), len(batch.page_table)):
        raise ValueError("it is for decode and verify")
    arguments = batch.request_ids, positions, batch.positions.int() + 1, batch.q.shape[2] ** -0.5
    return partial(kernels.sparse_gqa_decode_splitk_triton, batch.q, *_flat(batch), *arguments)


SUITE = Suite(
    _make_inputs,
    ours={"block": _block_op, "token": _token_op},
    peers={
        "npu": {
            peers.SGL_KERNEL_NPU: partial(_sgl_kernel_npu_attention, "operators.attention", "qsa_sparse_attention"),
            peers.SGL_FLASH_NEXT: partial(
                _sgl_kernel_npu_attention, "qwen3_8_flash_next.qsa_sparse_attention", "sparse_attention"
            ),
            "sgl_kernel_npu qsa_prefill": _sgl_kernel_npu_prefill,
            peers.UNION_GBSA: lambda inputs: cann_peers.union_attention(_blocks(inputs)),
        },
        "cuda": {peers.SGLANG_PREFILL: _sglang_prefill, "SGLang decode": _sglang_decode},
    },
)
