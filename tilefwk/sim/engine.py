"""The event simulation: every stage of every step waits for its pipe, its input and a free slot.

Long runs of equal steps are folded: their ends are simulated, and the steps between, which are in
steady state, are charged one period each. The cost therefore never grows with the step count.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilefwk.sim.memory import contended_us, shared_memory_us
from tilefwk.sim.pipeline import Stage, period_cycles
from tilefwk.sim.program import CoreWork, Phase, PhaseTime, Program, Run, Simulation, Span

KEPT_STEPS = 6  # of a run; enough to fill and drain a double-buffered pipeline


@dataclass(frozen=True)
class _CoreEvents:
    steps: list[tuple[float, ...]]  # the cycles of each simulated step
    ends: list[list[float]]  # [stage][step], leaving out folded time
    folds: dict[int, tuple[Run, float]]  # by the step that follows: the folded run, its cycles
    total_cycles: float


def simulate(program: Program) -> Simulation:
    phases = tuple(_time_phase(phase, program.clock_mhz) for phase in program.phases)
    time_us = program.launch_us + sum(phase.time_us for phase in phases)
    return Simulation(float(time_us), float(program.launch_us), phases)


def timeline(program: Program) -> Iterator[Span]:
    """The spans of every core and pipe, stretched by each phase's memory contention."""
    start_us = program.launch_us
    for phase, timed in zip(program.phases, simulate(program).phases, strict=True):
        slowest_cycles = max(timed.core_us, default=0.0) * program.clock_mhz
        us_per_cycle = timed.time_us / slowest_cycles if slowest_cycles else 0.0
        first_core = 0
        for work in phase.work:
            bars = list(_bars(phase.stages, _run_core(phase.stages, work)))
            for core in range(first_core, first_core + work.cores):
                for stage, start, cycles, steps in bars:
                    at_us, for_us = start_us + start * us_per_cycle, cycles * us_per_cycle
                    yield Span(phase.core_type, core, stage.pipe, stage.name, at_us, for_us, steps)
            first_core += work.cores
        start_us += timed.time_us


def _time_phase(phase: Phase, clock_mhz: float) -> PhaseTime:
    core_us: list[float] = []
    slowest_us, slowest_runs = 0.0, phase.work[0].runs if phase.work else ()
    for work in phase.work:
        time_us = _run_core(phase.stages, work).total_cycles / clock_mhz
        core_us += [time_us] * work.cores
        if work.cores and time_us > slowest_us:
            slowest_us, slowest_runs = time_us, work.runs
    pipe_us = dict.fromkeys((stage.pipe for stage in phase.stages), 0.0)
    for run in slowest_runs:
        for stage, cycles in zip(phase.stages, run.cycles, strict=True):
            pipe_us[stage.pipe] += float(run.steps * cycles / clock_mhz)
    if phase.shares_us:
        time_us = float(shared_memory_us(np.array(core_us), np.array(phase.shares_us)))
    else:
        time_us = float(contended_us(slowest_us, phase.memory_us, phase.overlap))
    return PhaseTime(
        phase.name, phase.core_type, time_us, float(phase.memory_us), tuple(core_us), pipe_us
    )


def _fold(
    stages: Sequence[Stage], runs: Sequence[Run]
) -> tuple[list[tuple[float, ...]], dict[int, tuple[Run, float]]]:
    steps: list[tuple[float, ...]] = []
    folds = {}
    for run in runs:
        cycles = tuple(map(float, run.cycles))
        folded = int(run.steps) - KEPT_STEPS
        if folded > 0:
            folded_cycles = folded * float(period_cycles(stages, cycles))
            folds[len(steps) + KEPT_STEPS // 2] = (Run(folded, cycles), folded_cycles)
        steps += [cycles] * min(int(run.steps), KEPT_STEPS)
    return steps, folds


def _run_core(stages: Sequence[Stage], work: CoreWork) -> _CoreEvents:
    steps, folds = _fold(stages, work.runs)
    count, last = len(steps), len(stages) - 1
    ends = [[0.0] * count for _ in stages]
    pipe_free = dict.fromkeys((stage.pipe for stage in stages), float(work.setup_cycles))
    rules = [
        (
            index,
            stage.pipe,
            stage.lag,
            stage.handoff_cycles,
            int(stage.buffers),
            ends[index],
            ends[index - 1],
            ends[min(index + int(stage.held_for), last)],
        )
        for index, stage in enumerate(stages)
    ]
    for turn in range(count + max(stage.lag for stage in stages)):
        for index, pipe, lag, handoff_cycles, buffers, own_ends, input_ends, slot_freed in rules:
            step = turn - lag
            if not 0 <= step < count:
                continue
            start = pipe_free[pipe]  # comparisons are several times quicker than `max` here
            if index and (ready := input_ends[step] + handoff_cycles) > start:
                start = ready
            if step >= buffers and (ready := slot_freed[step - buffers]) > start:
                start = ready
            pipe_free[pipe] = own_ends[step] = start + steps[step][index]
    total_cycles = max(pipe_free.values()) + sum(cycles for _, cycles in folds.values())
    return _CoreEvents(steps, ends, folds, total_cycles)


def _bars(stages: Sequence[Stage], core: _CoreEvents) -> Iterator[tuple[Stage, float, float, int]]:
    """(stage, start, cycles, steps), with the folded time put back.

    A fold is drawn on each pipe just before that pipe's first stage in the turn where it occurs.
    """
    for pipe in dict.fromkeys(stage.pipe for stage in stages):
        own = [(index, stage) for index, stage in enumerate(stages) if stage.pipe == pipe]
        issued = sorted(
            (step + stage.lag, index, step)
            for index, stage in own
            for step in range(len(core.steps))
        )
        pending, folded_cycles = dict(core.folds), 0.0
        for turn, index, step in issued:
            cycles = core.steps[step][index]
            start = core.ends[index][step] - cycles + folded_cycles
            if fold := pending.pop(turn - own[0][1].lag, None):
                run, fold_cycles = fold
                busy = [run.steps * run.cycles[position] for position, _ in own]
                for (_, stage), end, length in zip(own, accumulate(busy), busy, strict=True):
                    if length:
                        yield stage, start + end - length, length, run.steps
                start, folded_cycles = start + fold_cycles, folded_cycles + fold_cycles
            if cycles:
                yield stages[index], start, cycles, 1
