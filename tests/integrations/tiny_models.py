"""Tiny random Qwen4 models. `python -m tests.integrations.tiny_models FOLDER` saves one that SGLang can load."""

import json
import sys
from pathlib import Path

import torch
import transformers

# SGLang's environment has a torchvision that can't be imported beside its torch. These models need none.
if "torchvision" not in sys.modules:
    sys.modules["torchvision"] = None
    transformers.utils.is_torchvision_available.cache_clear()

TEXT = {
    "vocab_size": 256,
    "eos_token_id": 0,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "indexed_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "hc_lowrank": 16,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
FAMILIES = {"Qwen4Exp": EXPERTS, "Qwen4Moe": EXPERTS, "Qwen4": {"intermediate_size": 64}}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}


def tiny_model(family, vision=False, **changes):
    """Its attention is sharp and has a large share of the output, so that a fault there shows in the logits."""
    torch.manual_seed(0)
    text = TEXT | FAMILIES[family] | changes
    if vision:
        config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=VISION)
    else:
        config = getattr(transformers, f"{family}TextConfig")(**text)
    model = getattr(transformers, family + ("ForConditionalGeneration" if vision else "ForCausalLM"))(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("self_attn.o_proj.weight", "self_attn.v_proj.weight", "lm_head.weight")):
            parameter.data *= 6
        elif name.endswith("self_attn.q_norm.weight"):
            parameter.data += 1.5
        elif name.endswith("linear_attn.A_log"):  # Otherwise its state would fade within one token.
            parameter.data -= 5
        elif name.endswith("ple.conv1d.weight"):  # It starts at zero.
            parameter.data.normal_(std=0.1)
    return model.eval()


if __name__ == "__main__":
    # With 16 index heads no score is zero, so no tie is broken in SGLang's way or in ours.
    # SGLang's linear attention needs a device, so there is one layer.
    tiny_model("Qwen4", vision=True, indexer_budget=2048, indexer_n_heads=16, **ONE_LAYER).bfloat16().save_pretrained(
        sys.argv[1]
    )
    path = Path(sys.argv[1], "config.json")
    saved = json.loads(path.read_bytes())
    saved["text_config"] |= {"layer_types": ["full_attention"], "full_attention_interval": 1}  # SGLang's names.
    path.write_text(json.dumps(saved))
