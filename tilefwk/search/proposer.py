"""The next point of a study: legal candidates, and the surrogate's choice among them."""

import math

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.search.evaluator import rank
from tilefwk.search.grid import Grid, cross, thin
from tilefwk.search.legality import Legality, PointSet, distinct
from tilefwk.search.random_points import random_legal
from tilefwk.search.surrogate import Surrogate
from tilefwk.space import Candidates

TRIALS_PER_DRAW = 8  # random points are checked in bulk, as each call of the checks is slow
RANK_POWERS = (0.5, 1.0)  # taken in turn: a bold trial, then a careful one
IDLE_TRIALS = 10  # without a new best; then some trials look only far from it
FAR_SHARE = 0.65
PARENTS = 5  # best trials whose neighbours are candidates
MOST_TRAINING_POINTS = 170  # the fit's time grows with the cube of this


class Proposer:
    """It weighs about `breadth` candidates for each trial."""

    def __init__(
        self, legality: Legality, grid: Grid, breadth: int, random: np.random.Generator
    ) -> None:
        self._legality, self._grid, self._breadth, self._random = legality, grid, breadth, random
        self._surrogate = Surrogate(grid.labels)
        self._pool = grid.sample(0, random)  # random legal points, kept since they may be rare
        self._runners_up = self._pool  # the last trial's best candidates
        self._proposals = 0
        # How many candidates get second moves. A narrow search makes none, and never leaves.
        self._followed = min(breadth // 256, 1 + breadth // int(grid.lengths.sum()))

    def propose(self, points: Candidates, costs: Floats, random_trials: int) -> Integers | None:
        """A legal point that is none of `points`, if one is left. A NaN cost is not known yet."""
        taken = PointSet(points)
        points, costs = points[~np.isnan(costs)], costs[~np.isnan(costs)]
        self._top_up_pool(taken)
        self._proposals += 1
        if len(costs) < random_trials:
            return next(iter(self._random_points(taken)), None)
        rows = training_rows(costs, MOST_TRAINING_POINTS)
        power = RANK_POWERS[self._proposals % len(RANK_POWERS)]
        self._surrogate.fit(self._grid.indices(points[rows]), costs[rows], power)
        best = points[rank(points, costs, PARENTS)]
        candidates = best[:0]
        if len(best) and self._is_time_to_leave(costs):
            candidates = self._far_from(
                best[0], self._far_candidates(points, costs, best[0], taken)
            )
        if len(best) and not len(candidates) and len(near := self._near_candidates(best, taken)):
            return np.asarray(near[0])  # these are in order already
        if not len(candidates):
            candidates = self._random_points(taken)
        return next(iter(self._by_gain(candidates)), None)

    def _top_up_pool(self, taken: PointSet) -> None:
        if self._proposals % TRIALS_PER_DRAW == 0:
            drawn = self._grid.sample(TRIALS_PER_DRAW * self._breadth // 3, self._random)
            self._pool = np.concatenate([self._legality.select(drawn, taken), self._pool])
        self._pool = distinct(self._pool[: 4 * self._breadth], taken)

    def _random_points(self, taken: PointSet) -> Candidates:
        """Empty only if the space seems to hold no more."""
        if not len(self._pool):
            self._pool = random_legal(
                self._legality, self._grid, taken, self._breadth, self._random
            )
        return self._from_pool(self._breadth // 2)

    def _from_pool(self, count: int) -> Candidates:
        return self._pool[self._random.permutation(len(self._pool))[:count]]

    def _near_candidates(self, best: Candidates, taken: PointSet) -> Candidates:
        """The most promising of the best trials' neighbours, the last trial's and random ones."""
        near = [self._neighbours(best), self._runners_up, self._from_pool(self._breadth // 6)]
        kept = 1 + self._breadth // 16
        found = self._by_gain(self._legality.select(np.concatenate(near), taken))[:kept]
        if self._followed:
            further = np.concatenate([found, self._second_moves(best[0], found)])
            found = self._by_gain(self._legality.select(further, taken))[:kept]
        self._runners_up = found
        return found

    def _is_time_to_leave(self, costs: Floats) -> bool:
        """The longer the best has stood, the likelier it is a local optimum."""
        idle = len(costs) - int(costs.argmin())
        period = 2 if idle > 2 * IDLE_TRIALS else 3
        return bool(self._followed) and idle > IDLE_TRIALS and self._proposals % period == 0

    def _far_candidates(
        self, points: Candidates, costs: Floats, best: Integers, taken: PointSet
    ) -> Candidates:
        """Random points, and neighbours of the best trials that lie far from the best of all."""
        others = self._far_from(best, points[np.argsort(costs, kind="stable")])[:PARENTS]
        near = self._legality.select(self._neighbours(others), taken) if len(others) else others
        return np.concatenate([near, self._from_pool(self._breadth // 2)])

    def _far_from(self, point: Integers, rows: Candidates) -> Candidates:
        """Those that differ in nearly as many parameters as a random point would."""
        usual = (1 - 1 / self._grid.lengths).sum()
        return np.asarray(rows[(rows != point).sum(axis=1) > FAR_SHARE * usual])

    def _by_gain(self, candidates: Candidates) -> Candidates:
        """Near ties keep their order, so that the rounding of a BLAS decides nothing."""
        gains = self._surrogate.expected_gains(self._grid.indices(candidates))
        shares = gains / np.abs(gains).max(initial=math.ulp(0))
        return candidates[np.argsort(-shares.round(6), kind="stable")]

    def _second_moves(self, best: Integers, promising: Candidates) -> Candidates:
        """Sweeps around the most promising candidates, and around promising illegal moves.

        The latter find the change of a second parameter that a rule ties to the first.
        """
        moves, count = self._grid.sweeps(best[None], self._breadth), self._followed
        illegal = self._random.permutation(moves[~self._legality.space.legal(moves)])
        chosen = np.concatenate([promising[:count], self._by_gain(illegal[: 8 * count])[:count]])
        return np.concatenate(
            [moves, *(self._grid.sweeps(row[None], self._breadth) for row in chosen)]
        )

    def _neighbours(self, best: Candidates) -> Candidates:
        grid, random = self._grid, self._random
        parents = random.choice(best, self._breadth // 6)
        crossed = parents[: self._breadth // 8]
        others = random.choice(np.concatenate([best, self._pool]), len(crossed))
        moves = [
            grid.sweeps(best[:3], self._breadth // 6),
            grid.mutate(parents, random),
            cross(crossed, others, random),
            grid.copy_pairs(crossed, others, random),
        ]
        if self._followed:
            pairs = grid.pair_sweeps(best[self._proposals % min(len(best), 3)], self._breadth)
            legal = self._legality.select(pairs, PointSet())
            moves.append(random.permutation(legal)[: self._breadth // 6])
        return np.concatenate(moves)


def training_rows(costs: Floats, count: int) -> Integers:
    """At most `count` rows to learn from: the best, and an even spread of the others."""
    order = np.argsort(costs, kind="stable")
    return np.concatenate([order[: count // 2], thin(order[count // 2 :], count // 2)])
