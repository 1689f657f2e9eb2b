"""What vLLM-Ascend's own kernels can do."""

from functools import cache

from triton_qsa.backends import BACKENDS, TRITON, gbsa
from triton_qsa.core import machine, peers
from triton_qsa.integrations.serving.policy import Server

# It calls CANN's newest ops itself, so only our Triton kernels can do better.
VLLM = Server("vLLM-Ascend", "vllm-ascend", peers.OF_VLLM, matches=frozenset(BACKENDS) - {TRITON})


@cache
def has_its_own_ops() -> bool:
    """They come with CANN 9.3."""
    return not machine.import_problem(gbsa.PACKAGE)
