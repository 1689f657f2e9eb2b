"""What the benchmark times: our ops, and the peers. Each takes inputs in its own form, prepared outside the timing.

A peer that isn't installed raises ImportError, and one that can't take the inputs raises ValueError.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from triton_qsa.bench.indexer import INDEXER_PEERS, SGLANGS_INDEXER, IndexInputs
from triton_qsa.bench.workloads import Batch, Inputs, is_decode
from triton_qsa.core import machine
from triton_qsa.core.attention.config import SOCS_950
from triton_qsa.ops.attention import block_sparse_attention, sparse_attention

Call = Callable[[], Any]
PACKED_CANN = "packed CANN"


class SingleSlotsError(ValueError):
    """The only reason for which one of ours may be skipped."""


def _blocks(inputs: Inputs) -> Batch:
    if inputs.scattered:
        raise SingleSlotsError("it takes blocks, and these are single slots")
    return inputs.batch


def _block_op(backend: str, inputs: Inputs) -> Call:
    return partial(block_sparse_attention, *_blocks(inputs), backend=backend)


def _token_op(backend: str, inputs: Inputs) -> Call:
    return partial(sparse_attention, *inputs.slots, backend=backend)


def _flat(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """K and V by slot, and each request's slot for each position."""
    page_size = batch.k_cache.shape[1]
    within = torch.arange(page_size, dtype=torch.int32, device=batch.q.device)
    table = (batch.page_table[:, :, None] * page_size + within).flatten(1)
    return batch.k_cache.flatten(0, 1), batch.v_cache.flatten(0, 1), table


def _runs(batch: Batch) -> list[tuple[slice, int, int]]:
    """Each run of consecutive positions: its rows, its request, and the request's length at its end."""
    requests, positions = batch.request_ids.tolist(), batch.positions.tolist()
    starts = [
        row
        for row in range(len(requests))
        if not row or (requests[row], positions[row]) != (requests[row - 1], positions[row - 1] + 1)
    ]
    ends = [*starts[1:], len(requests)]
    return [
        (slice(start, end), requests[start], positions[end - 1] + 1) for start, end in zip(starts, ends, strict=True)
    ]


def _sgl_kernel_npu_attention(inputs: Inputs) -> Call:
    attention = import_module("sgl_kernel_npu.operators.attention").qsa_sparse_attention
    q, _, _, token_slots = inputs.slots
    k, v, _ = _flat(inputs.batch)
    return partial(attention, q, k, v, _valid_first(token_slots), q.shape[2] ** -0.5)


def _sgl_kernel_npu_prefill(inputs: Inputs) -> Call:
    prefill = import_module("sgl_kernel_npu.operators.attention").qsa_prefill
    if machine.device_name(inputs.device).startswith(SOCS_950):
        raise ValueError("it isn't built for the Ascend 950")
    batch = _blocks(inputs)
    k, v, table = _flat(batch)
    calls = [  # It takes one request at a time.
        partial(prefill, batch.q[rows], k, v, batch.block_indices[rows], table, table.new_tensor([request]).long(),
                length, length - (rows.stop - rows.start))
        for rows, request, length in _runs(batch)
    ]  # fmt: skip
    return calls[0] if len(calls) == 1 else lambda: torch.cat([call() for call in calls])


def _valid_first(indices: Tensor) -> Tensor:
    """As SGLang lays them out."""
    return indices.gather(1, (indices < 0).float().argsort(dim=1, stable=True))


def _sglang_operands(inputs: Inputs) -> tuple[Any, Batch, Tensor]:
    """SGLang's kernels, and the logical positions that they take."""
    kernels = import_module("sglang.srt.layers.attention.qsa.sparse_attn")
    batch = _blocks(inputs)
    in_order = torch.arange(batch.page_table.shape[1], device=batch.q.device).expand_as(batch.page_table)
    return kernels, batch, _valid_first(batch._replace(page_table=in_order).as_slots()[3])


def _sglang_prefill(inputs: Inputs) -> Call:
    kernels, batch, positions = _sglang_operands(inputs)
    k, v, table = _flat(batch)
    rows, requests, lengths = zip(*_runs(batch), strict=True)
    counts = [run.stop - run.start for run in rows]
    extents = table.new_tensor([0, *accumulate(counts)]), table.new_tensor(lengths)
    arguments = batch.q, k, v, table[list(requests)], positions, *extents, batch.q.shape[2] ** -0.5
    return partial(kernels.sparse_gqa_paged_prefill_triton, *arguments, max_q=max(counts))


def _sglang_decode(inputs: Inputs) -> Call:
    kernels, batch, positions = _sglang_operands(inputs)
    if not is_decode(len(batch.q), len(batch.page_table)):
        raise ValueError("it is for decode and verify")
    arguments = batch.request_ids, positions, batch.positions.int() + 1, batch.q.shape[2] ** -0.5
    return partial(kernels.sparse_gqa_decode_splitk_triton, batch.q, *_flat(batch), *arguments)


PEERS: dict[str, dict[str, Callable[[Inputs], Call]]] = {  # By device type.
    "npu": {
        "sgl_kernel_npu attention": _sgl_kernel_npu_attention,
        "sgl_kernel_npu qsa_prefill": _sgl_kernel_npu_prefill,
    },
    "cuda": {"SGLang prefill": _sglang_prefill, "SGLang decode": _sglang_decode},
}
SGLANGS_OWN = ("sgl_kernel_npu attention", "SGLang prefill", SGLANGS_INDEXER)  # What it runs without our plugin.


def _tried(prepare: Callable[[Any], Call], inputs: Inputs | IndexInputs) -> Call:
    """SGLang imports its kernels, and they check their arguments, only when called."""
    call = prepare(inputs)
    call()
    return call


def peers(device_type: str, indexer: bool) -> Mapping[str, Callable[[Any], Call]]:
    known = INDEXER_PEERS if indexer else PEERS.get(device_type, {})
    return {name: partial(_tried, prepare) for name, prepare in known.items()}


def is_ours(name: str) -> bool:
    return name.endswith(" op") or name == PACKED_CANN


def contenders(device_type: str, indexer: bool = False) -> dict[str, Callable[[Any], Call]]:
    """Ours come first."""
    backend = "torch" if device_type == "cpu" else "triton"
    if indexer:
        return {f"{backend} select op": partial(IndexInputs.call, backend=backend), **peers(device_type, indexer)}
    ours = {f"{backend} block op": partial(_block_op, backend), f"{backend} token op": partial(_token_op, backend)}
    cann = {PACKED_CANN: partial(_token_op, "cann")} if device_type == "npu" else {}
    return {**ours, **cann, **peers(device_type, indexer)}
