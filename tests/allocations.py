"""Lists the size of each tensor that torch's operations allocate."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or op._schema.is_mutable):
            self.sizes += [x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result
