"""The description of attention."""

from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace

from triton_qsa.core.attention.config import TileConfig, default_config
from triton_qsa.core.attention.paths import size_cause
from triton_qsa.core.op import Bucket, Case, Shape, bucket_of
from triton_qsa.core.sizes import BLOCK_SIZE, DRAFT_ROWS, SHIPPED_SHAPES, is_decode, row_width

if TYPE_CHECKING:
    import torch

ATTENTION = "attention"
BLOCK_OP, TOKEN_OP = "block_sparse_attention", "sparse_attention"
FEW_JOBS = 64  # (row, KV head) pairs. With fewer, a plan costs more than sharing saves.
CHUNK_ROWS = 256  # The smallest bucket that is tuned on prefill. Those under it are tuned on decode.
MAX_DECODE_ROWS = 1024  # A larger call is prefill, though its page table may have many lines that no row uses.


class AttentionShape(Shape, frozen=True):
    op: ClassVar = ATTENTION
    forms: ClassVar = {"blocks": BLOCK_OP, "slots": TOKEN_OP}
    config: ClassVar = TileConfig

    def __str__(self) -> str:
        return f"{self.label} heads of {self.dim} in {self.dtype}"

    @property
    def label(self) -> str:
        return f"({self.q_heads},{self.kv_heads})"

    @property
    def check_options(self) -> str:
        if self in (AttentionShape(*heads) for heads in SHIPPED_SHAPES):
            return ""
        return f" --heads {self.q_heads},{self.kv_heads} --dim {self.dim} --dtype {self.dtype}"

    def default_config(self, device_type: str) -> TileConfig:
        return default_config(self.group, device_type)

    def invariant_config(self, device_type: str) -> TileConfig | None:
        return replace(self.default_config(device_type), queries=0)

    def typical_case(self, device: "torch.device", bucket: Bucket, top_k: int | None = None) -> Case:
        width = row_width(top_k or bucket.width // BLOCK_SIZE)
        return Case(device, bucket, width, row_cause=size_cause(self.group, width))

    def contexts(self, form: str) -> tuple[int, ...]:
        return (0,) if form == TOKEN_OP else super().contexts(form)


def rows_per_request(rows: int, requests: int) -> int | None:
    """The rows of each request, if the sizes are those of plain decode or of verify. `requests` are a table's lines."""
    even = 0 < rows <= MAX_DECODE_ROWS and is_decode(rows, requests) and rows % requests == 0
    return rows // requests if even else None


def tuned_rows(form: str, shape: Shape, rows: int, requests: int) -> int:
    """The rows that a call is tuned as. The block op's page table shows whether its rows can share their reads."""
    if form != BLOCK_OP:
        return rows
    if rows_per_request(rows, requests) == 1:
        return min(rows, CHUNK_ROWS // 2)
    shared = rows >= DRAFT_ROWS * requests and rows * shape.kv_heads >= FEW_JOBS
    return max(rows, CHUNK_ROWS) if shared else rows


def attention_bucket(shape: Shape, rows: int, width: int, table_tokens: int | None) -> Bucket:
    """Of the token op if there is no page table."""
    return bucket_of(
        TOKEN_OP if table_tokens is None else BLOCK_OP, shape, rows, width // BLOCK_SIZE, table_tokens or 0
    )


def rank_heads(q_heads: int, kv_heads: int, tp: int) -> list[tuple[int, int]]:
    """A rank's (query, KV) heads under SGLang's tensor parallelism.

    Where ranks outnumber the KV heads, prefill on an NPU trades rows for all the query heads of the rank's KV head.
    """
    if q_heads % tp or q_heads % kv_heads or (kv_heads % tp and tp % kv_heads):
        raise ValueError(f"{q_heads} query heads and {kv_heads} KV heads can't be split over {tp} ranks")
    return [(q_heads // tp, kv_heads // tp)] if tp <= kv_heads else [(q_heads // tp, 1), (q_heads // kv_heads, 1)]
