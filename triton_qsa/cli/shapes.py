"""Which shapes a command covers: those named, or a model's own."""

from argparse import Namespace
from collections.abc import Sequence

from msgspec.structs import astuple

from triton_qsa.bench.catalogue import TOP_K
from triton_qsa.cli.model_config import read_model
from triton_qsa.core.attention.op import ATTENTION, AttentionShape
from triton_qsa.core.backward.op import BackwardShape
from triton_qsa.core.indexer.op import IndexerShape
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import INDEXER_SHAPES, SHIPPED_SHAPES

Pairs = Sequence[tuple[int, int]]


def chosen_shapes(
    options: Namespace, heads: Pairs = SHIPPED_SHAPES, indexers: Pairs = INDEXER_SHAPES
) -> tuple[list[Shape], int]:
    """The shapes and `top_k`, for what `options.add_shapes` parsed. By default they are `heads` and `indexers`."""
    if options.model is not None or options.heads or options.indexer:
        heads, indexers = options.heads or (), options.indexer or ()
    # Like the server's own --dtype, ours leaves a model's indexer as it is.
    changes = {name: value for name in ("dim", "dtype") if (value := getattr(options, name))}
    if options.model is not None:
        shapes, top_k = read_model(options.model, options.tp or 1, **changes)
    elif options.tp:
        raise ValueError("--tp needs --model")
    else:
        shapes, top_k = [AttentionShape(*pair, **changes) for pair in heads], TOP_K
    shapes += [BackwardShape(*astuple(shape)) for shape in shapes if options.backward and shape.op == ATTENTION]
    shapes += [IndexerShape(count, 1, dim, options.dtype or "bfloat16") for count, dim in indexers]
    return list(dict.fromkeys(shapes)), top_k
