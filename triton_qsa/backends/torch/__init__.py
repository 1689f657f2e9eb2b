"""Every op in plain torch and fp32, on any device, with no sync."""

from triton_qsa.backends.backend import Backend
from triton_qsa.backends.torch.attention import attend
from triton_qsa.backends.torch.backward import differentiate
from triton_qsa.backends.torch.chunks import TorchConfig
from triton_qsa.backends.torch.indexer import select
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.backward.op import BACKWARD
from triton_qsa.core.indexer.op import INDEXER

BACKEND = Backend(
    name="torch",
    ops={ATTENTION: attend, BACKWARD: differentiate, INDEXER: select},
    config=TorchConfig(),
    batch_invariant=True,
)
