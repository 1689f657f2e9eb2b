"""What the configurations of all kernels share. Tuning tables store them, so their fields are part of that format."""

from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

# By device type. Ascend's other options act on the compiler's own pipelining, and leave the tile kernel as it is.
COMPILER_OPTIONS = {"npu": ("multibuffer", "unit_flag", "sync_solver"), "cuda": ("num_warps", "num_stages")}

_Config = TypeVar("_Config", bound="KernelConfig")


class KernelConfig(
    Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True, kw_only=True
):
    """The annotations are enforced when a table is read."""

    # The main kernel's compiler options. None leaves one to the launcher and the compiler.
    multibuffer: bool | None = None
    unit_flag: bool | None = None
    sync_solver: bool | None = None
    num_warps: Literal[4, 8] | None = None
    num_stages: Literal[1, 2, 3] | None = None

    @property
    def options(self) -> dict[str, int]:
        names = (name for names in COMPILER_OPTIONS.values() for name in names)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def misfit(self, group: int, device_type: str) -> str | None:
        """Why the kernels can't be built like this for a group of query heads, or None."""
        foreign = set(self.options) - set(COMPILER_OPTIONS.get(device_type, self.options))
        return f"this device's compiler doesn't take {min(foreign)}" if foreign else None

    def safe_on_3_2(self: _Config) -> _Config:
        """Without what triton-ascend's 3.2 line compiles into a hang or a wrong result, and reports success for.

        With `unit_flag`, the store after a loop of under two products waits for a flag that nothing sets.
        """
        return replace(self, unit_flag=None) if self.unit_flag else self
