"""The instructions of the scalar unit that its native code leaves to us: registers, flags, loads and stores."""

import numpy as np

from tune.chip.core import ChipError, Copy
from tune.chip.memref import Memref
from tune.chip.stream.core import StreamCore, fields, instruction, refuse

PIPE_NAMES = {0: "S", 1: "V", 2: "M", 3: "MTE1", 4: "MTE2", 5: "MTE3", 6: "ALL", 10: "FIX"}
WITH_PEERS = 2  # The mode of a flag between a cube core and its vector cores.


def _pipe(number: int) -> str:
    if number not in PIPE_NAMES:
        refuse(f"pipe {number}")
    return PIPE_NAMES[number]


@instruction(r"SET\.FLAG\.(?:IMM|REG)", None)
def set_flag(core: StreamCore, source: int, target: int, number: int) -> None:
    core.set_event(_pipe(source), _pipe(target), number)


@instruction(r"WAIT\.FLAG\.(?:IMM|REG)", None)
def wait_flag(core: StreamCore, source: int, target: int, number: int) -> None:
    core.wait_event(_pipe(source), _pipe(target), number)


@instruction("BARRIER", None)
def barrier(core: StreamCore, pipe: int) -> None:
    core.barrier(_pipe(pipe))


@instruction(r"SET\.CROSS\.CORE", None)
def signal(core: StreamCore, pipe: int, word: int) -> None:
    _, mode, number = fields(word, 1, -3, 2, -2, 4)
    if mode != WITH_PEERS:
        refuse("flags between programs")
    core.signal_peers(_pipe(pipe), number)


@instruction(r"WAIT\.FLAG\.DEV\.REG", None)
def await_signal(core: StreamCore, number: int) -> None:
    core.await_peers(number)


@instruction("TRAP", None)
def trap(core: StreamCore) -> None:
    raise ChipError("the library traps")


@instruction(r"GET\.BLOCK\.IDX", None)
def program_index(core: StreamCore) -> int:
    return core.program.index


@instruction(r"GET\.SUBBLOCKID", None)
def vector_core_index(core: StreamCore) -> int:
    return int(core.name == "vector1")


@instruction(r"GET\.SUBBLOCKDIM", None)
def vector_cores(core: StreamCore) -> int:
    return 1 if core.name == "cube" else sum(name != "cube" for name in core.program.cores)


@instruction("SBITSET([01])", None)
def with_bit(value: str, core: StreamCore, word: int, bit: int) -> int:
    return word & ~(1 << bit) | int(value) << bit


@instruction(r"SET\.(CTRL|FFTS\.BASE\.ADDR|MOV\.PAD\.VAL|FMATRIX|FMATRIX\.B|ND\.PARA|PADDING)", "S")
def set_register(name: str, core: StreamCore, word: int) -> None:
    core.registers[name] = word


@instruction("MOVEMASK", "V")
def set_mask(core: StreamCore, half: int, word: int) -> None:
    core.registers["MASK", half] = word


@instruction("MOVEVA", "V")
def set_addresses(core: StreamCore, register: int, place: int, first: int, second: int) -> None:
    """A register holds the addresses of eight blocks."""
    core.registers["VA", 8 * register + place], core.registers["VA", 8 * register + place + 1] = first, second


@instruction(r"GET\.(CTRL)", None)
def get_register(name: str, core: StreamCore) -> int:
    return int(core.register(name))


@instruction(r"GET\.(ACC\.VAL|MAX\.MIN\.CNT|RSVD\.CNT)", "S")
def get_result(name: str, core: StreamCore) -> int:
    """What a vector instruction has left in a register."""
    core.rely_on(name, core.register(name))
    return get_register(name, core)


def _element(core: StreamCore, space: str, size: str, address: int) -> Memref:
    dtype = np.dtype(f"u{size}")
    if space == "6":
        return core.on_chip("UB", address, dtype, (1,))
    if space != "1":
        refuse(f"a scalar access to address space {space}")
    x = core.in_global(address, dtype, (1,))
    core.note("S", Copy(x.name, x.base, dtype.itemsize))
    return x


@instruction(r"LOAD\.(\d)\.(\d)", "S")
def load(space: str, size: str, core: StreamCore, address: int) -> int:
    value = core.read(x := _element(core, space, size, address))
    core.rely_on(x, value)
    return int(value[0])


@instruction(r"STORE\.(\d)\.(\d)", "S")
def store(space: str, size: str, core: StreamCore, value: int, address: int) -> None:
    core.write(_element(core, space, size, address), value & (1 << 8 * int(size)) - 1)


@instruction(r"LD\.DEV\.[us](\d+)\.GM", "S")
def load_uncached(bits: str, core: StreamCore, address: int, offset: int) -> int:
    return load("1", str(int(bits) // 8), core, address + offset)


@instruction(r"ST\.DEV\.[us](\d+)", "S")
def store_uncached(bits: str, core: StreamCore, value: int, address: int, offset: int) -> None:
    """The scalar unit sets a flag for other cores by a store to their scheduler."""
    if address == core.registers.get("FFTS.BASE.ADDR"):
        signal(core, 0, value)
    else:
        store("1", str(int(bits) // 8), core, value, address + offset)


@instruction(r"DCCI(?:\.DST)?", None)
def clean_cache(core: StreamCore, *_: int) -> None:
    """The stand-in's scalar unit keeps no values in its cache, so there is nothing to write back."""
