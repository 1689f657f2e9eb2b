"""The SGLang plugin. SGLang loads it in every process, so it imports nothing heavy unless it is switched on."""

from importlib import import_module

from triton_qsa.integrations.serving.switches import read_flag, read_switches

SWAP = "TRITON_QSA_SGLANG"
NATIVE = "SGLANG_NPU_QSA_NATIVE_PREFILL"


def load() -> None:
    try:
        switches, native_prefill = read_switches(SWAP), read_flag(NATIVE)
        if switches.parts or native_prefill:
            import_module(f"{__name__}.install").install(switches, native_prefill)
    except Exception as error:  # SGLang would only log it, and serve with its own kernels.
        raise SystemExit(f"triton-qsa can't start its SGLang plugin: {error}") from error
