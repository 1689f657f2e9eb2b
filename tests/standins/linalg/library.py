"""What the linalg leaves to Ascend's library and to its hardware."""

import ctypes
import threading

import numpy as np

core = threading.local()  # Its `number`, and its program's `barrier`.


def _sort(address, count):
    np.ctypeslib.as_array((ctypes.c_float * count).from_address(address)).sort()


CALLBACKS = {
    "vector_core": ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: core.number),
    "rendezvous": ctypes.CFUNCTYPE(None)(lambda: core.barrier.wait()),
    "sort_floats": ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(_sort),
}
DECLARATIONS = """
    func.func private @vector_core() -> i64
    func.func private @rendezvous()
    func.func private @sort_floats(i64, i64)
"""


# Each is for one axis, ascending, of arguments %0, %1... with types {0}, {1}...
BODIES = {
    "gather": """
        %empty = tensor.empty() : {result}
        %size = tensor.dim %0, %zero : {0}
        %result = linalg.map ins(%1 : {1}) outs(%empty : {result}) (%place: i32) {{
            %at = arith.index_cast %place : i32 to index
            %inside = arith.cmpi ult, %at, %size : index
            cf.assert %inside, "a gather reads outside its vector"
            %value = tensor.extract %0[%at] : {0}
            linalg.yield %value : f32
        }}""",
    "indirect_load": """
        %empty = tensor.empty() : {result}
        %result = linalg.map ins(%1 : {1}) outs(%empty : {result}) (%offset: i64) {{
            %at = arith.index_cast %offset : i64 to index
            %value = memref.load %0[%at] : {0}
            linalg.yield %value : {element}
        }}""",
    "cumsum": """
        %size = tensor.dim %0, %zero : {0}
        %one = arith.constant 1 : index
        %result = scf.for %at = %one to %size step %one iter_args(%sums = %0) -> {0} {{
            %before = arith.subi %at, %one : index
            %earlier = tensor.extract %sums[%before] : {0}
            %own = tensor.extract %sums[%at] : {0}
            %sum = arith.addf %earlier, %own : f32
            %next = tensor.insert %sum into %sums[%at] : {0}
            scf.yield %next : {0}
        }}""",
    "sort": """
        %copy = memref.alloc() : {buffer}
        bufferization.materialize_in_destination %0 in writable %copy : ({0}, {buffer}) -> ()
        %at = memref.extract_aligned_pointer_as_index %copy : {buffer} -> index
        %size = tensor.dim %0, %zero : {0}
        %address = arith.index_cast %at : index to i64
        %count = arith.index_cast %size : index to i64
        func.call @sort_floats(%address, %count) : (i64, i64) -> ()
        %result = bufferization.to_tensor %copy restrict writable : {buffer}""",
}


def define(declaration):
    name, suffix, arguments, result = declaration.groups("")
    types, element = arguments.split(", "), result[result.rindex("x") + 1 : -1]
    body = BODIES[name].format(*types, result=result, element=element, buffer=result.replace("tensor", "memref"))
    parameters = ", ".join(f"%{place}: {kind}" for place, kind in enumerate(types))
    return f"""func.func private @triton_{name}{suffix}({parameters}) -> {result} {{
        %zero = arith.constant 0 : index {body}
        return %result : {result}
    }}"""


def add_in_memory(store):
    """An atomic sum. One of several rows is the cube's work. Both vector cores' threads run that, so the first adds."""
    values, tensor, target, memref = store.groups()
    name, axes = f"%sum_{store.start()}", range(tensor.count("x"))
    loops = "".join(
        f"""{name}_axis{axis} = arith.constant {axis} : index
            {name}_size{axis} = memref.dim {target}, {name}_axis{axis} : {memref}
            scf.for {name}_i{axis} = {name}_start to {name}_size{axis} step {name}_step {{
        """
        for axis in axes
    )
    place = ", ".join(f"{name}_i{axis}" for axis in axes)
    return f"""{name}_core = func.call @vector_core() : () -> i64
        {name}_cores = arith.constant {2 if tensor.startswith("tensor<1x") else 1} : i64
        {name}_adds = arith.cmpi slt, {name}_core, {name}_cores : i64
        {name}_start = arith.constant 0 : index
        {name}_step = arith.constant 1 : index
        scf.if {name}_adds {{
            {loops}
            {name} = tensor.extract {values}[{place}] : {tensor}
            {name}_old = memref.atomic_rmw addf {name}, {target}[{place}] : (f32, {memref}) -> f32
            {"}" * len(axes)}
        }}"""
