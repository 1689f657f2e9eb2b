"""One of two ranks, which holds every other page of the pool. test_merge.py runs it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import batch
from triton_qsa import block_sparse_attention, merge_attention, sparse_attention

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)
whole = batch((300, 4), (10, 3), (5, 1))  # The last two requests have one page each.
whole.request_ids[-1] = -1
own = whole._replace(
    k_cache=whole.k_cache[rank::2].clone(),
    v_cache=whole.v_cache[rank::2].clone(),
    page_table=torch.where(whole.page_table % 2 == rank, whole.page_table // 2, -1),
)


def gathered(x):
    parts = [torch.empty_like(x, device="cpu") for _ in range(2)]
    dist.all_gather(parts, x.cpu())
    return parts


options = {"backend": "triton", "return_lse": True}
parts = block_sparse_attention(*own, **options), sparse_attention(*own.as_slots(), **options)
result = {
    "merged": [merge_attention(gathered(out), gathered(lse)) for out, lse in parts],
    "single": [x.cpu() for x in block_sparse_attention(*whole, **options)],
    "empty": parts[0][1][:, 0].isneginf().cpu(),
}
torch.save(result, folder / f"{rank}.pt")
dist.destroy_process_group()
