"""QSA embedded in CANN's sparse attention op, which is built for MLA.

With C = [K, V] and Q' = [Q, 0], Q' C^T = Q K^T and the op returns [P K, P V], of which the second half is the
answer. Each KV head is a batch entry, the RoPE inputs are zero, and the group is padded to a power of two.
"""

from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import pad

from triton_qsa.backends.backend import Backend
from triton_qsa.core import machine
from triton_qsa.core.attention.arguments import AttentionCall, new_result
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.op import Case

HALF = 256  # The op takes a head dimension of 512 only.
ROPE = 64
MAX_GROUP = 128
WIDTH_STEP = 64
NEEDS_NPU = "it needs an NPU, and the tensors are on {device}"


@dataclass(frozen=True)
class CannConfig:
    chunk_slots: int = 2**21  # Rows x width in one call of the op.
    chunk_heads: int = 2**17  # Rows x query heads in one.
    max_packed_slots: int = 262_144  # The longest cache that the embedding has been validated with.


def _limits(case: Case) -> str | None:
    if problem := machine.import_problem("torch_npu"):
        return problem
    if not hasattr(import_module("torch_npu"), "npu_sparse_flash_attention"):
        return "this torch_npu has no npu_sparse_flash_attention; torch-npu 2.10 does"
    if hasattr(torch, "npu") and case.device.type != "npu":
        return NEEDS_NPU.format(device=case.device)
    if case.shape.dim > HALF:
        return f"the head dimension is {case.shape.dim}, and the op has room for {HALF}"
    if case.shape.group > MAX_GROUP:
        return f"there are {case.shape.group} query heads to a KV head, and the op takes {MAX_GROUP}"
    if case.width > CannConfig.max_packed_slots:
        return f"a row may refer to {case.width} slots, and at most {CannConfig.max_packed_slots} are packed"
    return None


def attend(call: AttentionCall, config: CannConfig) -> tuple[Tensor, Tensor]:
    out, lse = new_result(call.q)
    most_rows = config.chunk_heads // call.q.shape[1]
    for rows in call.row_chunks(min(config.chunk_slots, most_rows * call.selection.width)):
        slots = call.slots(rows)
        _pack_and_attend(call, config, call.q[rows], slots, out[rows], lse[rows])
        call.settle_edge_rows(out[rows], lse[rows], slots)
    return out, lse


def _pack_and_attend(
    call: AttentionCall, config: CannConfig, q: Tensor, slots: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Packs the slots that these rows refer to and calls the op, on half the rows at a time if they are too many."""
    valid = (slots >= 0) & (slots < call.pool_slots)
    # Padding stands for a slot that is packed anyway, so that it never adds one.
    spare = torch.where(valid, slots, 0).amax()
    referenced, indices = torch.where(valid, slots, spare).unique(return_inverse=True)
    if len(referenced) > config.max_packed_slots:
        for halves in zip(q.chunk(2), slots.chunk(2), out.chunk(2), lse.chunk(2), strict=True):
            _pack_and_attend(call, config, *halves)
        return

    rows, q_heads, dim = q.shape
    kv_heads = call.k_cache.shape[2]
    group = q_heads // kv_heads
    indices = _valid_first(indices, valid)

    # The op reads no more indices than the cache is long, which would drop repeats over a short cache.
    cache = q.new_zeros(kv_heads, max(len(referenced), indices.shape[1]), 1, 2 * HALF)
    for start, half in zip((0, HALF), call.gather(referenced), strict=True):
        cache[:, : len(referenced), 0, start : start + dim] = half.transpose(0, 1)
    query = q.new_zeros(kv_heads, rows, 1 << (group - 1).bit_length(), 2 * HALF)
    query[:, :, :group, :dim] = q.unflatten(1, (kv_heads, group)).transpose(0, 1)

    both, row_max, row_sum = import_module("torch_npu").npu_sparse_flash_attention(
        query,
        cache,
        cache,
        indices[None, :, None].repeat(kv_heads, 1, 1, 1),
        call.scale,
        actual_seq_lengths_query=indices.new_full((kv_heads,), rows),
        actual_seq_lengths_kv=indices.new_full((kv_heads,), cache.shape[1]),
        query_rope=q.new_zeros(*query.shape[:3], ROPE),
        key_rope=q.new_zeros(*cache.shape[:3], ROPE),
        sparse_block_size=1,
        sparse_mode=0,
        attention_mode=2,
        return_softmax_lse=call.needs_lse,
    )
    out.unflatten(1, (kv_heads, group)).copy_(both[:, :, :group, HALF : HALF + dim].transpose(0, 1))
    if call.needs_lse:
        lse.unflatten(1, (kv_heads, group)).copy_((row_max + row_sum.log())[:, 0, :, :group].transpose(0, 1))
    else:
        lse.zero_()


def _valid_first(indices: Tensor, valid: Tensor) -> Tensor:
    """Moves the valid indices to the front, in order, since the op stops at the first negative one.

    A row with none is undefined in the op, so it gets index 0; its result is overwritten.
    """
    width = indices.shape[1] + -indices.shape[1] % WIDTH_STEP
    moved = pad(indices.new_zeros(len(indices), 1, dtype=torch.int32), (0, width), value=-1)
    place = torch.where(valid, valid.cumsum(1) - 1, width)
    return moved.scatter_(1, place, indices.int())[:, :width]


BACKEND = Backend(
    name="cann",
    ops={ATTENTION: attend},
    config=CannConfig(),
    limits=_limits,
    device_types=("npu",),
    elsewhere=NEEDS_NPU,
    syncs_for={ATTENTION: "packing the cache"},
    label="packed CANN",
)
