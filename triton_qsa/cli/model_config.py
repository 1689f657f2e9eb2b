"""Finds a model's config.json, here or on the Hugging Face Hub, and reads what a rank of SGLang will call."""

import json
import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from triton_qsa.core.attention.op import AttentionShape, rank_heads
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import BLOCK_SIZE

CONFIG = "config.json"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
INDEXER_DTYPE = "bfloat16"  # SGLang casts the index queries to its index cache's dtype, whatever the model's is.

Positive = Annotated[int, Meta(ge=1)]


class TextConfig(msgspec.Struct):
    num_attention_heads: Positive
    num_key_value_heads: Positive
    indexer_n_heads: Positive
    indexer_head_dim: Positive
    head_dim: Positive = 256
    indexer_budget: Positive = 2048
    indexer_compress_ratio: Positive = BLOCK_SIZE  # The tokens in a block.
    dtype: str = "bfloat16"


def find_config(model: str) -> Path:
    """For a file, a folder or a hub id. A name that lies in a folder here is a path, even if it is mistyped."""
    if not model:
        raise ValueError("--model is empty")
    path, absent = Path(model), f"there is no file or folder {model}"
    if path.exists():
        return path / CONFIG if path.is_dir() else path
    if not HUB_ID.fullmatch(model) or path.suffix == ".json":
        raise ValueError(absent)
    if path.parent.is_dir():
        raise ValueError(f"{absent}. If you mean a hub id, run this where there is no folder {path.parent}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, CONFIG))
    except Exception as error:  # Its HTTP client's errors share no other class.
        raise ValueError(
            f"{absent}, and the hub gave no {CONFIG} for that id: {' '.join(str(error).split())}"
        ) from None


def _settings(section: object) -> dict[str, object]:
    """Without the nulls, and with `torch_dtype` under its newer name."""
    given = {name: value for name, value in msgspec.convert(section, dict[str, object]).items() if value is not None}
    return {"dtype": given["torch_dtype"]} | given if "torch_dtype" in given else given


def read_model(model: str | Path, tp: int, dim: int | None = None, dtype: str | None = None) -> tuple[list[Shape], int]:
    """One rank's shapes, with the indexer last, and `top_k`. `dim` and `dtype` replace attention's own."""
    path = find_config(str(model))
    try:
        whole = _settings(json.loads(path.read_bytes()))
        text = whole | _settings(whole.get("text_config", {}))
        if "indexer_n_heads" not in text:  # This is how SGLang tells.
            raise ValueError("it has no indexer_n_heads")
        config = msgspec.convert(text, TextConfig, strict=False)  # SGLang takes 4.0 and "4" too.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not the {CONFIG} of a QSA model: {error}") from None
    if (tokens := config.indexer_compress_ratio) != BLOCK_SIZE:
        raise ValueError(f"{path} has an indexer_compress_ratio of {tokens}, and the kernels need {BLOCK_SIZE}")
    dtype = dtype or ("bfloat16" if config.dtype == "bfloat16" else "float16")  # SGLang serves FP32 weights in FP16.
    heads = rank_heads(config.num_attention_heads, config.num_key_value_heads, tp)
    indexer = IndexerShape(config.indexer_n_heads, 1, config.indexer_head_dim, INDEXER_DTYPE)  # Never split.
    attention = (AttentionShape(*pair, dim or config.head_dim, dtype) for pair in heads)
    return [*attention, indexer], -(-config.indexer_budget // BLOCK_SIZE)
