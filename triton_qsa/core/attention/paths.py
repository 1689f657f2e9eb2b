"""Which calls can't take a fast path at all: the Triton backend's tiles, or CANN's op that reads the pool in place."""

from functools import lru_cache
from typing import TYPE_CHECKING

from triton_qsa.core.attention.config import MAX_TILE_ROWS
from triton_qsa.core.sizes import BLOCK_SIZE, SORT_SIZES

if TYPE_CHECKING:
    from torch import Tensor

Sizes = tuple[int, ...]

PAGED_PACKAGE = "cann_ops_transformer"
PAGED_MODULE = f"{PAGED_PACKAGE}.ops.attention.generic_block_sparse_attention"
CANN_PAGE_SIZE = 128
MIN_SCALE = 1e-20  # Masks are added before scaling, and must outweigh any score after it.


def page_gap(cache: "Tensor") -> int:
    """How many elements further a page starts than it would if all the slots were evenly spaced."""
    pages, page_size = cache.shape[:2]
    return cache.stride(0) - page_size * cache.stride(1) if pages > 1 and page_size > 1 else 0


def size_cause(group: int, width: int) -> str | None:
    """Why rows of so many slots, or so many query heads to a KV head, are too large for a tile."""
    if width // BLOCK_SIZE > SORT_SIZES[-1]:
        return f"a row has {width // BLOCK_SIZE} blocks, and tiles take at most {SORT_SIZES[-1]}"
    if group > MAX_TILE_ROWS:
        return f"there are {group} query heads to a KV head, and tiles take at most {MAX_TILE_ROWS}"
    return None


def row_cause(
    k_cache: "Tensor", v_cache: "Tensor", group: int, width: int, block_size: int | None, scale: float | None
) -> str | None:
    """Why no configuration can take this call down the tile path, or None. The token op has no `block_size`."""
    shape = k_cache.shape
    page_size = shape[1]
    if block_size is None:
        if len(shape) == 4 and page_size % BLOCK_SIZE and (page_gap(k_cache) or page_gap(v_cache)):
            needed = f"a multiple of {BLOCK_SIZE} where there are gaps between pages"
            return f"the page size is {page_size}, and tiles need {needed}"
    elif block_size != BLOCK_SIZE:
        return f"block_size is {block_size}, and tiles need {BLOCK_SIZE}"
    elif page_size % BLOCK_SIZE:
        return f"the page size is {page_size}, and tiles need a multiple of {BLOCK_SIZE}"
    if cause := size_cause(group, width):
        return cause
    if scale is not None and scale < MIN_SCALE:
        return f"softmax_scale is under {MIN_SCALE:g}, which is the least that tiles take"
    return None


def cann_pages(shape: Sizes, strides: Sizes) -> tuple[int, bool] | None:
    """If a cache lies in dense pages of CANN's size: their stride, and whether heads come before tokens in them."""
    (pages, page_size, heads, dim), (page, token, head, element) = shape, strides
    tokens_first = token == heads * dim and (heads == 1 or head == dim)
    if element != 1 or pages * page_size % CANN_PAGE_SIZE:
        return None
    if page_size == CANN_PAGE_SIZE and (tokens_first or (token == dim and head == page_size * dim)):
        return page, not tokens_first
    return (CANN_PAGE_SIZE * token, False) if tokens_first and page == page_size * token else None


@lru_cache(maxsize=256)
def paged_cause(shape: Sizes, k_strides: Sizes, v_strides: Sizes, block_size: int, scale: float | None) -> str | None:
    """Why CANN's paged op can't take this call of the block op, or None."""
    if block_size != BLOCK_SIZE or shape[1] % BLOCK_SIZE:
        return f"it needs blocks of {BLOCK_SIZE} tokens, and pages of whole blocks"
    if scale is not None and scale < MIN_SCALE:
        return f"softmax_scale is under {MIN_SCALE:g}, and the op would take 0 for its default"
    k, v = cann_pages(shape, k_strides), cann_pages(shape, v_strides)
    if not (k and v and k[1] == v[1]):
        return f"the caches don't lie alike in dense pages of {CANN_PAGE_SIZE} tokens"
    return None
