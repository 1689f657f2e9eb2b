import json

import pytest

from triton_qsa.cli import main
from triton_qsa.key import Shape
from triton_qsa.tuning.shapes import read_model

TEXT = {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256, "indexer_budget": 2048}


@pytest.mark.parametrize(
    ("tp", "heads"), [(1, [(24, 2)]), (2, [(12, 1)]), (4, [(6, 1), (12, 1)]), (8, [(3, 1), (12, 1)])]
)
def test_a_rank_gets_its_share_of_the_heads(tmp_path, tp, heads):
    config = {"text_config": TEXT, "vision_config": {"num_attention_heads": 16}, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert read_model(tmp_path, tp) == ([Shape(*pair) for pair in heads], 512)


def test_a_flat_config_with_its_own_dtype_and_budget(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(TEXT | {"torch_dtype": "float16", "indexer_budget": 8192}))
    assert read_model(tmp_path / "own.json", 1) == ([Shape(24, 2, 256, "float16")], 2048)


@pytest.mark.parametrize(
    ("content", "tp", "message"),
    [
        (TEXT, "3", "24 query heads and 2 KV heads can't be split over 3 ranks"),
        ({"num_attention_heads": 24}, "1", "missing required field `num_key_value_heads`"),
        (TEXT | {"indexer_compress_ratio": 8}, "1", "indexer_compress_ratio"),
        (TEXT | {"head_dim": 96}, "1", "the head dimension is 96"),
        ([], "1", "is not the config.json of a QSA model"),
    ],
)
def test_a_model_that_cannot_be_tuned_is_explained(tmp_path, content, tp, message):
    (tmp_path / "config.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=message):
        main(["tune", "--model", str(tmp_path), "--tp", tp])


def test_tp_needs_a_model():
    with pytest.raises(SystemExit, match="--tp needs --model"):
        main(["tune", "--tp", "2"])


def test_a_models_indexer_is_covered_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TEXT | {"indexer_n_heads": 4, "indexer_head_dim": 128}))
    assert read_model(tmp_path, 2)[0] == [Shape(12, 1), Shape(4, 1, 128, indexer=True)]
