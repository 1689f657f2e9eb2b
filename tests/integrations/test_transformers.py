"""transformers' own indexer and eager attention are the oracle here.

FP16 and BF16 models run our Triton kernels. FP32 models run the same adapter on the torch backend, which is fast, and
exact enough to show a single wrong token.
"""

from copy import deepcopy
from itertools import accumulate

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.allocations import Allocations
from tests.integrations.tiny_models import FAMILIES, ONE_LAYER, tiny_model
from tests.support import DEVICE, wrap
from triton_qsa.core.attention.reference import relative_l2
from triton_qsa.integrations.transformers import register

SPARSE_ONLY = {"layer_types": ["indexed_attention"] * 2}
WITH_PLE = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 100}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "indexer_budget": 8}  # The interpreter is slow.
GREEDY = {"do_sample": False, "pad_token_id": 0, "disable_compile": True, "return_dict_in_generate": True}
LOSS_SCALE = 1024
PRESENT = [family for family in FAMILIES if hasattr(transformers, f"{family}TextConfig")]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setenv("TRITON_QSA_BACKEND", "triton")
    register()


def both(dtype=torch.float32, family="Qwen4Exp", **changes):
    """A model with eager attention, and a copy with ours. With 16 index heads, no scores tie at zero."""
    ours = tiny_model(family, **{"indexer_n_heads": 16} | changes).to(DEVICE, dtype)
    ours.set_attn_implementation("triton_qsa")
    eager = deepcopy(ours)
    eager.set_attn_implementation("eager")
    return eager, deepcopy(ours)


def tokens(*shape):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def prompts(*patterns):
    """A batch with a real token for each "x". The models' budget is 16 tokens, or 8 in a small one."""
    mask = torch.tensor([[sign == "x" for sign in pattern] for pattern in patterns])
    return {"input_ids": tokens(*mask.shape), "attention_mask": mask.long().to(DEVICE)}


def padded():
    return prompts("....." + "x" * 25, "xx.xxxxxx..." + "x" * 16 + "..", "." * 27 + "xxx")


def pack(*lengths):
    """Documents in the form that every release's eager attention keeps apart."""
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)
    ids, bounds = tokens(1, sum(lengths)), torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "cu_seq_lens_q": bounds, "labels": labels, "use_cache": False}


def unpacked(inputs):
    """The same documents, each in a sequence of its own, with padding after it."""
    lengths = inputs["cu_seq_lens_q"].diff().tolist()
    fillers = {"input_ids": 0, "labels": -100}
    return {name: pad_sequence(inputs[name][0].split(lengths), True, filler) for name, filler in fillers.items()}


def error(ours, eager):
    assert ours.isfinite().all()
    assert eager.isfinite().all()
    return relative_l2(ours.detach(), eager.detach().double().cpu())


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)


def assert_gradients(ours, eager, tolerance):
    """Each parameter is held to the tolerance on its own. The indexer has no gradient in either model."""
    for (name, mine), theirs in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None) == (".indexer." in name), name
        assert mine.grad is None or error(mine.grad, theirs.grad) < tolerance, name


def run_padded(eager, ours):
    """The real tokens' logits, and one loss. Eager gets no leading padding, which gives NaN gradients in 5.19.0."""
    ids, mask = padded().values()
    positions, pieces = torch.arange(ids.shape[1], device=DEVICE)[None], []
    for own_ids, real in zip(ids[:, None], mask[:, None].bool(), strict=True):
        inputs = [x[:, real.int().argmax() :] for x in (own_ids, real, positions)]
        pieces.append(eager(*inputs, use_cache=False).logits[inputs[1]])
    logits = ours(ids, mask, use_cache=False).logits[mask.bool()], torch.cat(pieces)
    return logits, sum(x.float().logsumexp(1).mean() for x in logits) * LOSS_SCALE


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


@pytest.mark.parametrize("family", [PRESENT[0], *map(sweep, PRESENT[1:])])
@torch.no_grad()
def test_our_kernels_select_and_attend_and_any_padding_keeps_the_tile_path(family, triton_calls, monkeypatch):
    selections = []
    wrap(monkeypatch, "triton", "indexer", lambda run, *call: selections.append(call) or run(*call))
    inputs, models = prompts("...xxxxxxxxxxxxxxx", "xx.xxxx..xxxxxxxx."), both(torch.float16, family, **SMALL)
    eager, ours = (model(**inputs).logits[inputs["attention_mask"].bool()] for model in models)
    assert error(ours, eager) < 0.004
    assert (len(selections), [bool(flags.all()) for flags in triton_calls]) == (1, [True])


@pytest.mark.parametrize(("family", "ratio"), [*((family, 4) for family in PRESENT), ("Qwen4Exp", 2)])
def test_logits_and_gradients_with_padding_anywhere(family, ratio):
    eager, ours = both(family=family, indexer_compress_ratio=ratio)
    logits, loss = run_padded(eager, ours)
    loss.backward()
    assert_same(*logits)
    assert_gradients(ours, eager, 1e-3)


@torch.no_grad()
def test_leading_padding_sees_no_later_token():
    inputs, ours = prompts("...xxx", "......"), both(**ONE_LAYER)[1]
    first = ours(**inputs).logits
    inputs["input_ids"][:, 3:] = 7
    assert_same(ours(**inputs).logits[:, :3], first[:, :3])


@pytest.mark.parametrize(
    ("family", "form"),
    [*((family, "position_ids") for family in PRESENT), ("Qwen4Exp", "four axes"), ("Qwen4Exp", "cu_seq_lens_q")],
)
@pytest.mark.parametrize("holes", [False, True])
@torch.no_grad()
def test_a_packed_document_gives_what_it_gives_alone(family, form, holes):
    eager, ours = both(family=family, **({} if family == "Qwen4" else WITH_PLE))
    lengths = [27, 1, 2, 6, 24]  # The batch has two sequences of 30 tokens.
    inputs = pack(*lengths)
    ids, positions = inputs["input_ids"].view(2, 30), inputs["position_ids"].view(2, 30)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[0, 5] = real[1, :2] = real[1, -1] = not holes
    options = {
        "position_ids": {"position_ids": positions},
        "four axes": {"position_ids": positions.expand(4, -1, -1)},
        "cu_seq_lens_q": {"cu_seq_lens_q": inputs["cu_seq_lens_q"].repeat_interleave(2)},  # Some are empty.
    }[form]
    logits = ours(ids, attention_mask=real if holes else None, **options).logits
    documents = (x.flatten(0, 1).split(lengths) for x in (ids, positions, real, logits))
    for own_ids, own_positions, kept, packed in zip(*documents, strict=True):
        assert_same(packed[kept], eager(own_ids[None, kept], position_ids=own_positions[None, kept]).logits[0])


@torch.no_grad()
def test_a_pack_of_one_document():
    eager, ours = both()
    assert_same(ours(**pack(22)).logits, eager(tokens(1, 22)).logits)


@pytest.mark.parametrize("lengths", [(26, 3, 30), (3, 1, 2)], ids=str)
@torch.no_grad()
def test_a_pack_gives_eager_attentions_logits(lengths):
    assert_same(*(model(**pack(*lengths)).logits for model in both(**SPARSE_ONLY)))


@pytest.mark.parametrize("hybrid", [True, sweep(False)])
def test_fine_tuning_on_packed_documents_follows_eager_attention(hybrid, triton_calls):
    """The weights are FP32 and the passes are FP16, under autocast. The loss is scaled, so no gradient underflows.

    transformers' linear attention can't keep documents apart in plain torch, so there eager attention gets no pack.
    """
    models, packed, losses = both(**SMALL, **({} if hybrid else ONE_LAYER)), pack(3, 17, 5), [[], []]
    batches = unpacked(packed) if hybrid else packed, packed
    optimisers = [torch.optim.SGD(model.train().parameters(), lr=0.05 / LOSS_SCALE) for model in models]
    for step in range(3):
        for model, inputs, optimiser, history in zip(models, batches, optimisers, losses, strict=True):
            optimiser.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                loss = model(**inputs).loss
            (loss * LOSS_SCALE).backward()
            optimiser.step()
            history.append(loss.item())
        if step == 0:
            assert_gradients(*reversed(models), 0.02)
    eager, ours = losses
    assert ours == pytest.approx(eager, abs=0.005)
    assert ours[-1] < ours[0] - 0.5
    assert len(triton_calls) >= 3
    assert all(flags.all() for flags in triton_calls)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_two_packs_before_one_backward_pass(reentrant):
    (eager, ours), packs = both(**WITH_PLE), [pack(26, 5, 7), pack(2, 29, 7)]
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    sum(ours(**inputs).loss for inputs in packs).backward()
    sum(eager(**unpacked(inputs), use_cache=False).loss for inputs in packs).backward()
    assert_gradients(ours, eager, 1e-3)


@pytest.mark.sweep
def test_our_kernels_gradients_of_a_padded_batch():
    eager, ours = both(**ONE_LAYER)
    with torch.autocast(DEVICE.type, torch.float16):
        _, loss = run_padded(eager, ours)
    loss.backward()
    assert_gradients(ours, eager, 0.02)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        sweep(torch.float16, {"cache_implementation": "static"}),
        (torch.float32, {}),
        (torch.float32, {"cache_implementation": "static"}),
        (torch.float32, {"num_beams": 2}),
    ],
    ids=str,
)
def test_generation_gives_the_same_tokens_and_logits(dtype, options):
    inputs = prompts("x" * 18, "..xxx.xxxxxxxxxxxx")  # It passes from where K and V are copied to where they aren't.
    models, count = (both(), 7) if dtype == torch.float32 else (both(dtype, **SMALL), 2)
    options = options | GREEDY | {"max_new_tokens": count, "output_logits": True}
    eager, ours = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert error(torch.stack(ours.logits), torch.stack(eager.logits)) < (1e-4 if dtype == torch.float32 else 0.004)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_a_live_model_switches_both_ways_in_the_middle_of_a_cache(static, masked):
    eager, live = both()
    inputs = prompts("x" * 64, "...xxxx.xxxxxxxxxx..xxxxx" + "x" * 39)
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool() | (not masked)
    cache = transformers.StaticCache(live.config, 71) if static else transformers.DynamicCache(config=live.config)
    start, pieces = 0, []
    for step, end in enumerate([13, 22, 49, 54, 55, 58, 64]):
        live.set_attn_implementation("eager" if step % 2 else "triton_qsa")
        mask = real[:, :end].long() if masked else None
        pieces.append(live(ids[:, start:end], mask, None, cache, use_cache=True).logits)
        start = end
    assert_same(torch.cat(pieces, 1)[real], eager(ids, real.long()).logits[real])


@pytest.mark.sweep
@torch.no_grad()
def test_a_long_chunk_after_a_cache_takes_the_tile_path(triton_calls):
    inputs, logits = prompts(".xxxxx.xxx" + "x" * 11), []
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    eager, ours = both(torch.float16, **SMALL, **ONE_LAYER)
    for model in eager, ours:
        cache = cache_of(eager(ids[:, :11], mask[:, :11], use_cache=True))
        logits.append(model(ids[:, 11:], mask, None, cache).logits)
    assert error(*reversed(logits)) < 0.004
    assert [bool(flags.all()) for flags in triton_calls] == [True]


@pytest.mark.sweep
@torch.no_grad()
def test_a_decode_step_compiles_as_one_graph(monkeypatch):
    monkeypatch.setenv("TRITON_QSA_BACKEND", "torch")
    ours, ids = both(torch.float16, PRESENT[-1], **ONE_LAYER)[1], tokens(1, 31)
    logits = []
    for step in ours, torch.compile(ours, backend="eager", fullgraph=True):
        cache = transformers.StaticCache(ours.config, 40)
        ours(ids[:, :30], None, None, cache)
        logits.append(step(ids[:, 30:], torch.ones_like(ids), None, cache).logits)
    assert_same(*logits)


@pytest.mark.parametrize("form", ["padded", "static cache", "packed"])
@torch.no_grad()
def test_nothing_has_the_size_of_the_rows_times_the_blocks(form, monkeypatch):
    """The ops bound their own memory, so they only make their results here. What is left is transformers and us."""
    monkeypatch.setenv("TRITON_QSA_BACKEND", "torch")
    wrap(monkeypatch, "torch", "indexer", lambda _, call, __: call.firsts.new_zeros((len(call.q), call.top_k)))
    wrap(monkeypatch, "torch", "attention", lambda _, call, __: (call.q.clone(), call.q[..., 0].float()))
    length, narrow = 4096, {"hidden_size": 16, "hc_count": 2, "num_experts_per_tok": 1, "indexer_n_heads": 1}
    ours = both(num_attention_heads=1, num_key_value_heads=1, **narrow)[1]
    inputs = prompts(".." + "x" * (length - 2))
    with Allocations() as allocations:
        if form == "packed":
            ours(inputs["input_ids"], position_ids=pack(length - 9, 9)["position_ids"], logits_to_keep=1)
        else:
            cache = "static" if form == "static cache" else None
            ours.generate(**inputs, **GREEDY, max_new_tokens=2, cache_implementation=cache)
    assert max(allocations.sizes) < length * length // 5  # That is under one byte for each row and block.


@torch.no_grad()
def test_loading_by_name_in_fp32_and_with_an_image(tmp_path, caplog):
    ids = {"image_token_id": 250, "video_token_id": 251, "vision_start_token_id": 252}
    model = tiny_model("Qwen4Exp", vision=True, indexer_n_heads=16)
    model.config.update(ids)
    model.save_pretrained(tmp_path)
    vision, prompt = model.config.vision_config, tokens(1, 30).cpu() % 200
    prompt[0, 4], prompt[0, 5:9] = 252, 250
    inputs = {"input_ids": prompt, "mm_token_type_ids": (prompt == 250).int()}
    inputs["pixel_values"] = torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2)
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    models = [type(model).from_pretrained(tmp_path, attn_implementation=name) for name in ("triton_qsa", "eager")]
    assert_same(*(each(**inputs).logits for each in models))
    options = GREEDY | {"max_new_tokens": 2, "output_logits": True}
    assert_same(*(each.generate(**inputs, **options).logits for each in models))
    assert "An FP32 model's attention runs in plain torch" in caplog.text


@torch.no_grad()
def test_other_implementations_never_reach_our_ops(problems):
    eager, ours = both(**ONE_LAYER)
    register()
    for name in "eager", "sdpa":
        eager.set_attn_implementation(name)
        eager(**padded())
    assert not problems
    ours(**padded())
    assert len(problems) == 1


def test_an_older_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("triton_qsa.integrations.transformers.versions.transformers.__version__", "5.18.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.19\.0 or newer, and this is 5\.18\.0"):
        register()


def test_another_model_and_dropout_are_refused():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    bert = transformers.AutoModel.from_config(config, attn_implementation="triton_qsa")
    with pytest.raises(ValueError, match="is for the Qwen4 models' sparse attention, and this is BertSelfAttention"):
        bert(torch.ones(1, 3, dtype=torch.long))
    with pytest.raises(ValueError, match=r"has no dropout, but it is 0\.1"):
        both(attention_dropout=0.1, **ONE_LAYER)[1].train()(tokens(1, 5))


def test_bad_input_is_refused():
    ours, ids = both(**ONE_LAYER)[1], tokens(1, 8)
    with pytest.raises(ValueError, match=r"attention_mask of \[1, tokens\].* this one is \[1, 1, 8, 8\]"):
        ours(ids, torch.ones(1, 1, 8, 8))
    with pytest.raises(ValueError, match="has 8 columns, but the cache and the input have 16 tokens"):
        ours(ids, torch.ones_like(ids), None, cache_of(ours(ids, use_cache=True)))
    for bounds in [1, 8], [0, 5, 3, 8], [0, 9]:
        with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to the batch's 8 tokens"):
            ours(ids, cu_seq_lens_q=torch.tensor(bounds))
    with pytest.raises(ValueError, match="takes no cache with packed documents"):
        ours(ids, None, pack(5, 3)["position_ids"], transformers.DynamicCache(config=ours.config))
    with pytest.raises(ValueError, match="need an indexer_compress_ratio of 4, and it is 2"):
        both(indexer_compress_ratio=2, **ONE_LAYER)[1](**pack(5, 3))


def test_a_model_that_kept_its_forward_pass_from_before_register_is_refused():
    ours = both(**ONE_LAYER)[1].model
    ours.forward = type(ours).forward.__wrapped__.__get__(ours)
    with pytest.raises(RuntimeError, match=r"Call register\(\) before you load the model"):
        ours(tokens(1, 8))
