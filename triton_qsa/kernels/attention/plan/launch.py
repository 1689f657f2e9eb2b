"""Launches all that comes before the tile kernel."""

from math import ceil
from typing import Any

from torch import Tensor

from triton_qsa.core.attention.arguments import AttentionCall, Blocks
from triton_qsa.core.attention.config import STEP_TOKENS, TileConfig
from triton_qsa.kernels.attention.plan.prepare import prepare_kernel
from triton_qsa.kernels.attention.plan.sort import sort_blocks_kernel, sort_slots_kernel
from triton_qsa.kernels.attention.plan.union import union_kernel
from triton_qsa.kernels.attention.tiling import Tiling
from triton_qsa.kernels.common import target
from triton_qsa.kernels.common.indexing import SPAN
from triton_qsa.kernels.common.launcher import launch

_NO_REQUESTS = dict(request_ids=None, positions=None, given_requests=None, given_positions=None)
_NO_PAGE_TABLE = dict(positions=None, request_ids=None, page_table=None,
                      table_stride=0, table_width=0, page_shift=0, pool_pages=0)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def prepare(call: AttentionCall, done: Tensor) -> AttentionCall:
    """Clears `done`, and returns the call with dense rows, and with int32 requests and positions."""
    (rows, kv_heads), selection = done.shape, call.selection._replace(indices=_dense_rows(call.selection.indices))
    per_row: dict[str, Any] = _NO_REQUESTS
    if isinstance(selection, Blocks):
        requests, positions = done.new_empty(rows), done.new_empty(rows)
        per_row = dict(request_ids=requests, given_requests=_dense_rows(selection.request_ids),
                       positions=positions, given_positions=_dense_rows(selection.positions))
        table = _dense_rows(selection.page_table)
        selection = selection._replace(page_table=table, request_ids=requests, positions=positions)
    launch(prepare_kernel, min(ceil(rows * kv_heads / SPAN.value), target.cores(done.device)),
           done=done, rows=rows, kv_heads=kv_heads, **per_row, **target.VECTOR_OPTIONS)
    return call._replace(q=_dense_rows(call.q), selection=selection)


def make_plan(call: AttentionCall, config: TileConfig, sizes: Tiling, chunk: slice, plan: dict[str, Tensor]) -> None:
    """Fills `plan` for one chunk of the rows: it sorts each row's blocks, and then merges each tile's rows."""
    selection, indices = call.selection, call.selection.indices[chunk]
    (rows, width), (pages, page_size, _, _) = indices.shape, call.k_cache.shape
    programs = target.cores(indices.device) * target.VECTOR_PROGRAMS_PER_CORE
    shared = dict(rows=rows, BLOCKS=sizes.blocks, **target.VECTOR_OPTIONS)
    per_row = dict(codes=plan["codes"], counts=plan["counts"], tails=plan["tails"], row_stride=indices.stride(0))

    paging: dict[str, Any] = _NO_PAGE_TABLE
    if isinstance(selection, Blocks):
        table = selection.page_table
        paging = dict(positions=selection.positions[chunk], request_ids=selection.request_ids[chunk], page_table=table,
                      table_stride=table.stride(0), table_width=table.shape[1],
                      page_shift=page_size.bit_length() - 1, pool_pages=pages)
        launch(sort_blocks_kernel, min(programs, rows), **per_row, block_indices=indices, top_k=width,
               requests=table.shape[0], **paging, **shared)
    else:
        launch(sort_slots_kernel, min(programs, rows), **per_row, token_slots=indices, width=width,
               pool_slots=call.pool_slots, **shared)

    launch(union_kernel, min(programs, sizes.chunk_tiles), **plan, tile_rows=sizes.queries,
           capacity=plan["entries"].shape[1], max_share=sizes.max_share,
           max_context=config.max_context if page_size >= STEP_TOKENS else 0.0, **paging, LANES=sizes.lanes, **shared)
