"""Times the plugin's own work in one layer's call, on the CPU: `python -m tests.integrations.sglang.overhead`.

Our ops and SGLang's kernel are replaced by a function that returns `q`.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.integrations.timing import best_us, nothing
from tests.standins.sglang_server import BUDGET, DIM, Server, module
from triton_qsa.integrations.serving.decisions import Decisions
from triton_qsa.integrations.sglang import attention, indexer

BACKEND = module.QwenSparseAttnBackend
METHODS = {name: method for name, method in vars(BACKEND).items() if not name.startswith("__")}  # As SGLang has them.
CASES = ("EXTEND", 1), ("EXTEND", 8192), ("DECODE", 1), ("TARGET_VERIFY", 4)


@contextmanager
def plugin_off(**methods):
    wrapped = {name: method for name, method in METHODS.items() if vars(BACKEND)[name] is not method}
    with patch.object(module, "_npu_sparse_attention", nothing), patch.multiple(BACKEND, **wrapped | methods):
        yield


def without_slots():
    return plugin_off(_logical_to_physical=staticmethod(lambda logical, *_: logical))


@contextmanager
def new_sizes():
    """As in the first layer of a batch whose sizes the plugin has not met."""
    with patch.object(Decisions, "__getitem__", {}.__getitem__):
        yield


def layer_us(mode, rows):
    """With the plugin off, the same without building slots, with it on, and the same in a first layer."""
    server = Server("npu", tokens=16_384)
    batch, q = server.batch(mode, (8192, rows)), torch.zeros(rows, 6 * DIM, dtype=torch.bfloat16)
    logical = torch.arange(BUDGET + 3, dtype=torch.int32).repeat(rows, 1)
    forward = server.backend.forward_decode if mode == "DECODE" else server.backend.forward_extend
    with server.running():
        server.backend.init_forward_metadata(batch)
        metadata = server.backend.forward_metadata

        def call():
            forward(q, None, None, server.layers[0], batch, save_kv_cache=False, topk_indices=logical)

        def first():
            server.backend.forward_metadata = metadata.__copy__()
            call()

        return best_us((call, plugin_off), (call, without_slots), call, (first, new_sizes))


def selection_us(rows):
    """For one request. SGLang's own scoring, which the plugin replaces, is left out."""
    per_row, sizes = torch.ones(rows, dtype=torch.int32), SimpleNamespace(index_n_heads=4, block_topk=512)
    q, cache = torch.zeros(rows, 8, 128).bfloat16(), torch.zeros(8, 16, 1, 128).bfloat16()
    select, arguments = indexer.Selector().select_decode, (q, cache, per_row[:, None], per_row, 4096, per_row, per_row)

    def call():
        select(None, sizes, *arguments, defer_expansion=True, rows_per_request=rows)

    return best_us(call, (call, new_sizes))


def main():
    from sglang.srt.plugins import load_plugins

    os.environ["TRITON_QSA_SGLANG"] = "all"
    load_plugins()
    attention.block_sparse_attention = attention.sparse_attention = indexer.select_paged_blocks = nothing
    print("Microseconds on the CPU. `plugin` is the layer's time with it on, less what SGLang still does.")
    print(f"{'':24}{'rows':>6}{'layer, off':>12}{'layer, on':>12}{'plugin':>10}{'with new sizes':>18}")
    for mode, rows in CASES:
        off, bare, on, first = layer_us(mode, rows)
        sglangs = bare if mode == "EXTEND" else off
        print(f"{mode:24}{rows:6}{off:12.0f}{on:12.0f}{on - sglangs:10.1f}{first - sglangs:18.0f}")
        if mode != "EXTEND":
            on, first = selection_us(rows)
            print(f"{'  its selection':54}{on:10.1f}{first:18.0f}")


if __name__ == "__main__":
    main()
