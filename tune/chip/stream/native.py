"""Compiles a core's linked IR for this CPU, so that it counts its scalar instructions and calls Python for the rest.

Python also gets every scalar load and store of UB and of global memory, as the instruction `LOAD` or `STORE` with the
address space and the size. So the native code touches only its own stack.
"""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tune.chip.core import ARITHMETIC, DIVISION, ISSUE, SCALAR_KINDS, UB_ACCESS
from tune.chip.stream.link import link
from tune.native import compile_here

OPERANDS = 5  # The most that an instruction has.
BY_A_CONSTANT = 4  # Instructions, for a division.
Callback = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * (1 + OPERANDS))

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_C_TYPES = {"float": ctypes.c_float, "double": ctypes.c_double}
_TYPE = r"ptr(?: addrspace\(\d+\))?|\w+"
_LOAD = re.compile(rf"(.* = )load (?:volatile )?({_TYPE}), (ptr addrspace\((\d)\) .*), align.*")
_STORE = re.compile(rf"  store (?:volatile )?(({_TYPE}) .*), (ptr addrspace\((\d)\) .*), align.*")
_DIVISION = re.compile(r"(.* = )([su](?:div|rem))(?: exact)? (\w+) (.*), (\S+)")
_FREE = {"phi", "bitcast", "zext", "sext", "trunc", "ptrtoint", "inttoptr", "freeze", "alloca", "ret", "unreachable"}
_REGISTERS = re.compile(r"GET\.|SBITSET|SET\.(CTRL|FFTS)")  # The scalar unit does these itself.

_COUNTS = range(len(SCALAR_KINDS))
_RUNTIME = f"""
@counts = global [{len(_COUNTS)} x i64] zeroinitializer
@escape = global ptr null
@callback = global ptr null
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32)

define internal void @count(i64 %kind, i64 %more) {{
  %at = getelementptr i64, ptr @counts, i64 %kind
  %old = load i64, ptr %at
  %new = add i64 %old, %more
  store i64 %new, ptr %at
  ret void
}}

; Another core may run during the callback, so `escape` is this core's only until then.
define internal i64 @python(i64 %number, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) {{
  %escape = load ptr, ptr @escape
  %callback = load ptr, ptr @callback
  %result = call i64 %callback(i64 %number, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e)
  store ptr %escape, ptr @escape
  store ptr %callback, ptr @callback
  %failed = load i1, ptr @failed
  br i1 %failed, label %leave, label %go_on
leave:
  call void @_longjmp(ptr %escape, i32 1)
  unreachable
go_on:
  ret i64 %result
}}
@failed = global i1 false
"""


def _bits(kind: str) -> int:
    return 64 if kind.startswith("ptr") else _FLOAT_BITS.get(kind) or int(kind[1:])


def _convert(value: str, source: str, target: str) -> str:
    """Defines `value.converted`, with the same low bits."""
    first = "ptrtoint" if source.startswith("ptr") else "bitcast"
    last = "inttoptr" if target.startswith("ptr") else "bitcast"
    have, want = _bits(source), _bits(target)
    resize = "zext" if have < want else "trunc" if have > want else "bitcast"
    return f"""
  {value}.bits = {first} {source} {value} to i{have}
  {value}.sized = {resize} i{have} {value}.bits to i{want}
  {value}.converted = {last} i{want} {value}.sized to {target}"""


def _bridge(symbol: str, number: int, result: str, parameters: list[str]) -> str:
    """A function that passes its arguments to Python, as 64-bit words."""
    named = [(f"%p{place}", kind) for place, kind in enumerate(parameters)]
    words = [f"i64 {name}.converted" for name, _ in named] + ["i64 0"] * (OPERANDS - len(named))
    end = "\n  ret void" if result == "void" else f"{_convert('%word', 'i64', result)}\n  ret {result} %word.converted"
    return f"""define internal {result} {symbol}({", ".join(f"{kind} {name}" for name, kind in named)}) {{\
{"".join(_convert(name, kind, "i64") for name, kind in named)}
  %word = call i64 @python(i64 {number}, {", ".join(words)}){end}
}}"""


def _safe_division(op: str, kind: str) -> str:
    """A lane that is masked off later may divide by zero, which would end this process."""
    return f"""define internal {kind} @{op}.{kind}({kind} %a, {kind} %b) {{
  %zero = icmp eq {kind} %b, 0
  %divisor = select i1 %zero, {kind} 1, {kind} %b
  %result = {op} {kind} %a, %divisor
  ret {kind} %result
}}"""


def _entry(function: str, parameters: list[str]) -> str:
    """Calls the kernel, from which a failed instruction jumps back here."""
    named = ", ".join(f"{kind} %p{place}" for place, kind in enumerate(parameters))
    return f"""define void @enter(ptr %callback, {named}) {{
  %escape = alloca [64 x i64], align 16
  %jumped = call i32 @_setjmp(ptr %escape) returns_twice
  %first = icmp eq i32 %jumped, 0
  br i1 %first, label %run, label %end
run:
  store ptr %escape, ptr @escape
  store ptr %callback, ptr @callback
  call void @{function}({named})
  br label %end
end:
  store i1 false, ptr @failed
  ret void
}}"""


def _parameters(header: str) -> list[str]:
    inside = re.sub(
        r"(?<!addrspace)\([^()]*\)", "", header[header.index("(", header.index("@")) + 1 : header.rindex(")")]
    )
    return [re.findall(_TYPE, parameter)[0] for parameter in inside.split(", ") if parameter]


class _Rewriter:
    def __init__(self) -> None:
        self.instructions: list[tuple[str, int]] = []  # By number, each one's name and how many operands it has.
        self.helpers: dict[str, str] = {}

    def _bridged(self, name: str, result: str, parameters: list[str], variant: str = "") -> str:
        symbol = f'@"{name}{variant}"'
        if symbol not in self.helpers:
            self.helpers[symbol] = _bridge(symbol, len(self.instructions), result, parameters)
            self.instructions.append((name, len(parameters)))
        return symbol

    def _instruction(self, line: str) -> tuple[str, int | None, int]:
        """Its new text, its kind, and how many machine instructions it is."""
        if match := _LOAD.match(line):
            start, kind, pointer, space = match.groups()
            symbol = self._bridged(f"LOAD.{space}.{-(-_bits(kind) // 8)}", kind, [f"ptr addrspace({space})"], kind)
            return f"{start}call {kind} {symbol}({pointer})", UB_ACCESS if space == "6" else ARITHMETIC, 1
        if match := _STORE.match(line):
            value, kind, pointer, space = match.groups()
            parameters = [kind, f"ptr addrspace({space})"]
            symbol = self._bridged(f"STORE.{space}.{-(-_bits(kind) // 8)}", "void", parameters, kind)
            return f"  call void {symbol}({value}, {pointer})", UB_ACCESS if space == "6" else ARITHMETIC, 1
        if match := _DIVISION.fullmatch(line):
            start, op, kind, dividend, divisor = match.groups()
            if divisor.isdigit():  # LLVM makes it a shift or a product, and then rounds that towards zero.
                return line, ARITHMETIC, BY_A_CONSTANT
            self.helpers[op + kind] = _safe_division(op, kind)
            return f"{start}call {kind} @{op}.{kind}({kind} {dividend}, {kind} {divisor})", DIVISION, 1
        if name := re.search(r"@llvm\.hivm\.([\w.]+)", line):
            return line.replace(name[0], f'@"{name[1]}"'), ARITHMETIC if _REGISTERS.match(name[1]) else ISSUE, 1
        if re.search(r"@llvm\.mem\w+\.\S*p[1-9]", line):
            raise NotImplementedError(f"the model doesn't know {line.strip()}")
        op = re.findall(r"^ *(?:%\S+ = )?(\S*)", line)[0]
        free = (
            op in _FREE or line.startswith(("   ", "  ]", "  br label")) or re.search("@llvm.(lifetime|assume)", line)
        )
        return line, None if free else DIVISION if op == "fdiv" else ARITHMETIC, 1

    def lines(self, ir: str) -> Iterator[str]:
        pending = [0 for _ in _COUNTS]
        for line in ir.splitlines():
            if declared := re.match(r"declare .*?(\w+) @llvm\.hivm\.([\w.]+)", line):
                self._bridged(declared[2], declared[1], _parameters(line))
            elif line.startswith("  "):
                line, kind, count = self._instruction(line)
                if kind is not None:
                    pending[kind] += count
                if re.match(r"  (br|switch|ret) |.*call .*@(?!llvm\.)", line):
                    yield from (f"  call void @count(i64 {kind}, i64 {n})" for kind, n in enumerate(pending) if n)
                    pending = [0 for _ in _COUNTS]
                yield line
            elif not line.startswith("target "):
                yield line


class Native:
    """One kernel function, compiled."""

    def __init__(self, stream: str, function: str) -> None:
        ir, rewriter = link(stream, function), _Rewriter()
        parameters = _parameters(re.findall(rf"^define .*@{function}\(.*", ir, re.MULTILINE)[0])
        body = list(rewriter.lines(ir))
        self._engine = compile_here(
            "\n".join([*body, *rewriter.helpers.values(), _entry(function, parameters), _RUNTIME]), 0
        )
        self.instructions = rewriter.instructions
        self.counts = (ctypes.c_int64 * len(_COUNTS)).from_address(self._engine.get_global_value_address("counts"))
        self._failed = ctypes.c_bool.from_address(self._engine.get_global_value_address("failed"))
        kinds = (_C_TYPES.get(kind, ctypes.c_int64) for kind in parameters)
        self._enter = ctypes.CFUNCTYPE(None, Callback, *kinds)(self._engine.get_function_address("enter"))

    def run(self, handlers: list[Callable[..., int | None]], arguments: list[Any]) -> None:
        """`handlers` has one for each of `instructions`. What one of them raises is raised here."""
        raised: list[BaseException] = []
        calls = [(handler, operands) for handler, (_, operands) in zip(handlers, self.instructions, strict=True)]

        def callback(number: int, *words: int) -> int:
            handler, operands = calls[number]
            try:
                return handler(*words[:operands]) or 0
            except BaseException as error:
                raised.append(error)
                self._failed.value = True
                return 0

        self._enter(Callback(callback), *arguments)
        if raised:
            raise raised[0]


@cache
def native(streams: tuple[str, ...], function: str) -> Native:
    if not streams:
        raise RuntimeError("this compiler ends at the scheduled IR; only triton-ascend 3.6 gives an instruction stream")
    return Native(next(stream for stream in streams if f"@{function}(" in stream), function)
