"""Times the plugin's own work in one layer's call, on the CPU: `python -m tests.integrations.vllm.overhead`.

Our ops, and the functions of vLLM-Ascend that the plugin wraps or calls, do nothing.
"""

import os
from functools import partial, wraps
from unittest.mock import patch

import torch

from tests.integrations.timing import best_us, nothing
from tests.standins.vllm_server import Server, vllm_ascend
from triton_qsa.integrations.vllm import hooks, indexer


def layer_us():
    server, times = Server(top_k=512), {}
    layer, batch = server.layer, server.batch((200, 1))
    index, compact = batch.index, server.selection(batch).fill_(-1)
    by_row = {"token_to_req": index.token_to_req, "logical_positions": index.logical_positions}
    arguments = layer, batch.q, layer.kv_cache, batch.main, torch.empty_like(batch.q)
    for name, layer.indexer.skip_topk in ("attention", False), ("attention in a draft step", True):
        times[name] = best_us(partial(layer.impl.forward, *arguments, **by_row, seq_lens=index.seq_lens))
    return times | {"selection": best_us(partial(layer.indexer._select, batch.index_q, index, compact))}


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
    off = layer_us()
    os.environ["TRITON_QSA_VLLM"] = "all"
    load_general_plugins()
    with patch.object(hooks, "block_sparse_attention", nothing), patch.object(indexer, "select_paged_blocks", nothing):
        on = layer_us()
    print(f"Microseconds on the CPU, for one row of decode.\n{'':28}{'layer, off':>12}{'layer, on':>12}{'plugin':>10}")
    for name in off:
        print(f"{name:28}{off[name]:12.0f}{on[name]:12.0f}{on[name] - off[name]:10.0f}")


if __name__ == "__main__":
    main()
