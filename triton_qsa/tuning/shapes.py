"""Which shapes `check` and `tune` cover: those named, or a model's own, from its config.json."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from triton_qsa.bench.catalogue import INDEXER_SHAPES, SHIPPED_SHAPES
from triton_qsa.key import Shape, rank_heads

Positive = Annotated[int, Meta(ge=1)]


class TextConfig(msgspec.Struct):
    num_attention_heads: Positive
    num_key_value_heads: Positive
    head_dim: Positive = 256
    indexer_n_heads: Positive | None = None
    indexer_head_dim: Positive | None = None
    indexer_budget: Positive = 2048
    indexer_compress_ratio: Literal[4] = 4  # The tokens in a block.
    dtype: str | None = None
    torch_dtype: str | None = None


def read_model(path: Path, tp: int) -> tuple[list[Shape], int]:
    """One rank's shapes, and `top_k`."""
    path = path / "config.json" if path.is_dir() else path
    try:
        whole = msgspec.convert(json.loads(path.read_bytes()), dict[str, object])
        text = whole | msgspec.convert(whole.get("text_config") or {}, dict[str, object])
        config = msgspec.convert(text, TextConfig)
    except ValueError as error:
        raise ValueError(f"{path} is not the config.json of a QSA model: {error}") from None
    heads = rank_heads(config.num_attention_heads, config.num_key_value_heads, tp)
    dtype = "float16" if (config.dtype or config.torch_dtype) == "float16" else "bfloat16"
    shapes = [Shape(*pair, config.head_dim, dtype) for pair in heads]
    if config.indexer_n_heads and config.indexer_head_dim:  # Every rank has all of it.
        shapes.append(Shape(config.indexer_n_heads, 1, config.indexer_head_dim, dtype, indexer=True))
    return shapes, -(-config.indexer_budget // 4)


def chosen_shapes(options: Namespace) -> tuple[list[Shape], int]:
    """The shapes and `top_k`, for what `cli.add_shapes` parsed. With none named, they are all the shipped ones."""
    named = options.model or options.heads or options.indexer
    if options.model:
        shapes, top_k = read_model(options.model, options.tp or 1)
    elif options.tp:
        raise ValueError("--tp needs --model")
    else:
        shapes, top_k = [Shape(*heads) for heads in options.heads or (() if named else SHIPPED_SHAPES)], 512
    shapes = [shape._replace(dim=options.dim) if options.dim and not shape.indexer else shape for shape in shapes]
    shapes += [
        Shape(heads, 1, dim, indexer=True) for heads, dim in options.indexer or (() if named else INDEXER_SHAPES)
    ]
    return list(dict.fromkeys(shape._replace(dtype=options.dtype or shape.dtype) for shape in shapes)), top_k


def options_for(shape: Shape) -> str:
    """The options with which `check` covers a shape."""
    if shape.indexer:
        shipped = (shape.q_heads, shape.dim) in INDEXER_SHAPES and shape.dtype == "bfloat16"
        return "" if shipped else f" --indexer {shape.q_heads},{shape.dim} --dtype {shape.dtype}"
    if shape[:2] in SHIPPED_SHAPES and shape == Shape(*shape[:2]):
        return ""
    return " --heads {},{} --dim {} --dtype {}".format(*shape)
