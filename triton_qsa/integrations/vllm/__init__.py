"""The vLLM-Ascend plugin. vLLM loads it in every process, so it imports nothing heavy unless it is switched on."""

from importlib import import_module

from triton_qsa.integrations.serving.switches import read_switches

SWAP = "TRITON_QSA_VLLM"


def load() -> None:
    if (switches := read_switches(SWAP)).parts:
        import_module(f"{__name__}.install").install(switches)
