"""A stand-in for torch-npu 2.10 on a machine with two NPUs. Importing it registers the device type "npu" for good.

Tensors say that they are on an NPU, and compute on the CPU. Triton's kernels are launched, and compute nothing.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.standins import cann_op
from torch_npu import _C, npu, tensors, triton_extensions

__all__ = ["_C", "npu", "npu_sparse_flash_attention"]

_setup_privateuseone_for_python_backend("npu", npu)
torch.accelerator.current_device_index = npu.current_device  # A guard written in Python always answers 0.
tensors.register()
triton_extensions.install()
npu_sparse_flash_attention = cann_op.make().npu_sparse_flash_attention
