"""The SGLang plugin. SGLang loads it in every process, so it imports nothing heavy unless it is switched on."""

import os
from importlib import import_module

from triton_qsa.integrations.sglang.switches import read_switches


def load() -> None:
    try:
        if switches := read_switches(os.environ):
            import_module(f"{__name__}.install").install(switches)
    except Exception as error:  # SGLang would only log it, and serve with its own kernels.
        raise SystemExit(f"triton-qsa can't start its SGLang plugin: {error}") from error
