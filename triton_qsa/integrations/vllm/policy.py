"""What vLLM-Ascend's own kernels can do."""

from triton_qsa.backends import BACKENDS, TRITON
from triton_qsa.core import peers
from triton_qsa.integrations.serving.policy import Server

# It calls CANN's newest ops itself, so only our Triton kernels can do better.
VLLM = Server("vLLM-Ascend", "vllm-ascend", peers.OF_VLLM, matches=frozenset(BACKENDS) - {TRITON})
