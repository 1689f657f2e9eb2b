"""The kernels' limits and tunable sizes. Importing this needs no Triton."""

from functools import cache
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from triton_qsa.core.op import Shape

# How their names start. A bare "Ascend910B" is of the first generation, whose cores are of one kind.
SOCS_910 = ("Ascend910B1", "Ascend910B2", "Ascend910B3", "Ascend910B4", "Ascend910_93")
SOCS_950 = ("Ascend950",)
DIMS = (64, 128, 256)
MAX_TILE_ROWS = 128  # (query, head) rows whose fp32 accumulator, at dimension 256, fills Ascend's L0C.
MAX_QUERIES = 31  # The bits of a mask, less one that the plan needs.
MAX_CHUNK_MIB = 56  # With the pipeline's, the splits' and the compiler's own, scratch then stays under 128 MiB.
SORT_SIZES = (512, 1024, 2048)  # Blocks in a row. Wider rows take the row path.
MAX_INDEX_HEADS = 64
PAGE_STEP = 16  # Index keys in a page of SGLang's, and the smallest product that a cube does.
STEP_TOKENS = 64  # Gathered or multiplied at a time. The cube reads pages in place if they hold at least as many.

# By device type. Ascend's other options act on the compiler's own pipelining, and leave the tile kernel as it is.
COMPILER_OPTIONS = {"npu": ("multibuffer", "unit_flag", "sync_solver"), "cuda": ("num_warps", "num_stages")}


def sort_size(top_k: int) -> int:
    """The narrowest sort that holds a row of top_k blocks."""
    return next(size for size in SORT_SIZES if size >= top_k)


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

    def _foreign_option(self, device_type: str) -> str | None:
        foreign = set(self.options) - set(COMPILER_OPTIONS.get(device_type, self.options))
        return f"this device's compiler doesn't take {min(foreign)}" if foreign else None


class TileConfig(KernelConfig, frozen=True):
    """For attention."""

    # The most rows in a tile. With none, every row takes the row path.
    queries: Annotated[int, Meta(ge=0, le=MAX_QUERIES)]
    # Whether tiles go through Ascend's pipeline, or through the fused kernel that suits a GPU.
    staged: bool
    # Tokens of a union that go through the pipeline at a time, and the least that a split gets.
    segment: Literal[128, 256, 512, 1024]
    # The largest union worth a tile, as a share of its rows' lists laid end to end.
    max_share: Annotated[float, Meta(gt=0, le=1)]
    # The longest context to read whole, as a multiple of a row's selection.
    max_context: Annotated[float, Meta(ge=0, le=MAX_QUERIES)]
    # The plan's scratch, which sets how many rows are planned and computed at a time.
    chunk_mib: Annotated[int, Meta(ge=1, le=MAX_CHUNK_MIB)] = MAX_CHUNK_MIB

    def misfit(self, group: int, device_type: str) -> str | None:
        """Why the kernels can't be built like this for a group of query heads, or None."""
        if self.queries * group > MAX_TILE_ROWS:
            return f"{self.queries} queries of {group} heads are over the {MAX_TILE_ROWS} rows that fit on chip"
        if device_type == "npu" and not self.staged:
            return "only the staged kernel fits Ascend's memories"
        return self._foreign_option(device_type)


class SelectConfig(KernelConfig, frozen=True):
    """For the indexer."""

    # Whether the heads are summed before the products leave the chip. Ascend's cube can't do that.
    summed: bool
    # The height of a tile's product: its rows if `summed`, or else its (row, head) pairs.
    lines: Literal[16, 32, 64, 128]
    # Keys in one product.
    step: Literal[64, 128, 256]
    # Keys that a row selects from at a time.
    segment: Literal[2048, 4096, 8192]

    def misfit(self, heads: int, device_type: str) -> str | None:
        if device_type == "npu" and (self.summed or self.lines * self.step > 128 * 128):
            return "Ascend needs products that aren't summed, and of at most 128 x 128"
        if heads > self.lines and not self.summed:
            return f"{heads} heads don't fit {self.lines} lines"
        return self._foreign_option(device_type)


Config = TileConfig | SelectConfig
_Config = TypeVar("_Config", bound=Config)


def is_3_2(triton: str) -> bool:
    """Whether a version of triton-ascend is of the line that uses CANN's own AscendNPU-IR, 1.1 or 1.2."""
    return triton.startswith("3.2.")


def safe_on_3_2(config: _Config) -> _Config:
    """Without what that line compiles into a hang or a wrong result, and reports success for.

    With `unit_flag`, the store after a loop of under two products waits for a flag that nothing sets. With over 128
    masked keys in a product, the library writes past its half of L0B.
    """
    changes = {"step": min(config.step, 128)} if isinstance(config, SelectConfig) else {}
    return replace(config, unit_flag=config.unit_flag and None, **changes)


def default_for(shape: Shape, device_type: str) -> Config:
    if not shape.indexer:
        return default_config(shape.group, device_type)
    if device_type == "cuda":
        return SelectConfig(summed=True, lines=16, step=128, segment=4096)
    return SelectConfig(summed=False, lines=64, step=128, segment=8192)


@cache
def default_config(group: int, device_type: str) -> TileConfig:
    """The interpreter gets Ascend's."""
    queries = min(MAX_TILE_ROWS // group, MAX_QUERIES)
    if device_type == "cuda":
        return TileConfig(queries, staged=False, segment=128, max_share=0.9, max_context=1.0)
    # Ascend pays by the copy, so a tile's gather of whole blocks beats the row path even with no sharing.
    return TileConfig(queries, staged=True, segment=512, max_share=1.0, max_context=2.0)
