"""What Triton's interpreter needs to run the kernels correctly. Only `target` imports this, and only there.

The interpreter holds BF16 as uint16: it multiplies and adds the raw bits, and its cast from fp32 truncates.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

_turn = threading.Lock()  # The interpreter keeps its grid, and its patches of `tl`, in globals.
_patch_and_call = InterpretedFunction.__call__


def _widen(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(x: TensorHandle) -> TensorHandle:
    rounded = torch.tensor(x.data).to(torch.bfloat16)
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def correct_bfloat16() -> None:
    """Make BF16 products, casts and arithmetic go through fp32, and round to nearest even."""
    builder = interpreter_builder
    dot, cast, binary = builder.create_dot, builder.cast_impl, builder.binary_op

    def create_dot(a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return dot(_widen(a), _widen(b), *rest)

    def cast_impl(x: TensorHandle, to: tl.dtype) -> TensorHandle:
        return _round(_widen(x)) if to.scalar == tl.bfloat16 else cast(_widen(x), to)

    def binary_op(a: TensorHandle, b: TensorHandle, op: Callable[..., Any]) -> TensorHandle:
        result = binary(_widen(a), _widen(b), op)
        return _round(result) if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    builder.create_dot, builder.cast_impl, builder.binary_op = create_dot, cast_impl, binary_op


@contextmanager
def launching() -> Iterator[None]:
    """Spares our launches the work that takes most of the interpreter's time, and changes no result.

    It prepares overflow checks that it never makes, and patches all of `tl` again at each call of a helper.
    The kernels also compute with NaN and Inf on purpose, which NumPy would warn of.
    """
    patched: set[str] = set()

    def call(helper: InterpretedFunction, *args: Any, **kwargs: Any) -> Any:
        if helper.fn.__module__ in patched:
            return helper.rewrite()(*args, **kwargs)
        patched.add(helper.fn.__module__)
        return _patch_and_call(helper, *args, **kwargs)

    with _turn, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = interpreter_builder.options
        InterpretedFunction.__call__, interpreter_builder.options = call, replace(options, sanitize_overflow=False)
        try:
            yield
        finally:
            InterpretedFunction.__call__, interpreter_builder.options = _patch_and_call, options


def sort(x: tl.tensor) -> tl.tensor:
    """NumPy's sort, since the interpreter takes seconds over Triton's bitonic network."""
    return tl.tensor(TensorHandle(np.sort(x.handle.data), x.handle.dtype), x.type)
