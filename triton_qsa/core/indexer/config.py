"""The limits and tunable sizes of the indexer's kernels."""

from typing import Literal

from msgspec.structs import replace

from triton_qsa.core.config import KernelConfig

MAX_INDEX_HEADS = 64
PAGE_STEP = 16  # Index keys in a page of SGLang's, and the smallest product that a cube does.


class SelectConfig(KernelConfig, frozen=True):
    # Whether the heads are summed before the products leave the chip. Ascend's cube can't do that.
    summed: bool
    # The height of a tile's product: its rows if `summed`, or else its (row, head) pairs.
    lines: Literal[16, 32, 64, 128]
    # Keys in one product.
    step: Literal[64, 128, 256]
    # Keys that a row selects from at a time.
    segment: Literal[2048, 4096, 8192]

    def misfit(self, group: int, device_type: str) -> str | None:
        if device_type == "npu" and (self.summed or self.lines * self.step > 128 * 128):
            return "Ascend needs products that aren't summed, and of at most 128 x 128"
        if group > self.lines and not self.summed:
            return f"{group} heads don't fit {self.lines} lines"
        return super().misfit(group, device_type)

    def safe_on_3_2(self) -> "SelectConfig":
        """With over 128 masked keys in a product, that line's library also writes past its half of L0B."""
        return replace(super().safe_on_3_2(), step=min(self.step, 128))
