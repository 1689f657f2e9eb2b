"""Stand-ins for tensors on an NPU. They refuse what torch-npu would refuse, or would quietly hand to the CPU."""

from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_npu import npu
from torch_npu._C import state, wait
from torch_npu.operators import require_support

aten = torch.ops.aten
FACTORIES = "empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step"
COPIES = aten._to_copy.default, aten.copy_.default
INDEXING = aten.index, aten.index_put_
WAITING = aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.unique_consecutive, aten.equal
_library, _fallbacks = (torch.library.Library(namespace, "IMPL") for namespace in ("aten", "_"))


class StandinTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, index):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=torch.device("npu", index))
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        if op.namespace == "triton_qsa":
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return _run(op, *args, **kwargs)


def _run(op, *args, **kwargs):
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    devices = [x.device for x in operands if x.is_npu]
    home = kwargs.get("device") or (args[0].device if op == aten.copy_.default else devices[0])
    require_support(op, args, {x.dtype for x in operands if x.is_npu})
    if op in COPIES:
        crosses = any(x.device != home for x in operands)
    else:  # Only indices and scalars may be on the host.
        crosses = any(x.is_cpu and x.ndim for x in operands)
        if len(set(devices)) > 1 or (crosses and not (op.overloadpacket in INDEXING and args[0].is_npu)):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if crosses or op.overloadpacket in WAITING:
        wait(npu.index_of([*devices, home][0]), op)

    held, options = tree_map_only(StandinTensor, lambda x: x.held, (args, kwargs))
    result = op(*held, **options | ({"device": "cpu"} if "device" in options and home.type == "npu" else {}))
    if home.type != "npu":
        return result

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        if not (op.is_view or op._schema.is_mutable):
            state.allocated[npu.index_of(home)] += x.nbytes
        return StandinTensor(x, npu.index_of(home))

    return return_and_correct_aliasing(op, args, kwargs, tree_map(wrap, result))


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies with subclasses switched off."""
    wait(target.device.index, "a copy from the host")
    target.held.copy_(source)
    return target


def register():
    for name in FACTORIES:
        packet, _, overload = name.partition(".")
        _library.impl(name, partial(_run, getattr(getattr(aten, packet), overload or "default")), "PrivateUse1")
    _library.impl("_copy_from", _copy_from, "PrivateUse1")
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
