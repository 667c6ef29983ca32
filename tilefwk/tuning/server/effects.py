"""What each setting is worth, by the few runs so far: a Bayesian linear model of their logarithms.

Ten runs cannot teach a general surrogate a dozen settings. But gains mostly multiply, and what
others have measured says where to look first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.space import Tiling, as_tiling

_NOISE = 0.03  # of one start
_INTERPLAY = 0.012  # that each change of a candidate adds, since gains do not multiply exactly
_ELSEWHERE = 0.1  # what another release or other traffic adds
_FAILS_AFTER_WORKING = 0.02
_DRAWS = 256
_LEAST_PROMISE = 0.002
_TOLD_APART = 0.06  # the largest standard error of a worth that is reported


@dataclass(frozen=True)
class Guess:
    """What is expected of a change before any run."""

    gain: float  # as a logarithm
    spread: float
    failure: float = 0.05  # the chance that the server does not work with it


class Effects:
    """A result is the logarithm of a speed, or None for a failure."""

    def __init__(self, guesses: Sequence[Sequence[Guess]]) -> None:
        """`guesses` has a list for each setting, without the script's own value."""
        self._sizes = [1 + len(own) for own in guesses]
        self._starts = np.cumsum([0, *self._sizes])[:-1]
        columns = [each for own in guesses for each in (Guess(0, 0, 0), *own)]
        self._gains, self._spreads, self._failures = np.array(
            [(each.gain, each.spread, each.failure) for each in columns]
        ).T

    def promising(
        self, results: dict[Tiling, float | None], earlier: Sequence[dict[Tiling, float | None]]
    ) -> Iterator[Tiling]:
        """Yields untried tilings that may beat the best one, by their expected improvement."""
        mean, covariance = self._posterior(results, earlier, self._gains, self._spreads)
        best = self.ranked(results, earlier)[0]
        draw = np.random.default_rng(len(results))
        worlds = draw.multivariate_normal(mean, covariance, _DRAWS, method="eigh")
        failures = self._failure_chances(results, earlier)
        avoided = np.where(draw.random(worlds.shape) < failures, -np.inf, worlds)
        parts = np.split(np.vstack([avoided, mean]), self._starts[1:], axis=1)
        pool = set(map(as_tiling, np.column_stack([part.argmax(axis=1) for part in parts])))
        for at, size in enumerate(self._sizes):
            pool |= {(*best[:at], value, *best[at + 1 :]) for value in range(size)}
        tilings = sorted(pool - results.keys())
        rows = self._rows(tilings)
        gains = np.maximum(worlds @ (rows - self._rows([best])).T, 0).mean(axis=0)
        promise = gains * np.exp(rows @ np.log1p(-failures))
        return (tilings[at] for at in np.argsort(-promise) if promise[at] > _LEAST_PROMISE)

    def ranked(
        self, results: dict[Tiling, float | None], earlier: Sequence[dict[Tiling, float | None]]
    ) -> list[Tiling]:
        """Returns the tilings that worked, the best first. One lucky run does not decide that."""
        mean, _ = self._posterior(results, earlier, self._gains, self._spreads)
        worked = {tiling: each for tiling, each in results.items() if each is not None}
        measured, modelled = np.array([*worked.values()]), self._rows([*worked]) @ mean
        surprises = measured - modelled - np.median(measured - modelled)
        # What noise cannot explain is the tiling's own, such as a cliff.
        own = surprises - surprises.clip(-_NOISE, _NOISE)
        return [list(worked)[at] for at in np.argsort(-(modelled + own), kind="stable")]

    def worths(self, results: dict[Tiling, float | None], tiling: Tiling) -> list[float | None]:
        """Returns the gain of each setting of a tiling by the runs alone, where they tell it."""
        unknown = 10.0 * (self._spreads > 0)
        mean, covariance = self._posterior(results, (), 0 * self._gains, unknown)
        errors = np.sqrt(np.abs(covariance.diagonal()))
        return [
            float(np.exp(mean[at])) if errors[at] < _TOLD_APART else None
            for at in self._starts + tiling
        ]

    def _rows(self, tilings: Sequence[Tiling]) -> Floats:
        rows = np.zeros((len(tilings), len(self._gains)))
        chosen = np.array(tilings, np.int64).reshape(-1, len(self._sizes)) + self._starts
        np.put_along_axis(rows, chosen, 1, axis=1)
        return rows

    def _posterior(
        self,
        results: dict[Tiling, float | None],
        earlier: Sequence[dict[Tiling, float | None]],
        mean: Floats,
        spreads: Floats,
    ) -> tuple[Floats, Floats]:
        covariance = np.diag(spreads**2)
        for group, doubt in (*((each, _ELSEWHERE) for each in earlier), (results, 0.0)):
            if worked := {tiling: each for tiling, each in group.items() if each is not None}:
                rows, speeds = self._rows([*worked]), np.array([*worked.values()])
                changes = np.count_nonzero([*worked], axis=1)
                noise = np.diag(_NOISE**2 + doubt**2 + changes * _INTERPLAY**2)
                level = 100.0  # the variance of the group's own speed, which is unknown
                weights = np.linalg.solve(
                    rows @ covariance @ rows.T + noise + level, rows @ covariance
                ).T
                surprises = speeds - rows @ mean
                mean = mean + weights @ (surprises - surprises[0])
                covariance = covariance - weights @ rows @ covariance
        return mean, (covariance + covariance.T) / 2

    def _failure_chances(
        self, results: dict[Tiling, float | None], earlier: Sequence[dict[Tiling, float | None]]
    ) -> Floats:
        """Shares the blame for each failure among its changes, by how suspect each was."""
        chances = self._failures
        for group, most in (*((each, 0.7) for each in earlier), (results, 0.99)):
            worked = self._rows([t for t, each in group.items() if each is not None]).any(axis=0)
            chances = np.where(worked, np.minimum(chances, _FAILS_AFTER_WORKING), chances)
            for row in self._rows([t for t, each in group.items() if each is None and any(t)]):
                blamed = chances / -np.expm1(row @ np.log1p(-chances))
                chances = np.where(row > 0, np.minimum(blamed, most), chances)
        return chances
