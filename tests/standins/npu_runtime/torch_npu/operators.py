"""The aten operators that have been checked against torch-npu 2.10: its registrations, and its table of dtypes.

One that it doesn't register runs on the CPU, with a sync. Before adding a name, find it in the wheel's
`csrc/aten/npu_native_functions*.yaml`, or see that torch builds it from operators that are there.
"""

import torch

_ANY_DTYPE = """
    _local_scalar_dense _to_copy _unique2 _unsafe_view add all amax any arange as_strided cat clone constant_pad_nd copy
    cumsum empty empty_like empty_strided eq equal fill full_like gather ge gt index index_put index_select isnan le log
    lt masked_fill maximum mul ne new_empty new_full new_zeros nonzero repeat scatter stack sum where zero zeros_like
    isneginf
"""
_FLOATS = {torch.bfloat16, torch.float16, torch.float32}
_INTEGERS = {torch.int32, torch.int64}
_ALL = {*_FLOATS, *_INTEGERS, torch.bool}  # The chips have no float64.

DTYPES = {
    name: dtypes
    for names, dtypes in (
        (_ANY_DTYPE, _ALL),
        ("amin logsumexp unique_consecutive", _ALL - {torch.bfloat16}),
        ("bitwise_and bitwise_not bitwise_or", _ALL - _FLOATS),
        ("clamp floor_divide neg remainder rsub sort sub topk", _FLOATS | _INTEGERS),
        ("max", _ALL - {torch.int32}),
        ("_softmax abs bmm div exp linalg_vector_norm mean mm normal relu", _FLOATS),
    )
    for name in names.split()
}


def require_support(op, args, dtypes):
    if op == torch.ops.aten.topk.default and args[4:] == (False,):
        raise NotImplementedError("torch-npu doesn't support topk with sorted=False")
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace == "aten" and not op.is_view and not (name in DTYPES and dtypes <= DTYPES[name]):
        raise NotImplementedError(f"{op} on {dtypes} isn't known to run on an NPU")
