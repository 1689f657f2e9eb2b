"""Turns each device function of the scheduled IR into a Python function of a core.

Control flow and scalar arithmetic become Python's own. Every other operation becomes a call of the core's method of
the same name, so one that the core doesn't know is an error.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import cache
from typing import Any

import numpy as np

from tune.chip.core import ARITHMETIC, DIVISION, ISSUE

_VALUE = r"%[\w#-]+"
_ARITHMETIC = {
    "addi": "{} + {}", "subi": "{} - {}", "muli": "{} * {}", "divsi": "divide({}, {})", "divui": "{} // {}",
    "remsi": "{0} - divide({0}, {1}) * {1}", "remui": "{} % {}", "minsi": "min({}, {})", "maxsi": "max({}, {})",
    "andi": "{} & {}", "ori": "{} | {}", "xori": "{} ^ {}", "shli": "{} << {}", "shrsi": "{} >> {}",
    "minimumf": "min({}, {})", "maximumf": "max({}, {})", "divf": "{} / {}",
    "addf": "{} + {}", "subf": "{} - {}", "mulf": "{} * {}", "select": "{1} if {0} else {2}",
    "index_cast": "{}", "index_castui": "int({})",
    "extsi": "{}", "extui": "int({})", "trunci": "{}", "sitofp": "float({})", "fptosi": "int({})",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FREE = {"pointer_cast", "alloca", "cast", "bitcast", "collapse_shape", "expand_shape", "index_cast", "extsi", "trunci"}
_HELPERS = {name: getattr(np, name) for name in ("inf", "nan", "int32", "float32")}
_HELPERS["divide"] = lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b)


def _python(text: str) -> str:
    return re.sub(_VALUE, lambda value: "v" + re.sub(r"\W", "_", value[0]), text)


def _values(text: str) -> list[str]:
    return [_python(value) for value in re.findall(_VALUE, text)]


def _tuple(values: list[str]) -> str:
    return "(" + "".join(f"{value}, " for value in values) + ")"


def _constant(text: str) -> object:
    literal, _, kind = text.partition(" : ")
    if "f" not in kind:
        return {"true": True, "false": False}[literal] if not kind else int(literal)
    if literal.startswith("0x"):
        bits = int(literal, 16)
        raw = np.uint16(bits).view(np.float16) if kind == "f16" else np.uint32(bits << 16 * (kind == "bf16")).view("f4")
        return float(raw)
    return float(np.float32(literal))


def _affine(op: str, rest: str, maps: dict[str, str]) -> str:
    parameters, body = maps[rest.split("(")[0]].split(" -> ")
    bound = dict(zip(re.findall(r"[ds]\d+", parameters), _values(rest), strict=True))
    body = re.sub(r"\b[ds]\d+", lambda name: bound[name[0]], body).replace("floordiv", "//").replace("mod", "%")
    body = re.sub(r"ceildiv (\w+)", r"* -1 // \1 * -1", body)
    return body if op == "apply" else f"{op}{body}"


def _scalar(op: str, rest: str) -> str:
    if op in ("cmpi", "cmpf"):
        return "{1} {0} {2}".format(_COMPARISONS[rest.split(",")[0][-2:]], *_values(rest))
    if op == "bitcast":
        return ("float(int32({}).view('f4'))" if rest.endswith("f32") else "int(float32({}).view('i4'))").format(
            *_values(rest)
        )
    if op not in _ARITHMETIC:
        raise NotImplementedError(f"the model doesn't know arith.{op}")
    expression = _ARITHMETIC[op].format(*_values(rest))
    wraps = op in ("addi", "subi", "muli", "shli", "trunci") and rest.endswith("i32")
    return f"(({expression}) + 2**31 & 2**32 - 1) - 2**31" if wraps else expression


def _call(op: str, rest: str, known: Container[str]) -> str:
    """The operands in order, then each [list] of numbers, then the operation's text without its values."""
    if op not in known:
        raise NotImplementedError(f"the model doesn't know {op}")
    temporaries = "".join(f"core.temp_buffer({_python(x)}); " for x in re.findall(rf"temp_buffer\(({_VALUE})", rest))
    rest = re.sub(
        r"(temp_buffer|ping_pong_signal)\([^)]*\)|(pad_value|left_padding_num|ffts_base_addr) = \S+", "", rest
    )
    rest = re.sub(r"\[(<\w+>), (<\w+>), (?:<EVENT_ID(\d+)>|(%\w+))\]", r"\1 \2 [\3\4]", rest)
    rest = re.sub(r"flag = (\S+)", r"[\1]", rest)
    bare = re.sub(r"strided<[^>]*>|\{[^{}]*\}|\[+#hivm.unit_flag[^]]*\]+", "", rest)
    lists = re.findall(r"\[\[.*?\]\]|\[[^<\[\]]*\]", bare)
    operands = _values(re.sub(r"\[.*?\]", "", bare))
    return f"{temporaries}core.{op}({', '.join([*operands, *map(_python, lists), repr(rest)])})"


def _statements(lines: list[str], maps: dict[str, str], known: Container[str]) -> Iterator[tuple[int, str, int | None]]:
    """Each statement's depth and text, and the kind of scalar instruction that it is, if any."""
    yields_to: list[list[str]] = []
    for line in lines:
        depth = len(yields_to)
        if line.startswith("} else"):
            yield depth - 1, "else:", None
            yield depth, "pass", None
            continue
        if line.startswith("}"):
            yields_to.pop()
            continue
        match = re.match(r"(?:(%[\w-]+(?:, %[\w-]+)*)(?::(\d+))? = )?([\w.]+) ?(.*)", line)
        assert match, line
        name, count, full_op, rest = match.groups()
        results = _values(" ".join(f"{name}#{i}" for i in range(int(count))) if count else name or "")
        assign = f"{', '.join(results)} = " if results else ""
        dialect, _, op = full_op.rpartition(".")

        if full_op == "scf.for":
            index, start, stop, step, *carried = _values(rest)
            yield depth, f"{_tuple(results)} = {_tuple(carried[1::2])}", None
            yield depth, f"for {index} in range({start}, {stop}, {step}):", None
            yield depth + 1, f"{_tuple(carried[::2])} = {_tuple(results)}", ARITHMETIC
            yields_to.append(results)
        elif full_op == "scf.if":
            yield depth, "pass", ARITHMETIC
            yield depth, f"if {_values(rest)[0]}:", None
            yield depth + 1, "pass", None
            yields_to.append(results)
        elif full_op == "scf.yield":
            yield depth, f"{_tuple(yields_to[-1])} = {_tuple(_values(rest))}", None
        elif full_op == "arith.constant":
            yield depth, f"{assign}{_constant(rest)}", None
        elif dialect in ("arith", "affine"):
            value = _scalar(op, rest) if dialect == "arith" else _affine(op, rest, maps)
            divides = op.startswith(("div", "rem")) and not re.search(r", %c\d", rest)  # By a constant, it is cheap.
            yield depth, assign + value, None if op in _FREE else DIVISION if divides else ARITHMETIC
        elif op != "return":
            method = f"scalar_{op}" if full_op in ("memref.load", "memref.store") else op
            named = f"{name[1:]} {rest}" if op == "pointer_cast" else rest  # That tells one buffer from another.
            kind = None if op in _FREE else ARITHMETIC if dialect == "memref" else ISSUE
            yield depth, assign + _call(method, named, known), kind


@cache
def translate(log: str, known: frozenset[str]) -> dict[str, Callable[..., None]]:
    """By name, `function(core, *arguments)`. `known` names the core's methods."""
    ir = re.sub(r" loc\(.*\)$", "", log, flags=re.MULTILINE)
    maps = dict(re.findall(r"(#map\d*) = affine_map<(.*)>", ir))
    functions: dict[str, Any] = {}
    for name, header, body in re.findall(r"func\.func @(\w+)(\(%arg.*?)\n(.*?)\n  }", ir, re.DOTALL):
        source = [f"def {name}(core, {', '.join(_values(header))}):", " scalar = core.scalar"]
        for argument, kind in re.findall(r"(%arg\d+): (memref<\w*\??\w+)", header)[1:]:  # The first is never used.
            source.append(f" {_python(argument)} = core.bitcast({_python(argument)}, {kind!r})")
        for depth, statement, kind in _statements([line.strip() for line in body.splitlines()], maps, known):
            source.append(" " * (depth + 1) + f"scalar[{kind}] += 1; " * (kind is not None) + statement)
        exec("\n".join(source), dict(_HELPERS), functions)
    return functions
