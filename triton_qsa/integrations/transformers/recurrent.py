"""Keeps packed documents apart in the layers that carry a state along the sequence.

These are linear attention and the per-layer embeddings. They stay transformers' own, and get a sequence for each
document. They are causal, so the tokens that fill a sequence after its document's end change nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Unpacking(NamedTuple):
    """Documents of like lengths form a batch. So there are few batches, and they hold under twice the tokens."""

    batches: tuple[Tensor, ...]  # Each is [documents, tokens], of places in the flattened input.
    sources: Tensor  # [batch, tokens], each token's place among all the batches' results.

    @classmethod
    def of(cls, real: Tensor, bounds: Tensor, shape: torch.Size, device: torch.device) -> "Unpacking":
        """`real` and `bounds` are on the host, and mean what they do in a `Pack`."""
        lengths = bounds.diff()
        classes = lengths.double().log2().ceil()
        batches, sources, done = [], real.new_zeros(shape.numel()), 0
        for chosen in classes == classes.unique()[:, None]:
            starts, sizes = bounds[:-1][chosen, None], lengths[chosen, None]
            offsets = torch.arange(int(sizes.max()))
            places, inside = real[starts + offsets.minimum(sizes - 1)], offsets < sizes
            sources[places[inside]] = done + inside.flatten().nonzero()[:, 0]
            batches.append(places.to(device))
            done += places.numel()
        return cls(tuple(batches), sources.view(shape).to(device))

    def run(self, layer: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
        """Each tensor, and the result, is [batch, tokens, ...]."""
        flat = [None if x is None else x.flatten(0, 1) for x in arguments]
        results = [layer(*(None if x is None else x[places] for x in flat)) for places in self.batches]
        return torch.cat([result.flatten(0, 1) for result in results])[self.sources]

    def bool(self) -> Tensor:
        """The text model takes this for its padding mask, and asks which ids to keep. No padding reaches a layer."""
        return torch.ones_like(self.sources, dtype=torch.bool)
