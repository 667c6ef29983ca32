"""Splits one op under any settings, and times the plans in closed form."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from tilefwk.arithmetic import Integers
from tilefwk.ops.attention import loads, timing
from tilefwk.ops.attention.space import TIMED, Settings, Shape
from tilefwk.ops.attention.stages import Rates, rates_for
from tilefwk.ops.attention.tiling_data import NO_TASKS, Plan
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us
from tilefwk.split import POLICIES, BlockTimes, SplitResult, split

_KEPT_ROWS = 2**18  # in all cached grids together
_KEPT_PLANS = 1024


class _Weighed(NamedTuple):
    """What `loads.weigh_rows` gives."""

    rows: Integers
    fills: Integers
    loaded_keys: int
    own_keys: int


class Planner:
    """A plan depends on the settings and on the constants given here, never on later ones."""

    def __init__(self, shape: Shape, constants: Constants) -> None:
        self.shape, self.constants = shape, constants
        self.rates = rates_for(shape.op, shape.chip, constants)
        self._ticks_per_us = loads.TICKS * shape.chip.clock_mhz
        self._plans: dict[Settings, Plan] = {}
        self._grids: dict[tuple[int, int], _Weighed] = {}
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
        ends = np.fromiter(chain(*zip(*plan.ends, strict=True)), np.int64, 3 * cores)
        ticks = loads.slowest_core(shape.row_count(m), shape.problem.words, m, *weighed[:2], ends)
        memory_us = timing.memory_us(shape, weighed.loaded_keys, weighed.own_keys, cores, constants)
        blocks_us = contended_us(ticks / self._ticks_per_us, memory_us, constants["overlap"])
        merge_us = timing.merge_us(plan.tasks, plan.fd_slice, rates)
        return float(timing.launch_us(cores, constants) + blocks_us + merge_us)

    def _rows(self, m: int, s: int, rates: Rates) -> _Weighed:
        problem = self.shape.problem
        rows, fills, *keys = loads.weigh_rows(
            self.shape.row_count(m), problem.words, m, s, problem.prefix, rates
        )
        return _Weighed(np.asarray(rows, np.int64), np.asarray(fills, np.int64), *keys)

    def _own_rows(self, m: int, s: int) -> _Weighed:
        if (m, s) not in self._grids:
            if self._grid_rows > _KEPT_ROWS:
                self._grids, self._grid_rows = {}, 0
            self._grid_rows += self.shape.row_count(m)
            self._grids[m, s] = self._rows(m, s, self.rates)
        return self._grids[m, s]

    def _split(self, settings: Settings) -> SplitResult:
        shape, (m, s, cores, policy, fd_slice) = self.shape, settings

        def merge_ticks(result: SplitResult) -> float:
            return timing.merge_us(result.fd_res, fd_slice, self.rates) * self._ticks_per_us

        times = None
        if policy == TIMED and shape.kernel.merges:
            times = BlockTimes(self._own_rows(m, s).rows, merge_ticks, shape.merge_rows // fd_slice)
        elif policy == TIMED:
            times = BlockTimes(self._own_rows(m, s).rows)
        return split(shape.problem, settings.tiles, cores, shape.vectors, POLICIES[policy], times)
