import json
import os
import sys

import pytest
from msgspec.structs import replace

from tests.cli.models import QSA, save_in_hub_cache, save_model
from triton_qsa.cli import main
from triton_qsa.cli.model_config import read_model
from triton_qsa.cli.shapes import chosen_shapes
from triton_qsa.core.attention.op import AttentionShape
from triton_qsa.core.indexer.op import IndexerShape

INDEXER = IndexerShape(4, 1, 128, "bfloat16")
FP16 = AttentionShape(24, 2, 256, "float16")


@pytest.fixture
def chosen(monkeypatch):
    """The shapes that `check` would cover."""
    seen = []
    monkeypatch.setattr("triton_qsa.cli.check.run", lambda options: seen.append(chosen_shapes(options)[0]) or 0)
    return lambda *arguments: main(["check", *arguments]) or seen.pop()


@pytest.mark.parametrize(
    ("tp", "heads"), [(1, [(24, 2)]), (2, [(12, 1)]), (4, [(6, 1), (12, 1)]), (8, [(3, 1), (12, 1)])]
)
def test_a_rank_gets_its_share_of_the_heads_and_the_whole_indexer(tmp_path, tp, heads):
    config = {"text_config": QSA, "vision_config": {"num_attention_heads": 16}, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert read_model(tmp_path, tp) == ([*(AttentionShape(*pair) for pair in heads), INDEXER], 512)


def test_a_flat_config_with_its_own_dtype_and_budget(tmp_path):
    own = {"torch_dtype": "float16", "indexer_budget": 8192.0, "indexer_n_heads": "4"}
    (tmp_path / "own.json").write_text(json.dumps(QSA | own))
    assert read_model(tmp_path / "own.json", 1) == ([FP16, INDEXER], 2048)


@pytest.mark.parametrize(
    ("config", "options", "shapes"),
    [
        ({"dtype": "float16"}, [], [FP16, INDEXER]),
        ({"dtype": "float32"}, [], [FP16, INDEXER]),
        ({"dtype": "float16", "text_config": {"dtype": None}}, [], [FP16, INDEXER]),
        ({"dtype": "bfloat16", "text_config": {"torch_dtype": "float16"}}, [], [FP16, INDEXER]),
        ({"dtype": "bfloat16"}, ["--dtype", "float16"], [FP16, INDEXER]),
        ({"dtype": "float16"}, ["--dtype", "bfloat16", "--dim", "64"], [AttentionShape(24, 2, 64), INDEXER]),
        ({}, ["--dtype", "float16", "--indexer", "4,128"], [FP16, INDEXER, replace(INDEXER, dtype="float16")]),
    ],
)
def test_the_dtypes_are_those_that_sglang_calls(chosen, tmp_path, config, options, shapes):
    assert chosen("--model", save_model(tmp_path, **config), *options) == shapes


@pytest.mark.parametrize(
    ("content", "tp", "message"),
    [
        (QSA, "3", "24 query heads and 2 KV heads can't be split over 3 ranks"),
        ({"indexer_n_heads": 4, "num_attention_heads": 24}, "1", "missing required field `num_key_value_heads`"),
        (QSA | {"indexer_head_dim": None}, "1", "missing required field `indexer_head_dim`"),
        (QSA | {"indexer_compress_ratio": 8}, "1", "indexer_compress_ratio of 8, and the kernels need 4"),
        (QSA | {"head_dim": 96}, "1", "the head dimension is 96"),
        ([], "1", "is not the config.json of a QSA model"),
    ],
)
def test_a_model_that_cannot_be_tuned_is_explained(tmp_path, content, tp, message):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=message):
        main(["tune", "--model", str(tmp_path), "--tp", tp])


@pytest.mark.parametrize("command", ["check", "tune", "info", "bench", "report out.txt"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model dense", "dense/config.json is not the config.json of a QSA model: it has no indexer_n_heads"),
        ("--tp 2", "--tp needs --model"),
    ],
)
def test_every_command_refuses_before_any_work(tmp_path, monkeypatch, capsys, command, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triton_qsa.core.machine.default_device", lambda: pytest.fail("the work began"))
    save_model(tmp_path / "dense", indexer_n_heads=None, indexer_head_dim=None, indexer_budget=None)
    with pytest.raises(SystemExit, match=f"^triton-qsa: {message}$"):
        main([*command.split(), *options.split()])
    assert (os.listdir(), capsys.readouterr().out) == (["dense"], "")


@pytest.mark.parametrize("name", ["/no/Qwen", "./no/Qwen", "../Qwen", "Qwen", "a/b/c", "no/config.json", "models/Qwen"])
def test_a_mistyped_path_never_reaches_the_hub(chosen, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert chosen("--model", save_model(tmp_path / "models/Qwen4"))
    with pytest.raises(SystemExit, match=f"^triton-qsa: there is no file or folder {name}"):
        chosen("--model", name)


def test_an_unset_variable_is_not_taken_for_no_model(chosen):
    with pytest.raises(SystemExit, match="--model is empty"):
        chosen("--model", "")


def test_a_hub_id_needs_only_its_config(chosen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in save_in_hub_cache(tmp_path, "acme/Qwen4").items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    assert chosen("--model", "acme/Qwen4", "--tp", "2") == [AttentionShape(12, 1), INDEXER]
    with pytest.raises(SystemExit, match=r"no file or folder acme/Qwen5, and the hub gave no config\.json for .*$"):
        chosen("--model", "acme/Qwen5")
