"""transformers' own indexer and eager attention are the oracle here."""

import sys
from copy import deepcopy

import pytest
import torch
import transformers

from tests.integrations.tiny_models import FAMILIES, tiny_model
from tests.support import DEVICE
from triton_qsa import block_sparse_attention, select_blocks
from triton_qsa.backends.triton import record_paths
from triton_qsa.core.attention.reference import relative_l2
from triton_qsa.integrations.transformers import register


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setenv("TRITON_QSA_BACKEND", "triton")
    register()


def both(model, dtype=torch.float16):
    """The model with eager attention, and with ours."""
    models = [deepcopy(model).to(DEVICE, dtype).requires_grad_(False) for _ in range(2)]
    for each, name in zip(models, ("eager", "triton_qsa"), strict=True):
        each.set_attn_implementation(name)
    return models


def prompts(*spans, length=30):
    """A batch with real tokens from each start to each end, of which all but the shortest are past the budget."""
    ids = torch.randint(1, 256, (len(spans), length), generator=torch.Generator().manual_seed(1))
    mask = torch.stack([(torch.arange(length) >= start) & (torch.arange(length) < end) for start, end in spans])
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_any_padding_keeps_the_tile_path(family):
    inputs = prompts((0, 30), (5, 30), (0, 23), (27, 30))
    real = inputs["attention_mask"].bool()
    with record_paths() as calls:
        eager, ours = (model(**inputs).logits[real] for model in both(tiny_model(family)))
    assert relative_l2(ours, eager.double().cpu()) < 0.004
    (flags,) = calls
    assert flags[real.flatten()].all()


@pytest.mark.parametrize(("family", "cache"), [*((family, None) for family in FAMILIES), ("Qwen4", "static")])
def test_generation_gives_the_same_tokens(family, cache):
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    inputs = prompts((0, 17), (6, 17), length=17)  # It passes from where K and V are copied to where they aren't.
    with record_paths() as calls:
        eager, ours = (m.generate(**inputs, **options, cache_implementation=cache) for m in both(tiny_model(family)))
    assert torch.equal(ours, eager)
    assert (len(calls), len(eager[:, 17:].unique()) > 4) == (5, True)


def test_a_hole_in_the_mask():
    inputs = prompts((0, 30), (2, 30))
    inputs["attention_mask"][:, 9] = 0
    eager, ours = (model(**inputs).logits[:, 10:] for model in both(tiny_model("Qwen4"), torch.bfloat16))
    assert relative_l2(ours, eager.double().cpu()) < 0.03


def test_loading_by_name_in_fp32_and_with_an_image(tmp_path, caplog):
    tiny_model("Qwen4", vision=True).save_pretrained(tmp_path)
    load = transformers.Qwen4ForConditionalGeneration.from_pretrained
    eager, ours = (load(tmp_path, attn_implementation=name).requires_grad_(False) for name in ("eager", "triton_qsa"))
    vision = eager.config.vision_config
    image = torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2), torch.tensor([[1, 4, 4]])
    torch.testing.assert_close(*(model.model.visual(*image).last_hidden_state for model in (ours, eager)))
    ids = prompts((0, 30))["input_ids"].cpu()
    torch.testing.assert_close(ours(ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)
    assert "An FP32 model's attention runs in plain torch" in caplog.text


def test_another_model_and_dropout_are_refused():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    bert = transformers.AutoModel.from_config(config, attn_implementation="triton_qsa")
    with pytest.raises(ValueError, match="is for the Qwen4 models' sparse attention, and this is BertSelfAttention"):
        bert(torch.ones(1, 3, dtype=torch.long))
    with pytest.raises(ValueError, match=r"has no dropout, but it is 0\.1"):
        both(tiny_model("Qwen4", attention_dropout=0.1))[1].train()(**prompts((0, 30)))


def test_our_selection_and_attention_match_transformers_own_past_the_budget(monkeypatch):
    model, seen = both(tiny_model("Qwen4", indexer_n_heads=16))[0], {}
    module, matmul = sys.modules[type(model).__module__], torch.matmul
    eager = module.eager_attention_forward

    def watched_matmul(a, b):
        if a.shape[2] == 16 and a.dtype == torch.float32 and b.shape[1] == 1:
            seen["index"] = a[0].half(), b[0, 0].T[:, None].half().contiguous()
        return matmul(a, b)

    def watched_attention(*args, **kwargs):
        result = eager(*args, **kwargs)
        seen.update(qkv=[x[0].transpose(0, 1) for x in args[1:4]], tokens=kwargs["indices"][0], out=result[0][0])
        return result

    monkeypatch.setattr(torch, "matmul", watched_matmul)
    monkeypatch.setattr(module, "eager_attention_forward", watched_attention)
    model(**prompts((0, 64), length=64))

    positions, zeros = torch.arange(64, device=DEVICE), torch.zeros(64, dtype=torch.int32, device=DEVICE)
    blocks = select_blocks(*seen["index"], zeros, (positions + 1) // 4, top_k=4)
    assert torch.equal(blocks[15:], (seen["tokens"][15:, :16:4] // 4).sort().values.int())
    q, k, v = seen["qkv"]
    out = block_sparse_attention(q, k[None], v[None], blocks, zeros[:1, None], zeros, positions)
    assert relative_l2(out, seen["out"].double().cpu()) < 0.003
