"""Times the plugin's own work in one layer's call, on the CPU: `python -m tests.integrations.sglang.overhead`.

Our ops and SGLang's kernel are replaced by a function that returns `q`.
"""

import os
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.integrations.timing import best_us, nothing
from tests.standins.sglang_server import BUDGET, DIM, Server, module
from triton_qsa.integrations.sglang import hooks, indexer

CASES = ("EXTEND", 1), ("EXTEND", 8192), ("DECODE", 1)


def layer_us(mode, rows, first_layer=False):
    server = Server("npu", tokens=16_384)
    batch, q = server.batch(mode, (8192, rows)), torch.zeros(rows, 6 * DIM, dtype=torch.bfloat16)
    logical = torch.arange(BUDGET + 3, dtype=torch.int32).repeat(rows, 1)
    forward = server.backend.forward_decode if mode == "DECODE" else server.backend.forward_extend
    with server.running():
        server.backend.init_forward_metadata(batch)
        metadata = server.backend.forward_metadata

        def call():
            if first_layer:
                server.backend.forward_metadata = metadata.__copy__()
            forward(q, None, None, server.layers[0], batch, save_kv_cache=False, topk_indices=logical)

        return best_us(call)


def selection_us():
    """For one row of decode. SGLang's own scoring, which the plugin replaces, is left out."""
    per_row, sizes = torch.ones(1, dtype=torch.int32), SimpleNamespace(index_n_heads=4, block_topk=512)
    q, cache = torch.zeros(1, 8, 128).bfloat16(), torch.zeros(8, 16, 1, 128).bfloat16()
    with patch.object(indexer, "select_paged_blocks", nothing):
        arguments = q, cache, per_row[None], per_row, 4096, per_row, per_row
        return best_us(lambda: indexer.select_decode(None, sizes, *arguments, defer_expansion=True))


def main():
    from sglang.srt.plugins import load_plugins

    with patch.object(module, "_npu_sparse_attention", nothing):
        off = [layer_us(*case) for case in CASES]
        no_slots = staticmethod(lambda logical, *_: logical)
        with patch.object(module.QwenSparseAttnBackend, "_logical_to_physical", no_slots):
            bare = [layer_us(*case) for case in CASES]
    os.environ["TRITON_QSA_SGLANG"] = "all"
    load_plugins()
    print("Microseconds on the CPU. `plugin` is the layer's time with it on, less what SGLang still does.")
    print(f"{'mode':8}{'rows':>6}{'layer, off':>12}{'layer, on':>12}{'plugin':>10}{'in a first layer':>18}")
    with patch.multiple(hooks, block_sparse_attention=nothing, sparse_attention=nothing):
        for (mode, rows), with_slots, without in zip(CASES, off, bare, strict=True):
            on, first = layer_us(mode, rows), layer_us(mode, rows, first_layer=True)
            sglangs = with_slots if mode == "DECODE" else without
            print(f"{mode:8}{rows:6}{with_slots:12.0f}{on:12.0f}{on - sglangs:10.0f}{first - sglangs:18.0f}")
    print(f"The selection in decode adds {selection_us():.0f}.")


if __name__ == "__main__":
    main()
