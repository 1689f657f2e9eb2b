"""The description of the indexer."""

from typing import TYPE_CHECKING, ClassVar

from triton_qsa.core.indexer.config import SelectConfig
from triton_qsa.core.op import Bucket, Case, Shape, bucket_of
from triton_qsa.core.sizes import BLOCK_SIZE, INDEXER_SHAPES, SORT_SIZES

if TYPE_CHECKING:
    import torch

INDEXER = "indexer"
SELECT_OP, PAGED_SELECT_OP = "select_blocks", "select_paged_blocks"


class IndexerCase(Case, frozen=True):
    room: int = 0  # The index keys, or all that the page table has room for, rounded down.
    page_size: int = 0  # Of the paged form.


class IndexerShape(Shape, frozen=True):
    """All the index heads share one head of keys, so `kv_heads` is 1."""

    op: ClassVar = INDEXER
    forms: ClassVar = {"packed": SELECT_OP, "paged": PAGED_SELECT_OP}
    config: ClassVar = SelectConfig

    def __str__(self) -> str:
        return f"the {self.label} indexer in {self.dtype}"

    @property
    def label(self) -> str:
        return f"{self.q_heads}x{self.dim}"

    @property
    def check_options(self) -> str:
        if self in (IndexerShape(heads, 1, dim) for heads, dim in INDEXER_SHAPES):
            return ""
        return f" --indexer {self.q_heads},{self.dim} --dtype {self.dtype}"

    def default_config(self, device_type: str) -> SelectConfig:
        if device_type == "cuda":
            return SelectConfig(summed=True, lines=16, step=128, segment=4096)
        return SelectConfig(summed=False, lines=64, step=128, segment=8192)

    def typical_case(self, device: "torch.device", bucket: Bucket, top_k: int | None = None) -> IndexerCase:
        return IndexerCase(device, bucket, top_k or min(bucket.width // BLOCK_SIZE, SORT_SIZES[-1]))


def indexer_bucket(shape: Shape, rows: int, top_k: int, keys: int, paged: bool) -> Bucket:
    return bucket_of(PAGED_SELECT_OP if paged else SELECT_OP, shape, rows, top_k, keys * BLOCK_SIZE)
