"""Argument checks. Each error names the argument, what it was and what is needed."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from triton_qsa.core.sizes import DOCUMENT_PAGE, MAX_INDEX, MAX_WIDTH

FLOATS = (torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
PAGED = {4: "[pages, page_size, kv_heads, dim]"}
FLAT_OR_PAGED = {3: "[slots, kv_heads, dim]", **PAGED}


def _check_tensor(
    name: str,
    x: Tensor,
    layouts: dict[int, str],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None,
    rows: int | None = None,
) -> torch.Size:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but is a {type(x).__name__}")
    shape = x.shape
    if len(shape) not in layouts:
        raise ValueError(f"{name} must be {' or '.join(layouts.values())}, but has shape {list(shape)}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(str(dtype) for dtype in dtypes)}, but is {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, but is on {x.device}")
    if rows is not None and shape[0] != rows:
        raise ValueError(f"{name} must have q's {rows} rows, but has {shape[0]}")
    return shape


def check_attention_values(q: Tensor, pool: int, width: int, block_size: int, softmax_scale: float | None) -> None:
    """Any of these may come from a dynamic shape, so this runs inside the ops, where no tracer sees it."""
    if block_size < 1:
        raise ValueError(f"block_size must be positive, but is {block_size}")
    if softmax_scale is not None and not -math.inf < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be finite, but is {softmax_scale}")
    _check_limits(q, pool, width)


def check_selection_values(q: Tensor, keys: int, top_k: int) -> None:
    """As `check_attention_values`."""
    if top_k < 0:
        raise ValueError(f"top_k must not be negative, but is {top_k}")
    _check_limits(q, keys, top_k)


def _check_limits(q: Tensor, pool: int, width: int) -> None:
    rows, heads, _ = q.shape
    if rows * heads >= MAX_INDEX:
        raise _over("the rows times the heads", rows * heads, MAX_INDEX - 1)
    if pool >= MAX_INDEX:
        raise _over("the cache's slots or keys", pool, MAX_INDEX - 1)
    if width > MAX_WIDTH:
        raise _over("a row's slots or selected keys", width, MAX_WIDTH)


def _over(what: str, size: int, most: int) -> ValueError:
    return ValueError(f"{what} may come to {most}, but come to {size}")


def check_query_and_caches(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, layouts: dict[int, str], k: str = "k_cache", v: str = "v_cache"
) -> None:
    """`k` and `v` are the caller's names for the caches."""
    _, q_heads, dim = _check_tensor("q", q, {3: "[rows, q_heads, dim]"}, FLOATS, None)
    dtype, device = (q.dtype,), q.device
    shape = _check_tensor(k, k_cache, layouts, dtype, device)
    if _check_tensor(v, v_cache, layouts, dtype, device) != shape:
        raise ValueError(f"{v} must have {k}'s shape, {list(shape)}, but has {list(v_cache.shape)}")
    if dim == 0 or shape[-1] != dim:
        raise ValueError(f"q and {k} must have one positive head dimension, but have {dim} and {shape[-1]}")
    if q_heads == 0 or shape[-2] == 0 or q_heads % shape[-2]:
        raise ValueError(f"q's heads must be a positive multiple of {k}'s {shape[-2]} heads, but are {q_heads}")
    if shape[1] == 0:
        raise ValueError(f"{k} must have a positive page size, but has shape {list(shape)}")


def check_slots(q: Tensor, token_slots: Tensor) -> None:
    _check_tensor("token_slots", token_slots, {2: "[rows, width]"}, INTEGERS, q.device, q.shape[0])


def check_index_dtypes(index_dtypes: torch.dtype | Sequence[torch.dtype]) -> Sequence[torch.dtype]:
    four = index_dtypes if isinstance(index_dtypes, Sequence) else [index_dtypes] * 4
    if len(four) != 4 or not set(four) <= set(INTEGERS):
        raise TypeError(f"index_dtypes must be one or four of {INTEGERS}, but is {index_dtypes}")
    return four


def check_blocks(
    q: Tensor, block_indices: Tensor, page_table: Tensor, request_ids: Tensor, positions: Tensor, block_size: int
) -> None:
    device, rows = q.device, q.shape[0]
    _check_tensor("block_indices", block_indices, {2: "[rows, top_k]"}, INTEGERS, device, rows)
    _check_tensor("page_table", page_table, {2: "[requests, pages]"}, INTEGERS, device)
    _check_tensor("request_ids", request_ids, {1: "[rows]"}, INTEGERS, device, rows)
    _check_tensor("positions", positions, {1: "[rows]"}, INTEGERS, device, rows)
    if not isinstance(block_size, (int, torch.SymInt)):
        raise TypeError(f"block_size must be an int, but is a {type(block_size).__name__}")


def check_pack(q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, cu_seqlens: Tensor) -> None:
    check_query_and_caches(q, k, v, {3: "[tokens, kv_heads, dim]"}, "k", "v")
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k must have q's {q.shape[0]} tokens, but has {k.shape[0]}")
    _check_tensor("block_indices", block_indices, {2: "[tokens, top_k]"}, INTEGERS, q.device, q.shape[0])
    _check_tensor("cu_seqlens", cu_seqlens, {1: "[documents + 1]"}, INTEGERS, None)


def check_bounds(bounds: list[int], tokens: int) -> None:
    if not bounds or bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start with 0, but starts with {bounds[0] if bounds else 'nothing'}")
    for place, (start, end) in enumerate(pairwise(bounds)):
        if end < start:
            raise ValueError(f"cu_seqlens must never fall, but goes from {start} to {end} after index {place}")
    if bounds[-1] > tokens:
        raise ValueError(f"cu_seqlens must end within q's {tokens} tokens, but ends at {bounds[-1]}")
    if tokens >= MAX_INDEX // DOCUMENT_PAGE:
        raise _over("a pack's tokens", tokens, MAX_INDEX // DOCUMENT_PAGE - 1)


def check_scale(softmax_scale: float | None) -> None:
    if not (softmax_scale is None or isinstance(softmax_scale, (int, float, torch.SymInt, torch.SymFloat))):
        raise TypeError(f"softmax_scale must be a float or None, but is a {type(softmax_scale).__name__}")


def check_parts(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            f"outputs and lses must be equally long and not empty, but have {len(outputs)} and {len(lses)}"
        )
    layout = {3: "[rows, q_heads, dim]"}
    shape = _check_tensor("outputs[0]", outputs[0], layout, (*FLOATS, torch.float32), None)
    for i, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        for name, x, layouts, dtype, needed in (
            (f"outputs[{i}]", output, layout, outputs[0].dtype, shape),
            (f"lses[{i}]", lse, {2: "[rows, q_heads]"}, torch.float32, shape[:2]),
        ):
            if _check_tensor(name, x, layouts, (dtype,), None) != needed or x.device != outputs[0].device:
                found = f"{list(x.shape)} on {x.device}"
                raise ValueError(f"{name} must be {list(needed)} on {outputs[0].device}, but is {found}")


def check_scoring(
    index_q: Tensor, index_k: Tensor, page_table: Tensor | None, per_row: dict[str, Tensor], top_k: int
) -> None:
    rows, heads, dim = _check_tensor("index_q", index_q, {3: "[rows, heads, dim]"}, FLOATS, None)
    layout = {3: "[keys, 1, dim]"} if page_table is None else {4: "[pages, page_size, 1, dim]"}
    shape = _check_tensor("index_k", index_k, layout, (index_q.dtype,), index_q.device)
    if heads == 0 or dim == 0:
        raise ValueError(f"index_q must have heads and a head dimension, but has shape {list(index_q.shape)}")
    if shape[-2:] != (1, dim):
        raise ValueError(f"index_k must have one head of index_q's dimension, {dim}, but has shape {list(shape)}")
    if page_table is not None:
        _check_tensor("page_table", page_table, {2: "[requests, pages]"}, INTEGERS, index_q.device)
    for name, x in per_row.items():
        _check_tensor(name, x, {1: "[rows]"}, INTEGERS, index_q.device, rows)
    if not isinstance(top_k, (int, torch.SymInt)):
        raise TypeError(f"top_k must be an int, but is a {type(top_k).__name__}")
