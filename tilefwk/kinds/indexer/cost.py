"""The kernel's three phases for many plans at once, timed in closed form or as a program."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Numbers, ceil_div
from tilefwk.base.hardware import Chip
from tilefwk.kinds.indexer import stages
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rows import MAX_CORES, RowSums
from tilefwk.kinds.indexer.stages import VECTORS_PER_CORE, Work
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us, l2_hit_share
from tilefwk.sim.pipeline import Stage, fill_cycles, period_cycles
from tilefwk.sim.program import CoreWork, Phase, Program, Run

STRETCHES = 4  # a core's rows are timed as this many stretches of equal, mean rows
CAST_ROWS = 64
CLEAR_STAGES = (Stage("zero", "MTE3"),)
CAST_STAGES = (Stage("load", "MTE2"), Stage("cast", "V"), Stage("store", "MTE3"))


@dataclass(frozen=True, eq=False)
class PhaseCosts:
    """Arrays are [plan, lane, stretch]. With one lane, all cores do the same."""

    name: str
    core_type: str
    stages: tuple[Stage, ...]
    steps: Integers
    cycles: list[Numbers]  # a step's, for each stage
    memory_us: float
    setup_cycles: float = 0.0
    hidden_cycles: Numbers = 0.0  # of the fill and drain; only the closed form needs telling


@dataclass(frozen=True, eq=False)
class Cost:
    """`cores` has an entry for each plan, and `starts` a row."""

    op: IndexerGradOp
    chip: Chip
    constants: Constants
    sums: RowSums
    cores: Integers
    starts: Integers

    def closed_form_us(self) -> Floats:
        time_us = self._launch_us()
        for phase in self._phases():
            period = period_cycles(phase.stages, phase.cycles)
            ramp = fill_cycles(phase.stages, phase.cycles) - period - phase.hidden_cycles
            cycles = ((phase.steps * period).sum(axis=2) + _at_ends(ramp, phase.steps)).max(axis=1)
            core_us = (cycles + phase.setup_cycles) / self.chip.clock_mhz
            time_us = time_us + contended_us(core_us, phase.memory_us, self.constants["overlap"])
        return time_us

    def program(self) -> Program:
        """Build the program of the first plan."""
        cores, overlap = int(self.cores[0]), self.constants["overlap"]
        phases = tuple(
            Phase(
                each.name, each.core_type, each.stages, _work(each, cores), each.memory_us, overlap
            )
            for each in self._phases()
        )
        return Program(self.chip.clock_mhz, float(self._launch_us()[0]), phases)

    def _launch_us(self) -> Floats:
        return self.constants["launch_us"] + self.constants["launch_us_per_core"] * self.cores

    def _phases(self) -> tuple[PhaseCosts, ...]:
        return self._clear(), self._tokens(), self._cast()

    def _vector_share(self, total: Numbers) -> Integers:
        share: Integers = ceil_div(total, VECTORS_PER_CORE * self.cores)
        return share.reshape(-1, 1, 1)

    def _accumulator_us(self, passes: float) -> float:
        """The memory time of `passes` times the fp32 accumulator's bytes."""
        size = 4 * self.op.key_rows * self.op.head_dim
        missed = 1 - float(l2_hit_share(self.chip, passes * size))
        return stages.memory_us(self.chip, self.constants, passes * size * missed, passes * size)

    def _clear(self) -> PhaseCosts:
        """Zero the accumulator, and the outputs of the leading rows that no core takes."""
        share = self._vector_share(self.op.key_rows) * 4 * self.op.head_dim
        share += self._vector_share(stages.zeroed_bytes(self.op, self.starts[:, 0]))
        cycles = [self.constants["latency_cycles"] + share / self.chip.ub_to_gm_bytes_per_cycle]
        steps = np.ones_like(share)
        return PhaseCosts("clear", "AIV", CLEAR_STAGES, steps, cycles, self._accumulator_us(1))

    def _cast(self) -> PhaseCosts:
        rows = self._vector_share(self.op.key_rows)
        steps = ceil_div(rows, CAST_ROWS)
        elements = rows / np.maximum(steps, 1) * self.op.head_dim
        cycles = [
            4 * elements / self.chip.gm_to_ub_bytes_per_cycle,
            elements * self.constants["element_cycles"],
            2 * elements / self.chip.ub_to_gm_bytes_per_cycle,
        ]
        setup = self.constants["sync_cycles"] + self.constants["latency_cycles"]
        memory_us = self._accumulator_us(1.5)
        return PhaseCosts("cast dk", "AIV", CAST_STAGES, steps, cycles, memory_us, setup)

    def _tokens(self) -> PhaseCosts:
        counts = np.diff(self.starts, axis=1, append=self.sums.count)
        steps, cycles = self._lockstep(counts) if self.op.deterministic else self._free(counts)
        memory_us = stages.token_memory_us(self.op, self.chip, self.constants, self.sums)
        pipeline, barrier = stages.token_stages(self.constants), self.constants["sync_cycles"]
        hidden = stages.hidden_cycles(self.constants, cycles, steps.sum(axis=2, keepdims=True))
        return PhaseCosts("tokens", "MIX", pipeline, steps, cycles, memory_us, barrier, hidden)

    def _free(self, counts: Integers) -> tuple[Integers, list[Numbers]]:
        """Each core goes at its own pace."""
        edges = counts[:, :, None] * np.arange(STRETCHES + 1) // STRETCHES
        row, context = self._mean_rows(edges), (self.op, self.chip, self.constants)
        scatter = stages.scatter_cycles(*context, row.keys / VECTORS_PER_CORE)
        scatter += self.constants["latency_cycles"] * row.busy
        return np.diff(edges), [*stages.token_cycles(*context, row), scatter]

    def _lockstep(self, counts: Integers) -> tuple[Integers, list[Numbers]]:
        """Every step waits for its heaviest row; then all scatter for one core after another."""
        marks = counts.max(axis=1, keepdims=True) * np.arange(STRETCHES) // STRETCHES
        edges = np.sort(np.concatenate([marks, counts], axis=1))[:, None, :]
        row = self._mean_rows(np.minimum(edges, counts[:, :, None]))
        context, cores = (self.op, self.chip, self.constants), self.cores.reshape(-1, 1, 1)
        cycles = [each.max(axis=1, keepdims=True) for each in stages.token_cycles(*context, row)]
        scatter = stages.scatter_cycles(*context, row.keys / (VECTORS_PER_CORE * cores))
        scatter += self.constants["latency_cycles"] * row.busy
        barriers = cores * self.constants["sync_cycles"]
        return np.diff(edges), [*cycles, scatter.sum(axis=1, keepdims=True) + barriers]

    def _mean_rows(self, edges: Integers) -> Work:
        """The mean row between neighbouring edges, which count from each core's start."""
        at, rows = self.starts[:, :, None] + edges, np.maximum(np.diff(edges), 1)
        running = (self.sums.busy, self.sums.keys, self.sums.tiles)
        return Work(*(np.diff(each[at]) / rows for each in running))


def _at_ends(values: Floats, steps: Integers) -> Numbers:
    """The mean over each lane's first and last step; 0 for a lane without steps."""
    done = steps.cumsum(axis=2)
    is_first, is_last = (steps > 0) & (done == steps), (steps > 0) & (done == done[:, :, -1:])
    return (values * is_first + values * is_last).sum(axis=2) / 2


def _work(phase: PhaseCosts, cores: int) -> list[CoreWork]:
    cycles = np.stack(phase.cycles, axis=-1)[0].tolist()
    lanes = [_runs(*lane) for lane in zip(phase.steps[0].tolist(), cycles, strict=True)]
    if len(lanes) == MAX_CORES:
        equal = groupby(lanes[:cores])
        return [CoreWork(runs, len(list(same)), phase.setup_cycles) for runs, same in equal]
    units = cores * VECTORS_PER_CORE if phase.core_type == "AIV" else cores
    return [CoreWork(lanes[0], units, phase.setup_cycles)]


def _runs(steps: list[int], cycles: list[list[float]]) -> list[Run]:
    """A lane's stretches, with equal neighbours joined."""
    stretches = ((count, tuple(each)) for count, each in zip(steps, cycles, strict=True) if count)
    joined = groupby(stretches, key=lambda stretch: stretch[1])
    return [Run(sum(count for count, _ in same), each) for each, same in joined]
