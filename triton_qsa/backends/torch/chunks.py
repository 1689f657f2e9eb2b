"""The torch backend works in chunks, so that its temporary memory is bounded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TorchConfig:
    chunk_elements: int = 2**23  # Of queries, gathered K and scores together. The indexer gets half.
    chunk_keys: int = 8192


def cuts(size: int, step: int) -> list[slice]:
    return [slice(start, start + max(step, 1)) for start in range(0, size, max(step, 1))]
