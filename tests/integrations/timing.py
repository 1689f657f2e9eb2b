"""What the plugins' benchmarks share."""

import timeit
from contextlib import nullcontext


def nothing(q, *_, **__):
    return q


def best_us(*calls):
    """The least time of each call in many short runs. A call may come in a pair with a function that gives its context.

    The calls take turns, so that their differences hold on a machine whose speed changes.
    """
    pairs = [call if isinstance(call, tuple) else (call, nullcontext) for call in calls]

    def turn(count):
        for call, context in pairs:
            with context():
                call()
                yield timeit.timeit(call, number=count) / count * 1e6

    turns = [list(turn(1)) for _ in range(3)]
    if max(turns[-1]) < 10_000:
        turns = [list(turn(10)) for _ in range(1500)]
    return [min(times) for times in zip(*turns, strict=True)]
