"""Models' config.json files, for the tests of `--model`."""

import json

QSA = {
    **{"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256},
    **{"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048},
}


def save_model(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(QSA | changes))
    return str(folder)


def save_in_hub_cache(cache, name):
    """Returns the settings with which huggingface_hub reads that cache, and uses no network."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
