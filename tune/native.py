"""Compiles LLVM IR for this CPU."""

from typing import Any

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# LLVM's code calls this to make a BF16, and older C runtimes lack it. It rounds to the nearest even.
_TO_BFLOAT16 = """
define bfloat @__truncsfbf2(float %x) {
    %bits = bitcast float %x to i32
    %high = lshr i32 %bits, 16
    %odd = and i32 %high, 1
    %bias = add i32 %odd, 32767
    %rounded = add i32 %bits, %bias
    %shifted = lshr i32 %rounded, 16
    %nan = fcmp uno float %x, %x
    %chosen = select i1 %nan, i32 32704, i32 %shifted
    %half = trunc i32 %chosen to i16
    %result = bitcast i16 %half to bfloat
    ret bfloat %result
}
"""


def this_cpu(optimisation: int) -> Any:
    features = llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, optimisation)


def compile_here(ir: str, optimisation: int) -> Any:
    """Returns the engine, which owns the code."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(ir + _TO_BFLOAT16), this_cpu(optimisation))
    engine.finalize_object()
    return engine
