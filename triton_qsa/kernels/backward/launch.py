"""Launches the backward pass: for each chunk of the rows, the plan, the deltas and the kernel for its tiles."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Documents
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.backward.arguments import BackwardCall, Gradients
from triton_qsa.core.sizes import DOCUMENT_PAGE
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.arguments import Arguments, from_row, inputs_of, selection_of
from triton_qsa.kernels.attention.gpu import launch as gpu
from triton_qsa.kernels.attention.launch import may_tile
from triton_qsa.kernels.backward.deltas import LINES, delta_kernel
from triton_qsa.kernels.backward.derivative import NO_WEIGHT
from triton_qsa.kernels.backward.fused import fused_backward_kernel
from triton_qsa.kernels.backward.tile import PIPELINE, backward_kernel
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import allocate

Chunks = Iterator[tuple[int, Any, int, Arguments]]  # Each one's first row, kernel, programs and own arguments.


def _staged(call: AttentionCall, config: TileConfig, page_size: int, done: Tensor) -> Chunks:
    sizes = staged.sizes_of(call, config, PIPELINE)
    own = allocate(sizes.workspace, done) | {"SEGMENT": config.segment} | target.TILE_OPTIONS
    for start, plan in staged.planned_chunks(sizes, config.max_context, page_size, selection_of(call), done):
        yield start, backward_kernel, sizes.programs, plan | own


def _fused(call: AttentionCall, config: TileConfig, page_size: int, done: Tensor) -> Chunks:
    for start, programs, _, plan in gpu.planned_chunks(call, config, page_size, selection_of(call), done):
        yield start, fused_backward_kernel, programs, plan | {"num_warps": 8, "num_stages": 1}


def differentiate(call: BackwardCall, config: TileConfig) -> tuple[Gradients, Tensor]:
    """The gradients of the rows that tiles can serve, and the sums of their heads' weights. The others' sums are 0."""
    forward, config = call.forward, config.safe_on_3_2() if target.LINE_3_2 else config
    gradients, totals = Gradients.zeros(forward), call.lse.new_zeros(call.lse.shape)
    if not may_tile(forward, config):
        return gradients, totals

    inputs = inputs_of(forward)
    kv_heads, page_gap = inputs["kv_heads"], 1 - DOCUMENT_PAGE if isinstance(forward.selection, Documents) else 0
    sums = dict(dk_dv=gradients.sums, sum_slots=gradients.sums.shape[1], sum_page_gap=page_gap)
    done = totals.new_empty((len(totals), kv_heads), dtype=torch.int32)  # The plan writes it.
    with target.launching_on(totals.device):
        chunks = (_staged if config.staged else _fused)(forward, config, inputs["page_size"], done)
        for start, kernel, programs, own in chunks:
            rows = slice(start, start + own["rows"])
            grad = call.grad[rows].contiguous()
            by_head = _statistics(call, rows, grad).unflatten(2, (kv_heads, -1)).transpose(1, 2).contiguous()
            launch(kernel, programs, **from_row(start, inputs), **own | config.options, **sums, dq=gradients.dq[rows],
                   grad=grad, lses=by_head[0], deltas=by_head[1], totals=by_head[2])
            totals[rows] = by_head[2].transpose(0, 1).flatten(1)
    return gradients, totals


def _statistics(call: BackwardCall, rows: slice, grad: Tensor) -> Tensor:
    """[3, rows, q_heads]: the LSEs, the deltas, and zeros. The LSE's own gradient only shifts the delta."""
    lse = call.lse[rows]
    deltas, empty = lse.new_empty(lse.shape), lse == -torch.inf
    programs = min(target.cores(lse.device) * target.VECTOR_PROGRAMS_PER_CORE, ceil(lse.numel() / LINES.value))
    launch(delta_kernel, programs, deltas=deltas, out=call.out[rows], grad=grad, lines=lse.numel(), DIM=grad.shape[2])
    deltas = (deltas - call.grad_lse[rows]).masked_fill(empty, 0)
    return torch.stack([lse.masked_fill(empty, NO_WEIGHT.value), deltas, torch.zeros_like(deltas)])
