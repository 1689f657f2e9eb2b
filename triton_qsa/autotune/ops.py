"""The ops that can be checked and tuned."""

from collections.abc import Iterator, Sequence

from triton_qsa.autotune.attention import Attention
from triton_qsa.autotune.backward import Backward
from triton_qsa.autotune.indexer import Indexer
from triton_qsa.autotune.trials import Trial
from triton_qsa.autotune.tunable import Tunable
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.backward.op import BACKWARD
from triton_qsa.core.indexer.op import INDEXER
from triton_qsa.core.op import Shape

TUNABLE: dict[str, Tunable] = {ATTENTION: Attention(), BACKWARD: Backward(), INDEXER: Indexer()}


def check_trials(shapes: Sequence[Shape], tiny: bool) -> Iterator[Trial]:
    """What `check` runs on every backend."""
    for op, tunable in TUNABLE.items():
        if own := [shape for shape in shapes if shape.op == op]:
            yield from tunable.check_trials(own, tiny)
