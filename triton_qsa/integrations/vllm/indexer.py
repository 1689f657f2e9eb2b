"""Selects blocks from vLLM-Ascend's paged index cache.

With decode context parallelism, the metadata is a *view* of some requests. Its counts are still the whole batch's.
"""

from typing import Any

import torch
from torch import Tensor

from triton_qsa.core import machine
from triton_qsa.core.indexer.arguments import IndexerCall
from triton_qsa.integrations.vllm.policy import VLLM, has_its_own_ops
from triton_qsa.ops.select import select_blocks, select_paged_blocks

PACKED_BYTES = 128 * 2**20  # The most index keys that are copied for a prefill.


def best_blocks(q: Tensor, cache: Tensor, metadata: Any, top_k: int, ratio: int) -> Tensor | None:
    """Returns None to leave the call to vLLM-Ascend."""
    rows, table = q.shape[0], metadata.block_table[: metadata.seq_lens.shape[0]]
    is_view = metadata.visible_blocks.shape != metadata.logical_positions.shape
    lengths = ((metadata.logical_positions + 1) // ratio).int() if is_view else metadata.visible_blocks
    requests, lengths = metadata.token_to_req[:rows], lengths[:rows]
    case = IndexerCall(q, cache.squeeze(-2), table, requests, lengths, top_k).case()

    # Rows that decode come first, and read the cache in place. A prefill's rows share more reads of packed keys.
    decodes, split = (0, 0) if is_view else (metadata.num_decodes, metadata.num_decode_tokens)
    packs = metadata.num_prefills and split < rows and not machine.capturing(q.device)
    if packs:
        pages = table[decodes:, : -(-metadata.max_seq_len // (ratio * cache.shape[1]))]
        packs = pages.numel() * cache[0].nbytes <= PACKED_BYTES
    if packs:
        packed = cache.new_empty((pages.numel() * cache.shape[1], 1, cache.shape[3]))
        case = IndexerCall(q[split:], packed.squeeze(-2), None, requests, lengths, top_k).case()
    if not (backend := VLLM.backend_for(case, "selection", able=has_its_own_ops())):
        return None
    if not packs:
        return select_paged_blocks(q, cache, table, requests, lengths, top_k, backend=backend)

    torch.index_select(cache, 0, pages.flatten().clamp(0, len(cache) - 1), out=packed.view(-1, *cache.shape[1:]))
    starts = (requests[split:] - decodes) * (pages.shape[1] * cache.shape[1])
    blocks = select_blocks(q[split:], packed, starts, starts + lengths[split:], top_k, backend=backend)
    if not split:
        return blocks
    decoding = q[:split], cache, table[:decodes], requests[:split], lengths[:split]
    return torch.cat([select_paged_blocks(*decoding, top_k, backend=backend), blocks])
