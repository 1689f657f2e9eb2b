"""The description of attention's backward pass."""

from typing import ClassVar

from msgspec.structs import astuple, replace

from triton_qsa.core.attention.config import MAX_TILE_ROWS, TileConfig, default_config
from triton_qsa.core.attention.op import BLOCK_OP, TOKEN_OP, AttentionShape
from triton_qsa.core.op import Case, bucket_of
from triton_qsa.core.sizes import BLOCK_SIZE

BACKWARD = "backward"
BLOCK_BACKWARD, TOKEN_BACKWARD = f"{BLOCK_OP}_backward", f"{TOKEN_OP}_backward"


class BackwardShape(AttentionShape, frozen=True):
    op: ClassVar = BACKWARD
    forms: ClassVar = {"blocks": BLOCK_BACKWARD, "slots": TOKEN_BACKWARD}

    def __str__(self) -> str:
        return f"the backward pass of {super().__str__()}"

    @property
    def label(self) -> str:
        return f"{super().label} backward"

    @property
    def check_options(self) -> str:
        return f" --backward{AttentionShape(*astuple(self)).check_options}"

    def default_config(self, device_type: str) -> TileConfig:
        """The row path is slow here, so any union is worth a tile. A GPU has registers for half of one."""
        config = replace(default_config(self.group, device_type), max_share=1.0)
        if config.staged:
            return config
        return replace(config, queries=min(config.queries, max(MAX_TILE_ROWS // 2 // self.group, 1)))

    def invariant_config(self, device_type: str) -> None:
        return None

    def contexts(self, form: str) -> tuple[int, ...]:
        return (0,)


def backward_case(forward: Case, form: str) -> Case:
    shape = BackwardShape(*astuple(forward.shape))
    bucket = bucket_of(form, shape, forward.bucket.rows, forward.bucket.width // BLOCK_SIZE, 0)
    return replace(forward, bucket=bucket)
