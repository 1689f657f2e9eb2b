"""Calls that between them launch every kernel, with few specialisations."""

import torch

import triton_qsa
from triton_qsa.bench.catalogue import Request
from triton_qsa.bench.indexer import IndexInputs
from triton_qsa.bench.workloads import make_batch, request_rows
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.indexer.op import IndexerShape

ATTENTION, INDEXER = AttentionShape(6, 1, 64), IndexerShape(4, 1, 64)
FIRST, SECOND = torch.device("npu", 0), torch.device("npu", 1)


def batch(device=FIRST, rows=4):
    return make_batch([Request(2100, rows)], (6, 1), dim=ATTENTION.dim, device=device)


def index_inputs(device=FIRST, rows=2, paged=False):
    return IndexInputs(*request_rows([Request(40_000, rows)]), INDEXER, 512, device, paged)


def every_op(device, rows=4, backend="triton"):
    """Makes the inputs now, and returns a function that makes the calls."""
    blocks, selections = batch(device, rows), [index_inputs(device, rows // 2, paged) for paged in (False, True)]
    slots = blocks.as_slots()
    return lambda: [
        triton_qsa.block_sparse_attention(*blocks, backend=backend),
        triton_qsa.sparse_attention(*slots, backend=backend),
        *(inputs.call(backend)() for inputs in selections),
    ]
