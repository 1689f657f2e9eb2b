"""The peak memory of one prompt in a tiny one-layer model. Each length needs a process of its own.

python -m tests.integrations.transformers_memory TOKENS [ATTN_IMPLEMENTATION]
"""

import re
import sys
from pathlib import Path

import torch
import transformers

from tests.integrations.tiny_models import ONE_LAYER, TEXT, tiny_model
from triton_qsa.integrations.transformers import register

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "indexer_head_dim": 16}
ROPE = TEXT["rope_parameters"] | {"partial_rotary_factor": 1.0}


def gibibytes(field):
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def main(tokens, implementation="triton_qsa"):
    register()
    model = tiny_model("Qwen4Exp", indexer_budget=2048, rope_parameters=ROPE, **HEADS, **ONE_LAYER).bfloat16()
    model.set_attn_implementation(implementation)
    ids = torch.randint(1, 256, (1, int(tokens)))
    with torch.no_grad():
        model(ids[:, :8])
        before = gibibytes("VmRSS")
        logits = model(ids, attention_mask=torch.ones_like(ids), use_cache=True, logits_to_keep=1).logits
    assert logits.isfinite().all()
    peak = gibibytes("VmHWM")
    print(f"transformers {transformers.__version__}, {implementation}, {tokens} tokens: ", end="")
    print(f"the prompt adds {peak - before:.2f} GiB, and the process peaks at {peak:.2f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
