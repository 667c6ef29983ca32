"""The kernel's three phases for many plans at once, timed in closed form or as a program."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Numbers, ceil_div, maximum
from tilefwk.base.hardware import Chip
from tilefwk.kinds.indexer import stages
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rows import RowSums
from tilefwk.kinds.indexer.stages import VECTORS_PER_CORE, Work
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us, l2_hit_share
from tilefwk.sim.pipeline import Stage, fill_cycles, period_cycles
from tilefwk.sim.program import CoreWork, Phase, Program, Run

STRETCHES = 4  # a core's rows are timed as this many stretches of equal, mean rows
_EDGES = np.arange(STRETCHES + 1)
CAST_ROWS = 64
CLEAR_STAGES = (Stage("zero", "MTE3"),)
CAST_STAGES = (Stage("load", "MTE2"), Stage("cast", "V"), Stage("store", "MTE3"))


class PhaseCosts(NamedTuple):
    """Arrays are [plan, lane, stretch]. With one lane, all cores do the same."""

    name: str
    core_type: str
    stages: tuple[Stage, ...]
    steps: Numbers
    cycles: list[Numbers]  # a step's, for each stage
    memory_us: Numbers
    setup_cycles: Numbers = 0.0


class Cost(NamedTuple):
    """`starts` is [plan, lane, 1]. The other numbers are plain, or [plan, 1, 1]."""

    op: IndexerGradOp
    chip: Chip
    constants: Constants
    sums: RowSums
    cores: Numbers
    first_row: Numbers  # of the first core
    starts: Integers

    def closed_form_us(self) -> Floats:
        time_us = self._launch_us()
        for phase in self._phases():
            steps, period = phase.steps, period_cycles(phase.stages, phase.cycles)
            ramp = fill_cycles(phase.stages, phase.cycles) - period
            if phase.core_type == "MIX":
                ramp -= stages.hidden_cycles(self.constants, phase.cycles, period, _total(steps))
                cycles = (_total(steps * period) + _at_ends(ramp, steps)).max(1, keepdims=True)
            else:
                cycles = steps * period + ramp * (steps > 0)
            core_us = (cycles + phase.setup_cycles) / self.chip.clock_mhz
            time_us = time_us + contended_us(core_us, phase.memory_us, self.constants["overlap"])
        return np.ravel(time_us)

    def program(self) -> Program:
        """Build the program of a single plan, whose numbers are plain."""
        cores, overlap = self.cores, self.constants["overlap"]
        phases = (
            Phase(
                each.name, each.core_type, each.stages, _work(each, cores), each.memory_us, overlap
            )
            for each in self._phases()
        )
        return Program(self.chip.clock_mhz, self._launch_us(), tuple(phases))

    def _launch_us(self) -> Numbers:
        return self.constants["launch_us"] + self.constants["launch_us_per_core"] * self.cores

    def _phases(self) -> tuple[PhaseCosts, ...]:
        return self._clear(), self._tokens(), self._cast()

    def _vector_share(self, total: Numbers) -> Numbers:
        return ceil_div(total, VECTORS_PER_CORE * self.cores)

    def _accumulator_us(self, passes: float) -> Numbers:
        """The memory time of `passes` times the fp32 accumulator's bytes."""
        size = 4 * self.op.key_rows * self.op.head_dim
        missed = 1 - float(l2_hit_share(self.chip, passes * size))
        return stages.memory_us(self.chip, self.constants, passes * size * missed, passes * size)

    def _clear(self) -> PhaseCosts:
        """Zero the accumulator, and the outputs of the leading rows that no core takes."""
        share = self._vector_share(self.op.key_rows) * 4 * self.op.head_dim
        share += self._vector_share(stages.zeroed_bytes(self.op, self.first_row))
        cycles = [self.constants["latency_cycles"] + share / self.chip.ub_to_gm_bytes_per_cycle]
        return PhaseCosts("clear", "AIV", CLEAR_STAGES, 1, cycles, self._accumulator_us(1))

    def _cast(self) -> PhaseCosts:
        rows = self._vector_share(self.op.key_rows)
        steps = ceil_div(rows, CAST_ROWS)
        elements = rows / maximum(steps, 1) * self.op.head_dim
        cycles = [
            4 * elements / self.chip.gm_to_ub_bytes_per_cycle,
            elements * self.constants["element_cycles"],
            2 * elements / self.chip.ub_to_gm_bytes_per_cycle,
        ]
        setup = self.constants["sync_cycles"] + self.constants["latency_cycles"]
        memory_us = self._accumulator_us(1.5)
        return PhaseCosts("cast dk", "AIV", CAST_STAGES, steps, cycles, memory_us, setup)

    def _tokens(self) -> PhaseCosts:
        ends = np.full_like(self.starts, self.sums.row_count)
        ends[:, :-1] = self.starts[:, 1:]
        counts = ends - self.starts
        steps, cycles = self._lockstep(counts) if self.op.deterministic else self._free(counts)
        memory_us = stages.token_memory_us(self.op, self.chip, self.constants, self.sums)
        pipeline, barrier = stages.token_stages(self.constants), self.constants["sync_cycles"]
        return PhaseCosts("tokens", "MIX", pipeline, steps, cycles, memory_us, barrier)

    def _free(self, counts: Integers) -> tuple[Integers, list[Numbers]]:
        """Each core goes at its own pace."""
        edges = counts * _EDGES // STRETCHES
        row, context = self._mean_rows(edges), (self.op, self.chip, self.constants)
        scatter = stages.scatter_cycles(*context, row.keys / VECTORS_PER_CORE)
        scatter += self.constants["latency_cycles"] * row.busy
        return _gaps(edges), [*stages.token_cycles(*context, row), scatter]

    def _lockstep(self, counts: Integers) -> tuple[Integers, list[Numbers]]:
        """Every step waits for its heaviest row; then all scatter for one core after another."""
        marks = counts.max(axis=1, keepdims=True) * _EDGES[:-1] // STRETCHES
        edges = np.sort(np.concatenate([marks, counts.swapaxes(1, 2)], axis=2))
        row = self._mean_rows(np.minimum(edges, counts))
        context, cores = (self.op, self.chip, self.constants), self.cores
        cycles = [each.max(axis=1, keepdims=True) for each in stages.token_cycles(*context, row)]
        scatter = stages.scatter_cycles(*context, row.keys / (VECTORS_PER_CORE * cores))
        scatter += self.constants["latency_cycles"] * row.busy
        barriers = cores * self.constants["sync_cycles"]
        return _gaps(edges), [*cycles, scatter.sum(axis=1, keepdims=True) + barriers]

    def _mean_rows(self, edges: Integers) -> Work:
        """The mean row between neighbouring edges, which count from each core's start."""
        at, rows = self.starts + edges, np.maximum(_gaps(edges), 1)
        return Work(*[_gaps(running.take(at)) / rows for running in self.sums])


def _gaps(edges: Integers) -> Integers:
    return edges[..., 1:] - edges[..., :-1]


def _total(values: Numbers) -> Numbers:
    return values.sum(axis=2, keepdims=True)


def _at_ends(values: Floats, steps: Integers) -> Numbers:
    """The mean over each lane's first and last step; 0 for a lane without steps."""
    done, has_steps = steps.cumsum(axis=2), steps > 0
    is_first, is_last = has_steps & (done == steps), has_steps & (done == done[:, :, -1:])
    return _total(values * is_first + values * is_last) / 2


def _work(phase: PhaseCosts, cores: int) -> list[CoreWork]:
    if phase.core_type == "AIV":
        runs = [Run(phase.steps, tuple(phase.cycles))] if phase.steps else []
        return [CoreWork(runs, cores * VECTORS_PER_CORE, phase.setup_cycles)]
    by_lane = np.array(phase.cycles)[:, 0, :cores].transpose(1, 2, 0)
    lanes = list(map(_runs, phase.steps[0].tolist(), by_lane.tolist()))
    if len(lanes) == 1:
        return [CoreWork(lanes[0], cores, phase.setup_cycles)]
    return [CoreWork(runs, len(list(same)), phase.setup_cycles) for runs, same in groupby(lanes)]


def _runs(steps: list[int], cycles: list[list[float]]) -> list[Run]:
    """A lane's stretches, with equal neighbours joined."""
    runs: list[Run] = []
    for count, each in zip(steps, map(tuple, cycles), strict=True):
        if count:
            earlier = runs.pop().steps if runs and runs[-1].cycles == each else 0
            runs.append(Run(earlier + count, each))
    return runs
