"""The fused kernel for Hopper, in Triton's lower-level dialect Gluon, which gives each warpgroup a job of its own.

One warpgroup gathers K and V into a ring of buffers in shared memory. Each of the others multiplies 64 of the tile's
rows by them, at its own pace, so that one's softmax runs while the other has the tensor cores.

    full[i]  A phase ends when buffer i has been filled.
    free[i]  A phase ends when every multiplying warpgroup is done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from triton_qsa.kernels.attention.gpu.common import (
    STEP,
    STEP_BLOCKS,
    find_job,
    finish_tile,
    store_part,
    token_members,
    token_slots,
)
from triton_qsa.kernels.attention.gpu.fused import UNSPECIALISED
from triton_qsa.kernels.common.indexing import BLOCK_SIZE, slot_offsets
from triton_qsa.kernels.common.softmax import LOWEST, round_weights, softmax_step

BAND = gl.constexpr(64)  # The rows of one warpgroup's products.
BUFFERS = gl.constexpr(5)  # With 128 rows of Q, they fill an SM's shared memory at dimension 256.
WARPS = gl.constexpr(4)  # In a warpgroup.
BY_BLOCK = gl.constexpr(gl.BlockedLayout([4, 8], [4, 8], [4, 1], [1, 0]))  # Eight threads copy a block.
BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))

# The second of each is Triton 3.6's name.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _gather(ring: gl.tuple, caches: gl.tuple, page_size: gl.tensor, entries: gl.tensor, steps: gl.tensor) -> None:
    """Copies each step's K and then its V into the ring."""
    buffers, full, free = ring
    token = gl.arange(0, STEP, gl.SliceLayout(1, BY_BLOCK))
    d = gl.arange(0, buffers.shape[2], gl.SliceLayout(0, BY_BLOCK))
    last = gl.load(entries + token // BLOCK_SIZE, steps > 0, 0)
    for step in range(steps):
        slots = token_slots(last, token)
        last = gl.load(entries + (step + 1) * STEP_BLOCKS + token // BLOCK_SIZE, step + 1 < steps, 0)
        for i in gl.static_range(2):
            cache, page_gap, slot_stride = caches[i]
            sources = cache + slot_offsets(slots, page_size, page_gap, slot_stride)
            lap, place = (2 * step + i) // buffers.shape[0], (2 * step + i) % buffers.shape[0]
            mbarrier.wait(free.index(place), (lap & 1) ^ 1)
            async_load(buffers.index(place), sources[:, None] + d[None, :])
            async_copy.mbarrier_arrive(full.index(place), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _filled(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, full, _free = ring
    mbarrier.wait(full.index(turn % buffers.shape[0]), (turn // buffers.shape[0]) & 1)
    hopper.fence_async_shared()
    return buffers.index(turn % buffers.shape[0])


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor) -> None:
    buffers, _full, free = ring
    barrier()
    mbarrier.arrive(free.index(turn % buffers.shape[0]))


@gluon.jit
def _multiply(band: gl.constexpr, SPLIT: gl.constexpr, shared: gl.tuple) -> None:
    """Attention for one band of the tile's (query, head) rows."""
    ring, bands, tile, union, results, scale = shared
    q, q_row_stride, q_head_stride, live, group, kv_heads = tile
    entries, members, steps = union
    out, lse, done, row_sums, first, split, splits = results
    own = bands.index(band)
    DIM: gl.constexpr = own.shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, STEP, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, DIM, 16])

    row = band * BAND + gl.arange(0, BAND, gl.SliceLayout(1, BY_ROW))
    d = gl.arange(0, DIM, gl.SliceLayout(0, BY_ROW))
    sources = q + (row // group).to(gl.int64) * q_row_stride + (row % group).to(gl.int64) * q_head_stride
    own.store(gl.load(sources[:, None] + d[None, :], (row < live * group)[:, None], 0.0))
    hopper.fence_async_shared()
    barrier()

    query = (band * BAND + gl.arange(0, BAND, gl.SliceLayout(1, SCORES))) // group
    query_bit = gl.where(query < live, 1 << gl.minimum(query, 31), 0)
    token = gl.arange(0, STEP, gl.SliceLayout(0, SCORES))
    acc = gl.zeros([BAND, DIM], gl.float32, SUMS)
    row_max = gl.full([BAND], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros([BAND], gl.float32, gl.SliceLayout(1, SCORES))
    for step in range(steps):
        keys = _filled(ring, 2 * step).permute((1, 0))
        scores = hopper.warpgroup_mma(own, keys, gl.zeros([BAND, STEP], gl.float32, SCORES), use_acc=False,
                                      is_async=True)
        queries = token_members(entries + step * STEP_BLOCKS, members + step * STEP_BLOCKS, token)
        scores = hopper.warpgroup_mma_wait(deps=[scores])
        _release(ring, 2 * step)

        scores = gl.where((queries[None, :] & query_bit[:, None]) != 0, scores, float("-inf"))
        weights, row_max, row_sum, decay = softmax_step(scores, row_max, row_sum, scale)
        weights = gl.convert_layout(round_weights(weights, own.dtype), gl.DotOperandLayout(0, SUMS, 2))
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]
        acc = hopper.warpgroup_mma(weights, _filled(ring, 2 * step + 1), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(deps=[acc])
        _release(ring, 2 * step + 1)

    row_max = gl.convert_layout(row_max, gl.SliceLayout(1, SUMS))
    row_sum = gl.convert_layout(row_sum, gl.SliceLayout(1, SUMS))
    held = band * BAND + gl.arange(0, BAND, gl.SliceLayout(1, SUMS))
    at, used = first + held // group * kv_heads * group + held % group, held < live * group
    if SPLIT:
        store_part(out, lse, row_sums, at * splits + split, used, gl.arange(0, DIM, gl.SliceLayout(0, SUMS)),
                   acc, row_max, row_sum)
    else:  # The output goes through shared memory, so that its stores are wide.
        own.store(finish_tile(lse + at, done + held // group * kv_heads, used, acc, row_max, row_sum, scale, own.dtype))
        targets = out + (first + row // group * kv_heads * group + row % group) * DIM
        gl.store(targets[:, None] + d[None, :], own.load(BY_ROW), (row < live * group)[:, None])


@gluon.jit(do_not_specialize=UNSPECIALISED)
def hopper_tile_kernel(
    out: gl.tensor, lse: gl.tensor, done: gl.tensor, row_sums: gl.tensor,
    q: gl.tensor, k_cache: gl.tensor, v_cache: gl.tensor,
    entries: gl.tensor, members: gl.tensor, lengths: gl.tensor,
    scale: gl.tensor, rows: gl.tensor, tile_rows: gl.tensor, group: gl.tensor, kv_heads: gl.tensor,
    capacity: gl.tensor, splits: gl.tensor, q_row_stride: gl.tensor, q_head_stride: gl.tensor, page_size: gl.tensor,
    k_page_gap: gl.tensor, k_slot_stride: gl.tensor, k_head_stride: gl.tensor, k_dim_stride: gl.tensor,
    v_page_gap: gl.tensor, v_slot_stride: gl.tensor, v_head_stride: gl.tensor, v_dim_stride: gl.tensor,
    ROWS: gl.constexpr, DIM: gl.constexpr,
) -> None:
    """As `fused_tile_kernel`, for caches whose tokens are dense and start at multiples of 16 bytes."""
    kv_head, split, first_row, live, start, steps = find_job(lengths, rows, tile_rows, splits, capacity)

    BANDS: gl.constexpr = ROWS // BAND
    bands = gl.allocate_shared_memory(q.dtype.element_ty, [BANDS, BAND, DIM], SWIZZLED)
    buffers = gl.allocate_shared_memory(q.dtype.element_ty, [BUFFERS, STEP, DIM], SWIZZLED)
    full = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(BUFFERS):
        mbarrier.init(full.index(i), count=WARPS * 32)
        mbarrier.init(free.index(i), count=BANDS)

    SPLIT: gl.constexpr = row_sums is not None
    pair = first_row * kv_heads + kv_head
    ring = buffers, full, free
    caches = ((k_cache + kv_head * k_head_stride, k_page_gap, k_slot_stride),
              (v_cache + kv_head * v_head_stride, v_page_gap, v_slot_stride))
    queries = (q + first_row * q_row_stride + kv_head * group * q_head_stride, q_row_stride, q_head_stride,
               live, group, kv_heads)
    union = entries + start, members + start, steps
    results = out, lse, done + pair, row_sums if SPLIT else lse, pair * group, split, splits
    shared = ring, bands, queries, union, results, scale
    sources = ring, caches, page_size, entries + start, steps
    if BANDS == 1:
        gl.warp_specialize([(_multiply, (gl.constexpr(0), SPLIT, shared)), (_gather, sources)], [WARPS], [56])
    else:  # The last list has the registers of each thread, for all but the first warpgroup.
        gl.warp_specialize([(_multiply, (gl.constexpr(0), SPLIT, shared)),
                            (_multiply, (gl.constexpr(1), SPLIT, shared)), (_gather, sources)],
                           [WARPS, WARPS], [224, 56])
