"""Splits one op under any settings, and times the plans in closed form."""

from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Integers
from tilefwk.base.caching import cached_property
from tilefwk.kinds.attention import loads, timing
from tilefwk.kinds.attention.space import TIMED, Settings, Shape
from tilefwk.kinds.attention.stages import Rates, rates_for
from tilefwk.kinds.attention.tiling_data import NO_TASKS, AttentionPlan
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us
from tilefwk.space import Tiling
from tilefwk.split import POLICIES, BlockTimes, loops, split_words, unpack
from tilefwk.split.geometry import Words

_KEPT_ROWS = 2**18  # in all cached grids together
_KEPT_PLANS = 1024


class _Weighed(NamedTuple):
    """What `loads.weigh_rows` gives, and the times that follow from it and a count of cores."""

    rows: Integers
    fills: Integers
    merge: Integers
    loaded_keys: int
    own_keys: int
    launch_and_memory_us: dict[int, tuple[float, float]]


class Planner:
    """A plan depends on the settings and on the constants given here, never on later ones."""

    def __init__(self, shape: Shape, constants: Constants) -> None:
        self.shape, self.constants = shape, constants
        self._words: dict[Settings, Words] = {}
        self._last: tuple[Tiling, AttentionPlan] | None = None
        self._grids: dict[tuple[int, int], _Weighed] = {}
        self._grid_rows = 0

    @cached_property
    def rates(self) -> Rates:
        return rates_for(self.shape.op, self.shape.chip, self.constants)

    def plan(self, tiling: Tiling) -> AttentionPlan:
        last = self._last
        if last is None or last[0] != tiling:
            settings = Settings(*tiling)
            result = unpack(self._split(settings), settings.cores, self.shape.vectors)
            tasks = result.fd_res if self.shape.kernel.merges else NO_TASKS
            last = self._last = (
                tiling,
                AttentionPlan(*settings[:2], settings.fd_slice, result.ends, tasks),
            )
        return last[1]

    def time_us(self, settings: Settings, constants: Constants) -> float:
        shape, (m, s, cores, _, fd_slice) = self.shape, settings
        if cores * fd_slice > shape.merge_rows:
            check = shape.merge_check(self.plan(settings).tasks, fd_slice)
            if check.used > check.limit:
                return float("inf")
        if constants is self.constants:
            weighed = self._own_rows(m, s)
        else:
            weighed = self._rows(m, s, rates_for(shape.op, shape.chip, constants))
        words, sizes = np.asarray(self._split(settings)), (m, fd_slice, cores, shape.vectors)
        core_ticks, merge_ticks = loads.time_plan(
            shape.row_count(m), shape.problem.words, *weighed[:3], words, *sizes
        )
        used, ticks_per_us = int(words[loops.USED_CORES]), loads.TICKS * shape.chip.clock_mhz
        if used not in weighed.launch_and_memory_us:
            weighed.launch_and_memory_us[used] = (
                timing.launch_us(shape, used, constants),
                timing.memory_us(shape, weighed.loaded_keys, weighed.own_keys, used, constants),
            )
        launch_us, memory_us = weighed.launch_and_memory_us[used]
        blocks_us = contended_us(core_ticks / ticks_per_us, memory_us, constants["overlap"])
        return float(launch_us + blocks_us + merge_ticks / ticks_per_us)

    def _rows(self, m: int, s: int, rates: Rates) -> _Weighed:
        problem = self.shape.problem
        rows, fills, merge, loaded_keys, own_keys = loads.weigh_rows(
            self.shape.row_count(m), problem.words, m, s, problem.prefix, rates
        )
        arrays = np.asarray(rows), np.asarray(fills, np.int64), np.asarray(merge, np.int64)
        return _Weighed(*arrays, loaded_keys, own_keys, {})

    def _own_rows(self, m: int, s: int) -> _Weighed:
        problem = self.shape.problem  # tiles beyond the op's sizes all give the same grid
        key = min(m, self.shape.s1 * problem.group_size), min(s, problem.longest_keys)
        if (weighed := self._grids.get(key)) is None:
            if self._grid_rows > _KEPT_ROWS:
                self._grids, self._grid_rows = {}, 0
            self._grid_rows += self.shape.row_count(m)
            weighed = self._grids[key] = self._rows(m, s, self.rates)
        return weighed

    def _split(self, settings: Settings) -> Words:
        if (words := self._words.get(settings)) is None:
            if len(self._words) >= _KEPT_PLANS:
                self._words = {}
            shape, (m, s, cores, policy, fd_slice), times = self.shape, settings, None
            if policy == TIMED:
                weighed = self._own_rows(m, s)
                max_parts = shape.merge_rows // fd_slice if shape.kernel.merges else cores
                times = BlockTimes(weighed.rows, weighed.merge, max_parts)
            words = self._words[settings] = split_words(
                shape.problem, settings.tiles, cores, shape.vectors, POLICIES[policy], times
            )
        return words
