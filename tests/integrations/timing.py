"""What the plugins' benchmarks share."""

import timeit


def nothing(q, *_, **__):
    return q


def best_us(call):
    count = max(timeit.Timer(call).autorange()[0] // 100, 1)
    return min(timeit.repeat(call, number=count, repeat=1000 if count > 1 else 10)) / count * 1e6
