"""The releases of transformers that the adapter serves, and how they differ."""

import transformers

NAME = "triton_qsa"
OLDEST = 5, 19


def _release() -> tuple[int, ...]:
    return tuple(int(number) for number in transformers.__version__.split(".")[:2])


# From this release on, a cache holds an index key for each block, and the model's mask holds running counts of the
# real tokens. Before it, a cache holds an index key for each token, and the model's mask is dense.
POOLED_CACHE = _release() >= (5, 26)
FAMILIES = {"qwen4_exp": "Qwen4Exp"} | ({"qwen4_moe": "Qwen4Moe", "qwen4": "Qwen4"} if POOLED_CACHE else {})


def check() -> None:
    if _release() < OLDEST:
        needed = "transformers {}.{}.0 or newer".format(*OLDEST)
        raise ImportError(f'attn_implementation="{NAME}" needs {needed}, and this is {transformers.__version__}')
