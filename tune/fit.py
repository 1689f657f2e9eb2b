"""Finds the rates at which the model agrees best with some measured times.

A critical path is a sum of rates, each times an amount. The model's time is that of the longest path, so the paths seen
so far give a lower bound at any rates. The fit works on that bound, and runs the model again only to find new paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tune.chip.rates import FITTED, Rates
from tune.chip.timing import Tally

ROUNDS = 12
CLOSE = 0.002  # The bound is good enough when it is this near to the model.
OPEN = 4  # The factor by which a guess may be wrong, beside trusted measurements.
_GUESSES, _DOUBTS = np.log([[rate.guess, rate.doubt] for rate in FITTED.values()]).T


@dataclass
class Measurement:
    us: float
    doubt: float  # The relative error that we expect of the model on it.
    path: Callable[[Rates], Tally]  # The model's critical path, in microseconds by lane and cause.
    _seen: list[np.ndarray] = field(default_factory=list)  # Microseconds for each 1 of a rate, and then the rest.

    def modelled_us(self, rates: Rates) -> float:
        parts = dict.fromkeys([*FITTED, None], 0.0)
        for (_, cause), us in self.path(rates).items():
            parts[cause if cause in FITTED else None] += us
        self._seen.append(np.array(list(parts.values())) / [*(rates[name] for name in FITTED), 1])
        return sum(parts.values())

    def longest_seen(self, logs: np.ndarray) -> np.ndarray:
        """Its microseconds by rate, at the rates with these logarithms."""
        paths = np.array(self._seen) * [*np.exp(logs), 1]
        return paths[paths.sum(1).argmax()]


class Fit(NamedTuple):
    best: Rates
    slow: Rates  # Each rate one standard deviation slower. That is far where the measurements leave it open.


def _named(logs: np.ndarray) -> Rates:
    return dict(zip(FITTED, np.exp(logs).tolist(), strict=True))


def _tempered(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the slopes. A large error counts as its logarithm, since that case was likely run in another way."""
    tempered = np.sign(errors) * np.sqrt(4 * np.log1p(errors**2 / 4))
    return tempered, np.divide(errors / (1 + errors**2 / 4), tempered, np.ones_like(errors), where=tempered != 0)


def fit(
    measurements: Sequence[Measurement],
    weights: Sequence[float],
    least: Rates | None = None,
    start: Rates | None = None,
    *,
    trusted: bool = False,
) -> Fit:
    """Least squares on the logarithms. Each rate is also drawn towards its guess. Some may have a `least` value.

    `trusted` measurements are believed however surprising they are. Then a guess only settles what they leave open.
    """
    guess_doubts = np.full_like(_DOUBTS, np.log(OPEN)) if trusted else _DOUBTS
    targets, doubts = np.log([own.us for own in measurements]), np.array([own.doubt for own in measurements])

    def residuals_and_slopes(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        paths = np.array([own.longest_seen(logs) for own in measurements])
        errors = (np.log(paths.sum(1)) - targets) / doubts
        errors, slopes = (errors, np.ones_like(errors)) if trusted else _tempered(errors)
        shares = paths[:, :-1] * (np.sqrt(weights) * slopes / doubts / paths.sum(1))[:, None]
        pulls = (logs - _GUESSES) / guess_doubts
        return np.r_[np.sqrt(weights) * errors, pulls], np.r_[shares, np.diag(1 / guess_doubts)]

    bounds = np.log([(least or {}).get(name, 1e-3) for name in FITTED]), np.inf
    logs = np.maximum(np.log([start[name] for name in FITTED]) if start else _GUESSES, bounds[0])
    if not start:
        for own in measurements:
            own.modelled_us(_named(logs))
    for _ in range(ROUNDS):
        logs = least_squares(lambda x: residuals_and_slopes(x)[0], logs, lambda x: residuals_and_slopes(x)[1], bounds).x
        gaps = [own.longest_seen(logs).sum() / own.modelled_us(_named(logs)) for own in measurements]
        if min(gaps) > 1 - CLOSE:
            break
    slopes = residuals_and_slopes(logs)[1]
    return Fit(_named(logs), _named(logs + np.sqrt(np.linalg.inv(slopes.T @ slopes).diagonal())))
