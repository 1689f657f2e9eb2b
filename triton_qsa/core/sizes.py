"""Sizes and limits of the ops. `triton-qsa --help` reads them, so this imports nothing."""

BLOCK_SIZE = 4  # Tokens in a block. The indexer selects whole blocks, and has one key for each.
DRAFT_ROWS = 4  # The most rows that a request has in decode, when it verifies draft tokens.
DOCUMENT_PAGE = 64  # Tokens in one of the overlapping pages through which the kernels read a pack of documents.

MAX_INDEX = 2**30  # Positions, slots and (row, head) pairs stay under this, which leaves room in an int32.
MAX_WIDTH = 2**21  # Slots in a row: twice the longest context.

DIMS = (64, 128, 256)  # The head dimensions that the kernels take.
SORT_SIZES = (512, 1024, 2048)  # The kernels are compiled for rows of up to so many blocks.

# The shapes that the commands cover by default.
SHIPPED_SHAPES = ((24, 2), (12, 1), (6, 1), (3, 1), (16, 2), (8, 1), (4, 1), (2, 1))  # (query heads, KV heads)
INDEXER_SHAPES = ((4, 128), (4, 256), (16, 256))  # (heads, dim)


def is_decode(rows: int, requests: int) -> bool:
    """Or verify. Such rows select from the paged index cache, in place."""
    return rows <= DRAFT_ROWS * requests


def row_width(top_k: int) -> int:
    """The slots of `top_k` blocks and of the longest tail."""
    return (top_k + 1) * BLOCK_SIZE - 1


def sort_size(top_k: int) -> int:
    """The narrowest sort that holds a row of `top_k` blocks."""
    return next(size for size in SORT_SIZES if size >= top_k)


def power_of_two(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)
