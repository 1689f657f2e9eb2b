"""Compiles a kernel's linalg to code for this CPU."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as jit
import triton
from triton._C.libtriton import ir, llvm

from tests.standins.linalg import library
from tune.native import compile_here

# Like Huawei's pipeline, this gives each result an empty tensor of its own. Where two share one, the bufferizer lets a
# fill in an inner loop overwrite the value that the outer loop starts from.
BUFFERIZE = """--inline --convert-elementwise-to-linalg --replicate-out-empty-tensor --empty-tensor-to-alloc-tensor
    --one-shot-bufferize=allow-return-allocs-from-loops --buffer-loop-hoisting"""
LOWER = """--convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf
    --arith-expand=include-bf16 --convert-math-to-llvm --finalize-memref-to-llvm --convert-func-to-llvm
    --convert-arith-to-llvm --convert-cf-to-llvm --reconcile-unrealized-casts"""
SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "f32": ctypes.c_float}
MEMREF = (ctypes.c_int64,) * 5  # Two pointers, an offset, a size and a stride.
GARBAGE = {"f32": "0x7FC00000", "bf16": "0x7FC0", "f16": "0x7E00", "i32": 0x3F3F3F3F, "i64": 0x3F3F3F3F3F}

for callback_name, callback in library.CALLBACKS.items():
    jit.add_symbol(callback_name, ctypes.cast(callback, ctypes.c_void_p).value)


class Program(NamedTuple):
    function: object
    vector_cores: int
    engine: object  # It owns the code.


def _optimise(text, passes):
    # The 3.2 line's compiler is a package of its own, which `standin_device` puts on the PATH.
    tool = shutil.which("bishengir-opt") or Path(triton.__file__).parent / "backends/ascend/bishengir/bin/bishengir-opt"
    result = subprocess.run([tool, *passes.split()], input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[:3000]
    return result.stdout


def _with_garbage(alloc):
    """What a masked load leaves unwritten is whatever UB held."""
    line, name, kind, element = alloc[0], *alloc.groups()
    return f"""{line}
        {name}_garbage = arith.constant {GARBAGE[element]} : {element}
        linalg.fill ins({name}_garbage : {element}) outs({name} : {kind})"""


def _portable(linalg):
    """With calls in place of Ascend's own operations."""
    for pattern, replacement in (
        (r"^#loc.*| loc\((?:[^()]|\([^()]*\))*\)| \{tt\.(?:divisibility|tensor_kind)[^}]*\}", ""),
        (r"^module.*", "module {" + library.DECLARATIONS),
        (r"hivm\.hir\.get_sub_block_idx -> i64", "func.call @vector_core() : () -> i64"),
        (r"hivm\.hir\.sync_block_wait\[<VECTOR>.*", "func.call @rendezvous() : () -> ()"),
        (r"hivm\.hir\.store ins\((\S+) : (.*?)\) outs\((\S+) : (.*)\) atomic = <add>", library.add_in_memory),
        (r"hivm\.hir\.sync_block_.*|gpu\.barrier|annotation\.mark.*", ""),
        (r"func\.func private @triton_([a-z_]+?)(_\d+)?\((.*)\) -> (\S+).*", library.define),
        (r"(%alloc\w*) = memref\.alloc\(\) : (memref<(?:\d+x)*(\w+)>)$", _with_garbage),
    ):
        linalg = re.sub(pattern, replacement, linalg, flags=re.MULTILINE)
    return linalg


def _translate(text):
    context = ir.context()
    ir.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        file.write(text)
        file.flush()
        module = ir.parse_mlir_module(file.name, context)
    llvm_context = llvm.context()
    return str(llvm.to_module(module, llvm_context))


@cache
def build(linalg):
    text = _optimise(_portable(linalg), BUFFERIZE)
    text = re.sub(r"memref\.copy (\S+), (\S+) : (.*) to (.*)", r"linalg.copy ins(\1 : \3) outs(\2 : \4)", text)
    engine = compile_here(_translate(_optimise(text, LOWER)), 1)

    name, header = re.search(r"func\.func @(\w+)\((.*)", linalg).groups()
    kinds = re.findall(r"%\w+: (\w+)", header)
    arguments = [part for kind in kinds for part in (MEMREF if kind == "memref" else [SCALARS[kind]])]
    function = ctypes.CFUNCTYPE(None, *arguments)(engine.get_function_address(name))
    return Program(function, 2 if "get_sub_block_idx" in linalg else 1, engine)
