"""Compiles, ahead of the first call, every configuration that dispatch may choose for a shape."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from triton_qsa.backends import triton
from triton_qsa.core import machine
from triton_qsa.core.config import KernelConfig
from triton_qsa.core.op import Shape
from triton_qsa.core.sizes import SORT_SIZES
from triton_qsa.dispatch import lookup
from triton_qsa.dispatch.choice import choose, read_records, wanted


def warm(
    device: torch.device, shape: Shape, backend: str, index_dtypes: Sequence[torch.dtype], top_ks: Sequence[int]
) -> None:
    configs = triton_configs(device, shape, backend)  # It raises for a named backend that can't serve.
    if not machine.interpreting():
        for config in configs:
            triton.warmup(shape, device, config, index_dtypes, [k for k in top_ks if 0 < k <= SORT_SIZES[-1]])


def triton_configs(device: torch.device, shape: Shape, backend: str) -> list[KernelConfig]:
    """Every configuration with which Triton may come to serve a shape, in a graph or outside one.

    Any of them compiles the row path too, which is all that a batch-invariant call needs.
    """
    records, stack = read_records(device), machine.stack(device)
    in_graph = wanted(backend) == "auto" and stack.device_type == "npu"  # Then a rival that syncs steps aside.
    buckets = lookup.distinct_buckets(shape, stack, records.folder)
    cases = (replace(shape.typical_case(device, bucket), capturing=in_graph) for bucket in buckets)
    configs = dict.fromkeys(choose(case, backend, records).config for case in cases)
    return [config for config in configs if isinstance(config, KernelConfig)]
