"""A stand-in for a device's memory protection, for kernels that run in Triton's interpreter."""

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, interpreter_builder

from triton_qsa.kernels.common import packing
from tune.standin_device import span_bytes


def _is_prefix(mask):
    """Whether a mask is a box at the origin. Ascend shortens the copy for those, and reads every lane for others."""
    box = np.zeros_like(mask)
    box[tuple(slice(0, index.max(initial=-1) + 1) for index in np.nonzero(mask))] = True
    return np.array_equal(box, mask)


def _apart(buffers, like):
    """Each buffer of a workspace gets its own bounds, and its own poison."""
    return [like.new_empty(buffer.shape, dtype=buffer.dtype) for buffer, _ in buffers.starts]


class WatchedMemory:
    """Fails any access that isn't within one of the launch's tensors. Set `log` to a list to collect the accesses."""

    def __init__(self, monkeypatch):
        self.spans = []
        self.log = None
        self.any_mask = False
        launch = GridExecutor.__call__
        load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store
        atomic = interpreter_builder.create_atomic_rmw

        def watched_launch(executor, *args, **kwargs):
            self.spans = [self._span(x) for x in (*args, *kwargs.values()) if hasattr(x, "data_ptr")]
            # A GPU never touches a masked lane.
            self.any_mask = any(word in executor.fn.__module__ for word in (".gpu.", ".fused"))
            return launch(executor, *args, **kwargs)

        def watched_load(pointers, mask, *rest):
            self._check("load", pointers.data, mask.data)
            return load(pointers, mask, *rest)

        def watched_store(pointers, value, mask, *rest):
            self._check("store", pointers.data, mask.data)
            return store(pointers, value, mask, *rest)

        def watched_atomic(operation, pointers, value, mask, *rest):
            self._check("store", pointers.data, mask.data)
            return atomic(operation, pointers, value, mask, *rest)

        monkeypatch.setattr(packing, "allocate", _apart)
        monkeypatch.setattr(interpreter_builder, "create_atomic_rmw", watched_atomic)
        monkeypatch.setattr(GridExecutor, "__call__", watched_launch)
        monkeypatch.setattr(interpreter_builder, "create_masked_load", watched_load)
        monkeypatch.setattr(interpreter_builder, "create_masked_store", watched_store)

    @staticmethod
    def _span(x):
        size = span_bytes(x) if isinstance(x, torch.Tensor) else x.buffer.nbytes
        return x.data_ptr(), x.data_ptr() + size - x.dtype.itemsize

    def _check(self, kind, addresses, mask):
        if not mask.all():
            assert self.any_mask or _is_prefix(mask), f"a {kind} has a scattered mask"
            addresses = addresses[mask.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high <= end for start, end in self.spans), f"a {kind} is outside its tensor"
            if self.log is not None:
                self.log.append((kind, addresses.ravel()))
