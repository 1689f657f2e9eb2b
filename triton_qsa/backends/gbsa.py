"""The block op on CANN 9.3's GenericBlockSparseAttention (GBSA), which reads the pool in place and never syncs.

That op wants each row's blocks distinct and ascending, on pages of 128 tokens. So each row becomes a request with a
page table of its own. Its i-th page is the one that holds its i-th block. The next holds its tail, which the op adds.
"""

from importlib import import_module

import torch
from torch import Tensor

from triton_qsa.backends.backend import Backend
from triton_qsa.backends.cann import NEEDS_NPU
from triton_qsa.core.attention.arguments import AttentionCall, Blocks, new_result, paged_absence
from triton_qsa.core.attention.op import ATTENTION, BLOCK_OP
from triton_qsa.core.attention.paths import CANN_PAGE_SIZE, PAGED_MODULE, cann_pages
from triton_qsa.core.op import Case
from triton_qsa.core.sizes import BLOCK_SIZE

TOKENS_FIRST, HEADS_FIRST = "PA_BBND", "PA_BNBD"
MAX_DIM, MAX_GROUP = 256, 128
CHUNK_SLOTS = 2**22  # Rows x width in one call of the op.


def _limits(case: Case) -> str | None:
    if hasattr(torch, "npu") and case.device.type != "npu":
        return NEEDS_NPU.format(device=case.device)
    if case.shape.dim > MAX_DIM or case.shape.group > MAX_GROUP:
        return f"the op takes a head dimension of up to {MAX_DIM}, and up to {MAX_GROUP} query heads to a KV head"
    return case.paged_cause


def _in_cann_pages(cache: Tensor) -> tuple[Tensor, str]:
    """A view, and the name of its layout. The op checks even the stride of a single head."""
    (pages, page_size, heads, dim), found = cache.shape, cann_pages(cache.shape, cache.stride())
    assert found
    inner = (heads, CANN_PAGE_SIZE) if found[1] else (CANN_PAGE_SIZE, heads)
    view = cache.as_strided((pages * page_size // CANN_PAGE_SIZE, *inner, dim), (found[0], inner[1] * dim, dim, 1))
    return view, HEADS_FIRST if found[1] else TOKENS_FIRST


def run_op(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, blocks: Tensor, counts: Tensor, table: Tensor, scale: float,
    *, rows_in_block: int, longest_q: int, mask: Tensor | None = None, needs_lse: bool = False, **requests: object,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Runs the op, after the one that schedules it. All KV heads share `blocks`, `counts` and `mask`."""
    ops, (k, layout), (v, _) = import_module(PAGED_MODULE), _in_cann_pages(k_cache), _in_cann_pages(v_cache)
    (_, q_heads, dim), kv_heads, block_shape = q.shape, k_cache.shape[2], [rows_in_block, BLOCK_SIZE]
    lists = [x.expand(kv_heads, *x.shape[1:]).contiguous() for x in (blocks, counts)]
    mask = None if mask is None else mask.expand(kv_heads, *mask.shape[1:]).contiguous()
    shared = dict(
        requests, layout_q="TND", layout_kv=layout, layout_sparse_pattern=4, quant_mode=0, softmax_precision=0
    )
    longest = dict(max_seqlen_q=longest_q, max_seqlen_kv=table.shape[1] * CANN_PAGE_SIZE)
    schedule = ops.generic_block_sparse_attention_metadata(
        *lists, q_heads, kv_heads, dim, block_shape, **longest, **shared
    )
    out, lse = ops.generic_block_sparse_attention(
        q.contiguous(), k, v, *lists, block_shape, metadata=schedule, attn_mask=mask, block_table=table,
        softmax_scale=scale, return_softmax_lse=needs_lse, **shared,
    )  # fmt: skip
    return out, lse


def _own_requests(starts: Tensor, positions: Tensor, pool_slots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the first slots of each row's blocks and tail: its blocks, their number, its page table and its length."""
    valid = (starts >= 0) & (starts < pool_slots)
    place = torch.where(valid, valid.cumsum(1, dtype=torch.int32) - 1, starts.shape[1])
    moved = starts.new_zeros(len(starts), starts.shape[1] + 1, dtype=torch.int32).scatter_(
        1, place.long(), starts.int()
    )
    table, within = moved[:, :-1] // CANN_PAGE_SIZE, moved[:, :-2] % CANN_PAGE_SIZE
    counts, column = valid[:, :-1].sum(1, dtype=torch.int32), torch.arange(within.shape[1], device=starts.device).int()
    blocks = torch.where(column < counts[:, None], (column * CANN_PAGE_SIZE + within) // BLOCK_SIZE, -1)
    tail = torch.where(valid[:, -1], starts[:, -1] % CANN_PAGE_SIZE + (positions + 1) % BLOCK_SIZE, 0)
    # The op's page asks for a token in each row. An empty row gets the pool's first, and its result is overwritten.
    return blocks, counts, table, (counts * CANN_PAGE_SIZE + tail.int()).clamp(min=1)


def attend(call: AttentionCall, _config: object) -> tuple[Tensor, Tensor]:
    (out, lse), selection = new_result(call.q), call.selection
    assert isinstance(selection, Blocks)
    for rows in call.row_chunks(CHUNK_SLOTS):
        starts = selection.first_slots(rows, call.k_cache.shape[1], len(call.k_cache), 1)
        blocks, counts, table, lengths = _own_requests(starts, selection.positions[rows], call.pool_slots)
        out[rows], own_lse = run_op(
            call.q[rows], call.k_cache, call.v_cache, blocks[None], counts[None], table, call.scale,
            rows_in_block=1, longest_q=1, needs_lse=call.needs_lse, mask_mode=1, residual_block_mode=1,
            cu_seqlens_q=torch.arange(len(starts) + 1, device=starts.device), seqused_kv=lengths,
        )  # fmt: skip
        lse[rows] = own_lse[..., 0] if call.needs_lse else 0
        call.settle_edge_rows(out[rows], lse[rows], starts)
    return out, lse


BACKEND = Backend(
    name="gbsa",
    ops={ATTENTION: attend},
    config=None,
    limits=_limits,
    absence=paged_absence,
    forms=(BLOCK_OP,),
    device_types=("npu",),
    elsewhere=NEEDS_NPU,
    needs_pass=True,
    label="CANN GBSA",
)
