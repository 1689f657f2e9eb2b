"""A row's list of the best grades so far, with their indices, in the order of the keys. It is in the workspace.

    state  How many the list holds, and the row's *floor*: a grade that is not over it can't be among the best.
"""

import triton
import triton.language as tl

from triton_qsa.kernels.common.target import element, fence
from triton_qsa.kernels.indexer.grades import INFINITY, NO_FLOOR
from triton_qsa.kernels.indexer.top_k import keep_best, load_grades

STATE = tl.constexpr(8)  # Words. It is read as a vector, since on Ascend a scalar load may miss a recent store.


@triton.jit
def load_state(state: tl.tensor, KEPT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    words = tl.load(state + tl.arange(0, STATE))
    # With one VECTOR_CORE, the other runs this too, and stores nothing. It may read anything here.
    count, floor = tl.maximum(element(words, 0), 0), tl.maximum(element(words, 1), NO_FLOOR)
    return tl.minimum(count, KEPT), tl.minimum(floor, INFINITY)


@triton.jit
def store_state(state: tl.tensor, count: tl.tensor, floor: tl.tensor) -> None:
    word = tl.arange(0, STATE)
    fence()
    tl.store(state + word, count + tl.minimum(word, 1) * (floor - count))
    fence()


@triton.jit
def thin_out(
    out: tl.tensor, out_grades: tl.tensor, kept: tl.tensor, kept_grades: tl.tensor, state: tl.tensor,
    final: tl.tensor, top_k: tl.tensor, KEPT: tl.constexpr,
) -> tl.tensor:
    """Cuts the list to its best `top_k`, which raises the floor. If `final`, they go to `out`. Returns how many.

    The caller has the state too, but the 3.2 line's compile time grows with the paths through a kernel's scalars.
    """
    count, floor = load_state(state, KEPT)
    floor = tl.maximum(floor - 1, NO_FLOOR)  # Some of the best may equal the floor.
    count, floor = keep_best(out, out_grades, kept, kept_grades, final, load_grades(kept_grades, count, KEPT), kept, 0,
                             count, floor, top_k)
    store_state(state, count, floor)
    return count
