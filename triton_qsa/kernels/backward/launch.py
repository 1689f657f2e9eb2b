"""Launches the backward pass: for each chunk of the rows, the plan, the deltas and the kernel for its tiles."""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall
from triton_qsa.core.attention.config import TileConfig
from triton_qsa.core.backward.arguments import BackwardCall, Gradients
from triton_qsa.kernels.attention import staged
from triton_qsa.kernels.attention.arguments import Arguments, from_row, inputs_of, slot_gap, with_dense_rows
from triton_qsa.kernels.attention.gpu import launch as gpu
from triton_qsa.kernels.attention.launch import may_tile
from triton_qsa.kernels.backward.deltas import LINES, delta_kernel
from triton_qsa.kernels.backward.derivative import NO_WEIGHT
from triton_qsa.kernels.backward.fused import fused_backward_kernel
from triton_qsa.kernels.backward.tile import PIPELINE, backward_kernel
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.launcher import launch
from triton_qsa.kernels.common.workspace import allocate

PROBLEM = None if target.CUBE_ADDS else "with triton-ascend 3.2.0, both vector cores would add each share of dk and dv"
STATISTICS = "lses", "deltas", "totals", "excesses", "squares"  # What the kernels have for each head of each row.
Chunks = Iterator[tuple[int, Any, int, Arguments]]  # Each one's first row, kernel, programs and own arguments.


def _staged(call: AttentionCall, config: TileConfig, cores: int, done: Tensor) -> Chunks:
    sizes = staged.sizes_of(call, config, cores, PIPELINE)
    own = allocate(sizes.workspace, done) | {"SEGMENT": config.segment} | target.TILE_OPTIONS
    for start, plan in staged.planned_chunks(call, config, cores, sizes, done):
        yield start, backward_kernel, sizes.programs, plan | own


def _fused(call: AttentionCall, config: TileConfig, cores: int, done: Tensor) -> Chunks:
    for start, programs, _, plan in gpu.planned_chunks(call, config, cores, done):
        yield start, fused_backward_kernel, programs, plan | target.TILE_OPTIONS


class Tiled(NamedTuple):
    """The gradients of the rows that tiles can serve, and what is needed to judge them."""

    gradients: Gradients
    totals: Tensor  # [2, rows], the least and the largest of a row's sums of weights. They are 0 for a row left out.
    excesses: Tensor  # [rows, q_heads]. dq has been corrected for them, and dk has not.
    dk_errors: Tensor  # [rows], the squared size of what a row's excesses added to dk, before its scale.


def differentiate(call: BackwardCall, config: TileConfig, known_excesses: Tensor | None = None) -> Tiled:
    """With the excesses of an earlier run, the deltas are exact."""
    assert not PROBLEM, PROBLEM
    forward, config = with_dense_rows(call.forward), config.safe_on_3_2() if target.LINE_3_2 else config
    (rows, q_heads), new = call.lse.shape, call.lse.new_zeros
    result = Tiled(Gradients.zeros(forward), new(2, rows), new(rows, q_heads), new(rows))
    if not may_tile(forward, config):
        return result

    inputs, (dq, sums) = inputs_of(forward), result.gradients
    kv_heads = inputs["kv_heads"]
    shared = dict(dk_dv=sums, sum_slots=sums.shape[1], sum_page_gap=slot_gap(forward))
    done = sums.new_empty((rows, kv_heads), dtype=torch.int32)  # The plan writes it.
    with target.launching_on(dq.device):
        chunks = (_staged if config.staged else _fused)(forward, config, target.cores(dq.device), done)
        for start, kernel, programs, own in chunks:
            chunk = slice(start, start + own["rows"])
            grad = call.grad[chunk].contiguous()
            by_head = _statistics(call, chunk, grad, known_excesses, kv_heads)
            launch(kernel, programs, **from_row(start, inputs), **own | config.options, **shared, dq=dq[chunk],
                   grad=grad, **dict(zip(STATISTICS, by_head, strict=True)))
            totals, excesses, squares = by_head[2:].transpose(1, 2).flatten(2)
            result.totals[:, chunk], result.excesses[chunk] = torch.stack(totals.aminmax(dim=1)), excesses
            result.dk_errors[chunk] = ((excesses * forward.q[chunk].norm(dim=2)).square() * squares).sum(1)
    return result


def _statistics(call: BackwardCall, rows: slice, grad: Tensor, known_excesses: Tensor | None, kv_heads: int) -> Tensor:
    """Each of STATISTICS, as [kv_heads, rows, group]. A head's scores' gradients should sum to that of its LSE."""
    lse = call.lse[rows]
    deltas, empty = lse.new_empty(lse.shape), lse == -torch.inf
    programs = min(target.cores(lse.device) * target.VECTOR_PROGRAMS_PER_CORE, ceil(lse.numel() / LINES.value))
    launch(delta_kernel, programs, deltas=deltas, out=call.out[rows], grad=grad, lines=lse.numel(), DIM=grad.shape[2],
           **target.BASE_OPTIONS)
    if known_excesses is not None:
        deltas += known_excesses[rows]
    excesses = -call.grad_lse[rows].masked_fill(empty, 0)
    deltas += excesses
    by_head = lse.new_zeros(len(STATISTICS), kv_heads, len(lse), lse.shape[1] // kv_heads)
    for name, x in ("lses", lse.masked_fill(empty, NO_WEIGHT.value)), ("deltas", deltas), ("excesses", excesses):
        by_head[STATISTICS.index(name)] = x.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    return by_head
