"""Times the plugin's own work in one layer's call, on the CPU: `python -m tests.integrations.vllm.overhead`.

Our ops, and the functions of vLLM-Ascend that the plugin wraps or calls, do nothing.
"""

import os
from contextlib import contextmanager
from functools import partial, wraps
from unittest.mock import patch

import torch

from tests.integrations.timing import best_us, nothing
from tests.standins.vllm_server import Server, vllm_ascend
from triton_qsa.integrations.vllm import hooks, indexer


def calls():
    for name, draft in ("attention", False), ("attention in a draft step", True):
        server = Server(top_k=512)
        layer, batch = server.layer, server.batch((200, 1))
        layer.indexer.skip_topk, index, compact = draft, batch.index, server.selection(batch).fill_(-1)
        by_row = {"token_to_req": index.token_to_req, "logical_positions": index.logical_positions}
        arguments = layer, batch.q, layer.kv_cache, batch.main, torch.empty_like(batch.q)
        yield name, lambda a=arguments, k=by_row | {"seq_lens": index.seq_lens}: a[0].impl.forward(*a, **k)
    yield "selection", partial(layer.indexer._select, batch.index_q, index, compact)


def main():
    from vllm.plugins import load_general_plugins

    theirs = vllm_ascend()
    for module, name in (
        (theirs.gbsa, "qsa_gbsa_attention"),
        (theirs.lightning_indexer, "qsa_select_paged_tokens_lightning_v2"),
        (theirs.lightning_indexer, "pack_qsa_group_indices_npu"),
    ):
        idle = wraps(getattr(module, name))(lambda q, *_, **__: q)
        for holder in module, theirs.qsa:
            setattr(holder, name, idle)
    names = "qsa_gbsa_attention", "qsa_select_paged_tokens_lightning_v2"
    functions, forward = {name: getattr(theirs.qsa, name) for name in names}, theirs.qsa.AscendQSAImpl.forward

    @contextmanager
    def plugin_off():
        with patch.multiple(theirs.qsa, **functions), patch.object(theirs.qsa.AscendQSAImpl, "forward", forward):
            yield

    os.environ["TRITON_QSA_VLLM"] = "all"
    load_general_plugins()
    hooks.block_sparse_attention = indexer.select_paged_blocks = nothing
    print(f"Microseconds on the CPU, for one row of decode.\n{'':28}{'layer, off':>12}{'layer, on':>12}{'plugin':>10}")
    for name, call in calls():
        off, on = best_us((call, plugin_off), call)
        print(f"{name:28}{off:12.0f}{on:12.0f}{on - off:10.1f}")


if __name__ == "__main__":
    main()
