"""Which calls can't take the Triton backend's tile path at all, so that every row takes the slow row path."""

from typing import TYPE_CHECKING

from triton_qsa.core.attention.config import MAX_TILE_ROWS
from triton_qsa.core.sizes import BLOCK_SIZE, SORT_SIZES

if TYPE_CHECKING:
    from torch import Tensor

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
