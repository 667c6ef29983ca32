"""Splits one op under any settings, and times the plans in closed form."""

from typing import Any

import numpy as np

from tilefwk.ops.attention import loads, timing
from tilefwk.ops.attention.space import TIMED, Settings, Shape
from tilefwk.ops.attention.stages import Rates, rates_for
from tilefwk.ops.attention.tiling_data import NO_TASKS, Plan
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us
from tilefwk.split import POLICIES, BlockTimes, SplitResult, describe_grid, loops, split

_PICOSECONDS_PER_US = 1e6
_KEPT_ROWS = 2**18  # in all cached grids together
_KEPT_PLANS = 1024


class Planner:
    """A plan depends on the settings and on the constants given here, never on later ones."""

    def __init__(self, shape: Shape, constants: Constants) -> None:
        self.shape, self.constants = shape, constants
        self.rates = rates_for(shape.op, shape.chip, constants)
        self._plans: dict[Settings, Plan] = {}
        self._grids: dict[tuple[int, int], Any] = {}
        self._grid_rows = 0

    def plan(self, settings: Settings) -> Plan:
        if (plan := self._plans.get(settings)) is None:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            result = self._split(settings)
            tasks = result.fd_res if self.shape.kernel.merges else NO_TASKS
            plan = Plan(*settings[:2], settings.fd_slice, result.ends, tasks)
            self._plans[settings] = plan
        return plan

    def time_us(self, settings: Settings, constants: Constants) -> float:
        shape, plan = self.shape, self.plan(settings)
        merge = shape.merge_check(plan.tasks, plan.fd_slice)
        if merge.used > merge.limit:
            return float("inf")
        m, s, cores = plan.m_base_size, plan.s2_base_size, len(plan.ends)
        if constants is self.constants:
            rates, weighed = self.rates, self._own_rows(m, s)
        else:
            rates = rates_for(shape.op, shape.chip, constants)
            weighed = self._rows(m, s, rates)
        rows, fills, loaded, touched = weighed
        ends = [word for column in zip(*plan.ends, strict=True) for word in column]
        slowest = loads.slowest_core(shape.problem.words.tolist(), m, rows, fills, ends)
        memory_us = timing.memory_us(shape, loaded, touched, cores, constants)
        blocks_us = contended_us(slowest / _PICOSECONDS_PER_US, memory_us, constants["overlap"])
        merge_us = timing.merge_us(plan.tasks, plan.fd_slice, rates)
        return float(timing.launch_us(cores, constants) + blocks_us + merge_us)

    def _rows(self, m: int, s: int, rates: Rates) -> Any:
        return loads.weigh_rows(
            self.shape.problem.words.tolist(), m, s, self.shape.op.prefix, rates
        )

    def _own_rows(self, m: int, s: int) -> Any:
        if (m, s) not in self._grids:
            if self._grid_rows > _KEPT_ROWS:
                self._grids, self._grid_rows = {}, 0
            self._grid_rows += self.shape.problem.merged_queries // m + self.shape.op.batch
            self._grids[m, s] = self._rows(m, s, self.rates)
        return self._grids[m, s]

    def _split(self, settings: Settings) -> SplitResult:
        shape, tiles, times = self.shape, settings.tiles, None
        if settings.policy == TIMED:

            def merge_us(result: SplitResult) -> float:
                return timing.merge_us(result.fd_res, settings.fd_slice, self.rates)

            rows = np.array(self._own_rows(*settings[:2])[0]).reshape(-1, loops.ROW_WORDS)
            block_us = rows[:-1, loops.PLAIN : loops.BEFORE].T / _PICOSECONDS_PER_US
            grid = describe_grid(shape.problem, tiles)
            times = BlockTimes(grid, *block_us, merge_us if shape.kernel.merges else None)
        ratio = shape.vectors
        return split(shape.problem, tiles, settings.cores, ratio, POLICIES[settings.policy], times)
