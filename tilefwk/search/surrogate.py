"""A Gaussian process that guesses costs from the points timed so far."""

import numpy as np

from tilefwk.arithmetic import Floats

NOISE = 0.02


class Surrogate:
    def promise(self, timed: Floats, costs: Floats, candidates: Floats) -> Floats:
        """Higher for a candidate that is more worth timing. Points are grid positions."""
        ranks = np.sort(costs).searchsorted(costs) / len(costs)
        scores = (ranks - ranks.mean()) / (ranks.std() or 1)
        inverse = np.linalg.inv(_similarity(timed, timed) + NOISE * np.eye(len(timed)))
        cross = _similarity(candidates, timed)
        weights = cross @ inverse
        deviation = np.sqrt(np.maximum(1 - (weights * cross).sum(axis=1), 1e-9))
        return np.asarray(deviation - weights @ scores)


def _similarity(left: Floats, right: Floats) -> Floats:
    gaps = np.abs(left[:, None] - right[None])
    return np.asarray(np.exp(-0.2 * (gaps + (gaps > 0)).sum(axis=2)))
