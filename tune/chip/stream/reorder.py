"""The vector unit's instructions that put elements in other places: broadcast, gather, pick, transpose and sort."""

import numpy as np

from tune.chip import rates
from tune.chip.core import ChipError, Work
from tune.chip.stream.copies import aligned
from tune.chip.stream.core import BLOCK, DTYPES, StreamCore, fields, instruction, refuse
from tune.chip.stream.lanes import COUNTING, Lanes, Operand, as_index, index, places_of, unary_operands
from tune.chip.stream.vector import note, read_bits

# The built-in patterns of VREDUCEv2, as the first element kept and the step.
PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}
RUN = 32  # Elements that one repeat of VBS32 sorts.
PAIR = DTYPES["u64"]  # What the sorts work on: a score in the low bits, and its index in the high half.


@instruction(r"VBRCB\.(b\d+)", "V")
def broadcast_to_blocks(kind: str, core: StreamCore, target: int, source: int, config: int) -> None:
    """Each repeat takes the next eight elements, and fills a block with each."""
    repeats, y, _ = unary_operands(config, target, source, DTYPES[kind])
    lanes = Lanes.whole(repeats, y.dtype)
    if repeats:
        values = core.read(core.on_chip("UB", aligned(source), y.dtype, (8 * repeats,)))
        core.write_lanes(y.dtype, index(y, lanes), values.repeat(BLOCK // y.dtype.itemsize))
    note(core, "VBRCB", lanes, 1)


@instruction(r"VGATHER\.(b\d+)", "V")
def gather(kind: str, core: StreamCore, target: int, offsets: int, config: int) -> None:
    dtype, (base, stride, repeats) = DTYPES[kind], fields(config, 32, 8, -16, 8)
    if (lanes := Lanes.masked(core, repeats, dtype)).total:
        listed = Operand(offsets, DTYPES["u32"], 1, 32 // dtype.itemsize)
        addresses = base + core.read_lanes(listed.dtype, index(listed, lanes)).astype(np.int64)
        core.rely_on(f"UB at byte {offsets}", addresses)
        if (addresses % dtype.itemsize).any():
            raise ChipError("a gather's address is not that of an element")
        values = core.read_lanes(dtype, as_index(addresses // dtype.itemsize, dtype))
        core.write_lanes(dtype, index(Operand(target, dtype, 1, stride), lanes), values)
    core.note("V", Work("VGATHER", lanes.total / rates.GATHERED))


@instruction(r"VREDUCEv2\.(b\d+)", "V")
def pick(kind: str, core: StreamCore, target: int, source: int, chosen: int, config: int) -> None:
    """Packs the elements that a pattern keeps. A counting mask gives the elements of each repeat."""
    low, block_stride, pattern, stride, chosen_stride, high = fields(config, 8, 8, 8, 16, 16, 8)
    dtype, repeats = DTYPES[kind], high << 8 | low
    lanes = Lanes.masked(core, 1, dtype) if core.registers["CTRL"] & COUNTING else Lanes.whole(1, dtype)
    first = places_of(Operand(source, dtype, block_stride, 8 * block_stride), lanes)
    kept = []
    for repeat in range(repeats if lanes.total else 0):
        if pattern:
            keep = slice(PATTERNS[pattern][0], None, PATTERNS[pattern][1])
        else:
            keep = read_bits(core, chosen + repeat * chosen_stride * BLOCK, lanes.total).astype(bool)  # type: ignore[assignment]
        kept.append(first[keep] + repeat * stride * BLOCK // dtype.itemsize)
    core.registers["RSVD.CNT"] = count = sum(map(len, kept))
    if count:
        values = core.read_lanes(dtype, as_index(np.concatenate(kept), dtype))
        core.write(core.on_chip("UB", aligned(target), dtype, (count,)), values)
    core.note("V", Work("VREDUCE", repeats * -(-lanes.total * dtype.itemsize // rates.PICKED_BYTES)))


@instruction(r"S\.VNCHWCONV\.(b\d+)", "V")
def transpose(kind: str, core: StreamCore, targets: int, sources: int, config: int, *upper: int) -> None:
    """Each repeat transposes the 16 blocks that two registers list. Of bytes, it takes one half of every block."""
    dtype, (target_stride, source_stride, repeats) = DTYPES[kind], fields(config, 16, 16, -24, 8)
    per_block = BLOCK // dtype.itemsize
    width = min(per_block, 16)
    turns = np.arange(repeats) + (repeats == 1)  # A lone repeat starts one stride on.

    def places(register: int, stride: int, half: int) -> np.ndarray:
        blocks = np.array([aligned(core.register(("VA", 8 * register + block))) // BLOCK for block in range(16)])
        return (turns[:, None] * stride + blocks)[:, :, None] * per_block + half * width + np.arange(width)

    if repeats:
        target_half, source_half = upper or (0, 0)
        source = places(sources, source_stride, source_half).swapaxes(1, 2)
        values = core.read_lanes(dtype, as_index(source.ravel(), dtype))
        core.write_lanes(dtype, as_index(places(targets, target_stride, target_half).ravel(), dtype), values)
    core.note("V", Work("VNCHWCONV", 2 * repeats))


def _descending(pairs: np.ndarray, kind: str) -> np.ndarray:
    """Along the last axis. Equal scores keep their order, and the bits of NaN rank it beyond infinity."""
    bits = 8 * DTYPES[kind].itemsize
    magnitude = (pairs & (1 << bits - 1) - 1).astype(np.int64)
    order = np.where(pairs >> bits - 1 & 1, magnitude, -magnitude).argsort(kind="stable")
    return np.take_along_axis(pairs, order, -1)


@instruction(r"VBS32\.(f\d+)", "V")
def sort_runs(kind: str, core: StreamCore, target: int, scores: int, indices: int, config: int) -> None:
    (repeats,) = fields(config, -56, 8)
    if repeats:
        low, high = (
            core.read(core.on_chip("UB", aligned(address), DTYPES[own], (repeats, RUN), RUN)).astype(PAIR)
            for address, own in ((scores, kind.replace("f", "b")), (indices, "u32"))
        )
        core.write(core.on_chip("UB", aligned(target), PAIR, (repeats, RUN), RUN), _descending(low | high << 32, kind))
    core.note("V", Work("VBS32", repeats * RUN / rates.SORTED))


@instruction(r"VMRGSORT\.(f\d+)\.V220", "V")
def merge_runs(kind: str, core: StreamCore, target: int, addresses: int, lengths: int, config: int) -> None:
    """Merges up to four sorted runs. Each further repeat takes as many again, from where the last ended."""
    repeats, used = fields(config, 8, 4)
    if used not in (3, 7, 15):
        refuse(f"a merge of the runs {used:#b}")
    runs = list(zip(fields(addresses, 16, 16, 16, 16), fields(lengths, 16, 16, 16, 16), strict=True))
    runs = [run for run in runs[: used.bit_count()] if run[1]]
    total = sum(length for _, length in runs)
    if repeats * total:
        parts = [core.read(core.on_chip("UB", 8 * at, PAIR, (repeats, length), total)) for at, length in runs]
        merged = _descending(np.concatenate(parts, 1), kind)
        core.write(core.on_chip("UB", aligned(target), PAIR, (repeats, total), total), merged)
    core.note("V", Work("VMRGSORT", repeats * total / rates.SORTED))
