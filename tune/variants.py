"""Changes to the default configuration that between them use every value that `triton-qsa tune` may try on Ascend."""

from typing import Any

from msgspec.structs import replace

from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.core.op import Shape


def variants(shape: Shape, singly: bool) -> list[dict[str, Any]]:
    """One for each value, or else as few as can hold them all. The row path's `queries` of 0 is left out."""
    default = shape.default_config("npu")
    found: list[dict[str, Any]] = []
    for name, values in TUNABLE[shape.op].axes(shape.buckets()[0], "npu").items():
        for value in dict.fromkeys(values):
            if value == getattr(default, name) or (name, value) == ("queries", 0):
                continue
            free = (changes for changes in found if name not in changes and not singly)
            fitting = (c for c in free if not replace(default, **c, **{name: value}).misfit(shape.group, "npu"))
            if (changes := next(fitting, None)) is None:
                found.append(changes := {})
            changes[name] = value
    return found
