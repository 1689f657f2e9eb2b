"""Reads the padding and the documents from the arguments of a text model's forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from triton_qsa.core.sizes import BLOCK_SIZE
from triton_qsa.integrations.transformers.layouts import Batch, Mask, Pack
from triton_qsa.integrations.transformers.recurrent import Unpacking
from triton_qsa.integrations.transformers.versions import NAME, POOLED_CACHE

SPARSE, LINEAR = "indexed_attention", "linear_attention"
_PACKING = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


def with_layout(config: Any, tokens: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, with a mask for each type of layer, so that the model makes none of its own."""
    cache = arguments.get("cache")
    cache = arguments.get("past_key_values") if cache is None else cache
    like = torch.empty(*tokens.shape[:2], 0, device=tokens.device)  # It stands for the embeddings, of that shape.
    masks = arguments.get("attention_mask")
    prepared = isinstance(masks, dict)  # `generate` does that for a static cache.
    mask = masks[SPARSE] if isinstance(masks, dict) else masks
    if mask is not None and (mask.ndim != 2 or len(mask) != len(like)):
        needed = f"an attention_mask of [{len(like)}, tokens], with zeros for padding"
        raise ValueError(f'attn_implementation="{NAME}" needs {needed}, and this one is {list(mask.shape)}')
    if not isinstance(masks, dict):
        masks = {LINEAR: masking_utils.create_recurrent_attention_mask(config, like, mask, cache)}

    if prepared and POOLED_CACHE and mask is not None:
        counts, seen = mask, mask[:, -like.shape[1] :]
        real = counts[:, -like.shape[1] - 1 :].diff() > 0
    else:
        counts, seen, real = _count(config, like, mask, cache)
    documents = None
    if like.shape[1] > 1 and (cache is None or not torch.compiler.is_compiling()):
        documents = _find_documents(like, real, arguments.get("position_ids"), arguments.get("cu_seq_lens_q"))
    if arguments.get("cu_seq_lens_q") is not None:  # Linear attention would ask for kernels that take a pack.
        arguments = {name: value for name, value in arguments.items() if name not in _PACKING}
    if documents is None:
        batch = Batch.of(counts, seen, mask is not None, config.indexer_compress_ratio)
        return arguments | {"attention_mask": masks | {SPARSE: Mask(batch)}}

    _check_pack(config, cache)
    pack = *documents, like.shape[:2], like.device
    masks = {SPARSE: Mask(Pack.of(*pack)), LINEAR: Unpacking.of(*pack)}
    return arguments | {"attention_mask": masks, "use_cache": False}


def _count(config: Any, like: Tensor, mask: Tensor | None, cache: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """`counts` and `seen` as `Batch.of` takes them, and which of the new tokens are real if there is a mask."""
    (batch, rows, _), layer = like.shape, config.layer_types.index(SPARSE)
    past, length = (0, rows) if cache is None else (cache.get_query_offset(layer), cache.get_mask_sizes(rows, layer)[0])
    needed = rows + (past if isinstance(past, int) else 0)  # A static cache keeps its length on the device.
    if mask is not None and mask.shape[1] < needed:
        raise ValueError(
            f"attention_mask has {mask.shape[1]} columns, but the cache and the input have {needed} tokens"
        )

    new = torch.arange(rows, device=like.device) + (past if isinstance(past, int) else past.to(like.device))
    real = None if mask is None else mask.to(like.device) != 0
    if POOLED_CACHE:
        counts = masking_utils.create_compression_mask(config, like, real, cache)
        seen = counts[:, -rows:]
    else:
        flags = like.new_ones((batch, length), dtype=torch.bool) if real is None else real
        counts = pad(flags.long(), (1, length - flags.shape[1])).cumsum(1)
        seen = counts[:, new + 1]
    return counts, seen, None if real is None else real[:, new]


def _find_documents(
    like: Tensor, real: Tensor | None, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """`real` and `bounds` as `Pack.of` takes them, or None if no sequence has two documents."""
    shape = like.shape[:2]
    if position_ids is not None and position_ids.ndim == 3:
        # Three axes are an image's time, height and width, which fall back inside one document.
        position_ids = None if len(position_ids) == 3 else position_ids[0]
    if cu_seq_lens is not None:
        labels = _number_documents(cu_seq_lens.cpu(), shape)
    elif position_ids is not None:
        labels = position_ids.cpu().expand(shape).flatten()
    else:
        return None

    places = torch.arange(shape.numel()) if real is None else real.cpu().flatten().nonzero()[:, 0]
    steps, same_sequence = labels[places].diff(), (places // shape[1]).diff() == 0
    restarts = steps <= 0 if cu_seq_lens is None else steps > 0
    if not (restarts & same_sequence).any():
        return None
    return places, pad(restarts | ~same_sequence, (1, 1), value=True).nonzero()[:, 0]


def _number_documents(bounds: Tensor, shape: torch.Size) -> Tensor:
    """The document of each token in the flattened batch. The tokens past the last bound are one more."""
    tokens = shape.numel()
    rises = bounds.ndim == 1 and len(bounds) > 1 and bounds[0] == 0 and (bounds.diff() >= 0).all()
    if not (rises and tokens - shape[1] < bounds[-1] <= tokens):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {tokens} tokens, and it is {bounds}")
    return torch.searchsorted(bounds.long().contiguous(), torch.arange(tokens), right=True)


def _check_pack(config: Any, cache: Any) -> None:
    if cache is not None:
        raise ValueError(
            f'attn_implementation="{NAME}" takes no cache with packed documents, because a cache can\'t keep them '
            "apart. position_ids or cu_seq_lens_q start a second document in a sequence"
        )
    if config.indexer_compress_ratio != BLOCK_SIZE:
        ratio = config.indexer_compress_ratio
        raise ValueError(f"packed documents need an indexer_compress_ratio of {BLOCK_SIZE}, and it is {ratio}")
