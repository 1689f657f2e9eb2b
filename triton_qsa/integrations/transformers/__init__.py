"""`attn_implementation="triton_qsa"` for transformers' Qwen4 models. docs/transformers.md has the whole contract."""

from triton_qsa.integrations.transformers import versions


def register() -> None:
    """Call it before loading a model with `attn_implementation="triton_qsa"`. A second call changes nothing."""
    versions.check()
    from triton_qsa.integrations.transformers import hooks  # It imports names that an older transformers lacks.

    hooks.install()
