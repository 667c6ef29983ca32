"""What each setting is worth, by the few runs so far: a Bayesian linear model of their logarithms.

Ten runs cannot teach a general surrogate a dozen settings. But gains mostly multiply, and what
others have measured says where to look first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.space import Tiling, as_tiling

Results: TypeAlias = Mapping[Tiling, float | None]
"""The logarithm of each candidate's speed, or None where it failed."""

_NOISE = 0.03  # of one start
_INTERPLAY = 0.012  # that each change of a candidate adds, since gains do not multiply exactly
_ELSEWHERE = 0.1  # what another release or other traffic adds
_TOLL = 0.01  # the gain that a change must bring to be worth the user's while
_TOLL_OF_RISK = 0.05  # and more for each chance of failure, which marks an unusual change
_STRAY_FAILURE = 0.04  # the chance of one that no single setting explains
_MENDED = 0.3  # the chance that another release or other traffic lifts a failure
_SAFE_FAILURE = 0.1
_QUIET = 0.01  # the largest noise at which single runs judge a change
_LEAST_SPARE = 2  # runs beyond those that a fit needs, to tell the noise by
_DRAWS = 512
_LEAST_PROMISE = 0.002
_TOLD_APART = 0.06  # the largest standard error of a small worth that is reported


@dataclass(frozen=True)
class Guess:
    """What is expected of a change before any run."""

    gain: float  # as a logarithm
    spread: float
    failure: float = 0.05  # the chance that the server does not work with it

    @property
    def is_safe(self) -> bool:
        return self.gain >= self.spread and self.failure <= _SAFE_FAILURE


class Effects:
    def __init__(self, guesses: Sequence[Sequence[Guess]], earlier: Sequence[Results] = ()) -> None:
        """`guesses` has a list for each setting, without the script's own value."""
        self._sizes, self._earlier = [1 + len(own) for own in guesses], earlier
        self._starts = np.cumsum([0, *self._sizes])[:-1]
        columns = [each for own in guesses for each in (Guess(0, 0, 0), *own)]
        gains, spreads, self._failures = np.array(
            [(each.gain, each.spread, each.failure) for each in columns]
        ).T
        self._tolls = (spreads > 0) * (_TOLL + _TOLL_OF_RISK * self._failures)
        # A report takes only this from the guesses: how large an effect could possibly be.
        self._reach = 4 * (np.abs(gains) + spreads)
        self._prior = gains, np.diag(spreads**2)
        for results in earlier:
            self._prior = self._learnt(*self._prior, results, _ELSEWHERE)

    def promising(self, results: Results, is_last: bool = False) -> Iterator[Tiling]:
        """Yields untried tilings that may beat the best one, by their expected improvement.

        Nothing follows the last run, so it goes to the likeliest winner instead of the boldest.
        """
        mean, covariance = self._learnt(*self._prior, results)
        draw, best = np.random.default_rng(len(results)), self.ranked(results)[0]
        worlds = draw.multivariate_normal(mean - self._tolls, covariance, _DRAWS, method="eigh")
        broken = self._broken(results, draw)
        hoped = np.vstack([worlds, np.broadcast_to(mean - self._tolls, worlds.shape)])
        parts = np.split(hoped - np.vstack([broken, broken]) * 1e3, self._starts[1:], axis=1)
        pool = set(map(as_tiling, np.column_stack([part.argmax(axis=1) for part in parts])))
        for at, size in enumerate(self._sizes):
            pool |= {(*best[:at], value, *best[at + 1 :]) for value in range(size)}
        rows = self._rows(tilings := sorted(pool - results.keys()))
        gains = worlds @ (rows - self._rows([best])).T
        if is_last:
            gains = (gains + gains.mean(axis=0)) / 2
        works = (broken @ rows.T == 0).mean(axis=0)
        # The chance counts twice, since a failure also teaches little about the other settings.
        promise = np.maximum(gains, 0).mean(axis=0) * works**2
        return (tilings[at] for at in np.argsort(-promise) if promise[at] > _LEAST_PROMISE)

    def ranked(self, results: Results) -> list[Tiling]:
        """Returns the tilings that worked, the best first. One lucky run does not decide that."""
        rows, speeds = self._worked(results)
        modelled = rows @ self._learnt(*self._prior, results)[0]
        surprises = speeds - modelled - np.median(speeds - modelled)
        # What noise cannot explain is the tiling's own, such as a cliff.
        merits = modelled + surprises - surprises.clip(-_NOISE, _NOISE) - rows @ self._tolls
        worked = [tiling for tiling, speed in results.items() if speed is not None]
        return [worked[at] for at in np.argsort(-merits, kind="stable")]

    def worths(
        self, results: Results, tiling: Tiling, noise: float
    ) -> list[tuple[float, float] | None]:
        """Returns each setting's gain and its standard error, where the runs tell them.

        `noise` is the spread that repeated starts have shown.
        """
        doubt = max(noise**2 - _NOISE**2, 0) ** 0.5
        mean, covariance = self._learnt(0 * self._reach, np.diag(self._reach**2), results, doubt)
        errors = np.sqrt(np.abs(covariance.diagonal()))
        is_told = (errors < _TOLD_APART) | (np.abs(mean) > 3 * errors)
        return [
            (float(np.exp(mean[at])), float(errors[at])) if is_told[at] else None
            for at in self._starts + tiling
        ]

    def is_quiet(self, results: Results) -> bool:
        """Tells whether the runs scatter so little around a fit that one run shows a small gain."""
        rows, speeds = self._worked(results)
        fit, _, rank, _ = np.linalg.lstsq(rows, speeds, rcond=None)
        spare = len(speeds) - rank
        return bool(
            spare >= _LEAST_SPARE and np.sum((speeds - rows @ fit) ** 2) < spare * _QUIET**2
        )

    def _rows(self, tilings: Sequence[Tiling]) -> Floats:
        rows = np.zeros((len(tilings), len(self._tolls)))
        chosen = np.array(tilings, np.int64).reshape(-1, len(self._sizes)) + self._starts
        np.put_along_axis(rows, chosen, 1, axis=1)
        return rows

    def _worked(self, results: Results) -> tuple[Floats, Floats]:
        worked = {tiling: speed for tiling, speed in results.items() if speed is not None}
        return self._rows([*worked]), np.array([*worked.values()])

    def _learnt(
        self, mean: Floats, covariance: Floats, results: Results, doubt: float = 0
    ) -> tuple[Floats, Floats]:
        """Returns the effects' mean and covariance after these results."""
        rows, speeds = self._worked(results)
        if not len(speeds):
            return mean, covariance
        noise = np.diag(_NOISE**2 + doubt**2 + rows @ (self._tolls > 0) * _INTERPLAY**2)
        level = 100.0  # the variance of the speed that they all share, which is unknown
        weights = np.linalg.solve(rows @ covariance @ rows.T + noise + level, rows @ covariance).T
        surprises, covariance = speeds - rows @ mean, covariance - weights @ rows @ covariance
        return mean + weights @ (surprises - surprises[0]), (covariance + covariance.T) / 2

    def _broken(self, results: Results, draw: np.random.Generator) -> Floats:
        """Draws sets of values that no server works with, as likely as the failures make them."""
        chances = self._failures
        for each in self._earlier:
            chances = np.where(self._worked(each)[0].any(axis=0), chances / 4, chances)
        chances = np.where(self._worked(results)[0].any(axis=0), 0, chances)
        broken = 1.0 * (draw.random((16 * _DRAWS, len(chances))) < chances)
        weights = np.ones(len(broken))
        for each, stray in (*((e, _MENDED / 3) for e in self._earlier), (results, _STRAY_FAILURE)):
            failed = self._rows([tiling for tiling, speed in each.items() if speed is None])
            weights *= stray ** (broken @ failed.T == 0).sum(axis=1)
        return np.asarray(draw.choice(broken, _DRAWS, p=weights / weights.sum()))
