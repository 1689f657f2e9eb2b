"""Which shapes a command covers: those named, or a model's own."""

from argparse import Namespace
from collections.abc import Sequence

from triton_qsa.bench.catalogue import INDEXER_SHAPES, SHIPPED_SHAPES, TOP_K
from triton_qsa.cli.model_config import read_model
from triton_qsa.core.op import Shape

Pairs = Sequence[tuple[int, int]]


def chosen_shapes(
    options: Namespace, heads: Pairs = SHIPPED_SHAPES, indexers: Pairs = INDEXER_SHAPES
) -> tuple[list[Shape], int]:
    """The shapes and `top_k`, for what `cli.add_shapes` parsed. With none named, they are `heads` and `indexers`."""
    if options.model is not None or options.heads or options.indexer:
        heads, indexers = options.heads or (), options.indexer or ()
    if options.model is not None:
        shapes, top_k = read_model(options.model, options.tp or 1)
    elif options.tp:
        raise ValueError("--tp needs --model")
    else:
        shapes, top_k = [Shape(*pair) for pair in heads], TOP_K
    # Like the server's own --dtype, ours leaves a model's indexer as it is.
    changes = {name: value for name in ("dim", "dtype") if (value := getattr(options, name))}
    shapes = [shape if shape.indexer else shape._replace(**changes) for shape in shapes]
    shapes += [Shape(count, 1, dim, options.dtype or "bfloat16", indexer=True) for count, dim in indexers]
    return list(dict.fromkeys(shapes)), top_k


def options_for(shape: Shape) -> str:
    """The options with which `check` covers a shape."""
    if shape.indexer:
        shipped = (shape.q_heads, shape.dim) in INDEXER_SHAPES and shape.dtype == "bfloat16"
        return "" if shipped else f" --indexer {shape.q_heads},{shape.dim} --dtype {shape.dtype}"
    if shape[:2] in SHIPPED_SHAPES and shape == Shape(*shape[:2]):
        return ""
    return " --heads {},{} --dim {} --dtype {}".format(*shape)
