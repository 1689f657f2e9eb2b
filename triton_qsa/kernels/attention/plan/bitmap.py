"""The union of a short context. Each row's codes become a bitmap of the context, so no lists have to merge."""

import triton
import triton.language as tl

from triton_qsa.kernels.attention.plan.sort import PADDING, code_of
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, LAST_TOKEN, is_under, shift_right, take, total
from triton_qsa.kernels.common.target import sort

WORD_BITS, WORDS_BITS = tl.constexpr(4), tl.constexpr(6)
WORD = tl.constexpr(1 << WORD_BITS.value)  # Blocks in a word of a bitmap. A float holds a word exactly.
WORDS = tl.constexpr(1 << WORDS_BITS.value)
STRETCH = tl.constexpr(WORDS.value * WORD.value)  # Blocks that are planned at a time.
BLOCK_CODES = tl.constexpr(128)  # From one block's code to the next one's.


@triton.jit
def _code_of_block(block: tl.tensor) -> tl.tensor:
    return code_of(block * BLOCK_SIZE + LAST_TOKEN)


@triton.jit
def _words(codes: tl.tensor, firsts: tl.tensor, wanted: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Words of some rows' bitmaps. Each has where its row's codes start, and the code of its own first block.

    Ascend has no scatter, so a binary search finds each word's codes. The result's bits past WORD mean nothing.
    """
    # Every code is at least 64 from `limit`, so clamping the difference gives a step of up to 64 either way.
    place, limit = firsts + (BLOCKS // 2 - 1), wanted - BLOCK_CODES // 2
    for halving in tl.static_range(2, 12):
        if BLOCKS >> halving > 64:
            place += tl.minimum(tl.maximum(limit - take(codes, place), -1), 1) * (BLOCKS >> halving)
        elif BLOCKS >> halving > 0:
            place += tl.minimum(tl.maximum(limit - take(codes, place), -(BLOCKS >> halving)), BLOCKS >> halving)
    place += is_under(take(codes, place), limit)

    # The word's codes are among the next WORD. Each one's bit number becomes a float's exponent, and those are summed.
    # A code before the word adds a half, which is rounded off, and one after it adds 2^WORD.
    SIZE: tl.constexpr = place.shape[0]
    following = take(codes, tl.reshape(place[None, :] + tl.arange(0, WORD)[:, None], [WORD * SIZE]))
    exponents = tl.reshape(following, [WORD, SIZE]) - (wanted - 127 * BLOCK_CODES)[None, :]
    exponents = tl.minimum(tl.maximum(exponents, 126 * BLOCK_CODES), (127 + WORD) * BLOCK_CODES)
    return tl.sum((exponents * (2**23 // BLOCK_CODES)).to(tl.float32, bitcast=True), 0).to(tl.int32)


@triton.jit
def _find_members(
    start: tl.tensor, codes: tl.tensor, row_bits: tl.tensor, rows: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    """Which rows selected each of the STRETCH blocks from `start` on. `row_bits` is 0 for a row that is left out."""
    GROUP: tl.constexpr = 2048 // BLOCKS  # Rows that are searched together.
    word, place = tl.arange(0, GROUP * WORDS), tl.arange(0, 2 * GROUP * BLOCKS)
    firsts = shift_right(word, WORDS_BITS) * (BLOCKS + PADDING)
    wanted = _code_of_block(start + (word & (WORDS - 1)) * WORD)
    bits = ((tl.arange(0, WORD) + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)
    masks = tl.zeros([WORD, WORDS], tl.int32)
    for row in range(0, rows, GROUP):
        count = tl.minimum(rows - row, GROUP) * (BLOCKS + PADDING)
        own = tl.load(codes + row * (BLOCKS + PADDING) + place, place < count, 0.0).to(tl.int32, bitcast=True)
        words = tl.reshape(_words(own, firsts, wanted, BLOCKS), [GROUP, 1, WORDS])
        selected = tl.minimum(words & bits[None, :, None], 1)
        masks += tl.sum(selected * take(row_bits, row + tl.arange(0, GROUP))[:, None, None], 0)
    block = tl.arange(0, STRETCH)
    return take(tl.reshape(masks, [STRETCH]), (block & (WORD - 1)) * WORDS + shift_right(block, WORD_BITS))


@triton.jit
def list_stretch(
    start: tl.tensor, context: tl.tensor, may_be_whole: tl.tensor, dense: tl.tensor, codes: tl.tensor,
    row_bits: tl.tensor, rows: tl.tensor, BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The codes and masks of a stretch's entries, their number, and whether they are all its blocks.

    They are if that may be, and if the rows selected at least `dense` in 16 of them.
    """
    place, size = tl.arange(0, STRETCH), tl.minimum(context - start, STRETCH)
    masks = _find_members(start, codes, row_bits, rows, BLOCKS)
    count = total(tl.minimum(masks, 1))
    whole = may_be_whole & (count * 16 >= size * dense)
    count = tl.where(whole, size, count)
    kept = tl.minimum(place, tl.maximum(count - 1, 0))
    if ~whole:
        order = sort((place + STRETCH - tl.minimum(masks, 1) * STRETCH).to(tl.float32))
        kept = tl.gather(order, kept, 0).to(tl.int32) & (STRETCH - 1)
    return _code_of_block(start + kept), take(masks, kept), count, whole
