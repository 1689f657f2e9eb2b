"""Changes to the default configuration that between them use every value that `triton-qsa tune` may try."""

from typing import Any

from msgspec.structs import replace

from triton_qsa.autotune.ops import TUNABLE
from triton_qsa.core.op import Shape

GPU_SHARED_KIB = 227  # An H100's.


def variants(shape: Shape, singly: bool, device_type: str = "npu") -> list[dict[str, Any]]:
    """One for each value, or else as few as can hold them all. The row path's `queries` of 0 is left out."""
    default, tunable = shape.default_config(device_type), TUNABLE[shape.op]

    def fits(**changes: Any) -> bool:
        config = replace(default, **changes)
        return not config.misfit(shape.group, device_type) and tunable.fits_gpu(config, shape, GPU_SHARED_KIB)

    found: list[dict[str, Any]] = []
    for name, values in tunable.axes(shape.buckets()[0], device_type).items():
        for value in dict.fromkeys(values):
            if value == getattr(default, name) or (name, value) == ("queries", 0):
                continue
            free = (changes for changes in found if name not in changes and not singly)
            fitting = (c for c in free if fits(**c, **{name: value}))
            if (changes := next(fitting, None)) is None:
                found.append(changes := {})
            changes[name] = value
    return found
