"""The event simulation: every stage of every step waits for its pipe, its input and a free slot.

Long runs of equal steps are folded: their ends are simulated, and the steps between, which are in
steady state, are charged one period each. The cost therefore never grows with the step count.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilefwk.sim.memory import contended_us, shared_memory_us
from tilefwk.sim.pipeline import Stage, period_cycles
from tilefwk.sim.program import CoreWork, Phase, PhaseTime, Program, Run, Simulation, Span

KEPT_STEPS = 6  # of a run; enough to fill and drain a double-buffered pipeline
_MOST_LENGTHS = _MOST_PERIODS = 64  # that are remembered of each pipeline
_SETUP, _NOTHING = -2, -1  # two made-up events, which follow the real ones in `ends`


class _CoreEvents(NamedTuple):
    """An event is one stage of one simulated step. They are numbered step by step."""

    cycles: list[float]
    ends: list[float]  # leaving out folded time
    folds: dict[int, tuple[Run, float]]  # by the step that follows: the whole run, cycles folded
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
            bars = list(_bars(phase.stages, _pipeline(phase.stages).run_core(work)))
            for core in range(first_core, first_core + work.cores):
                for stage, start, cycles, steps in bars:
                    at_us, for_us = start_us + start * us_per_cycle, cycles * us_per_cycle
                    yield Span(phase.core_type, core, stage.pipe, stage.name, at_us, for_us, steps)
            first_core += work.cores
        start_us += timed.time_us


def _time_phase(phase: Phase, clock_mhz: float) -> PhaseTime:
    core_us: list[float] = []
    slowest_us, slowest_runs = 0.0, phase.work[0].runs if phase.work else ()
    pipeline, timed_us = _pipeline(phase.stages), {}
    for work in phase.work:
        if (same := (work.setup_cycles, *work.runs)) not in timed_us:
            timed_us[same] = pipeline.run_core(work).total_cycles / clock_mhz
        core_us += [time_us := timed_us[same]] * work.cores
        if work.cores and time_us > slowest_us:
            slowest_us, slowest_runs = time_us, work.runs
    pipe_us = dict.fromkeys(pipeline.pipes, 0.0)
    for steps, cycles in slowest_runs:
        for pipe, own_cycles in zip(pipeline.pipes, cycles, strict=True):
            pipe_us[pipe] += float(steps * own_cycles / clock_mhz)
    if phase.shares_us:
        time_us = float(shared_memory_us(np.array(core_us), np.array(phase.shares_us)))
    else:
        time_us = float(contended_us(slowest_us, phase.memory_us, phase.overlap))
    return PhaseTime(
        phase.name, phase.core_type, time_us, float(phase.memory_us), tuple(core_us), pipe_us
    )


class _Pipeline:
    """Runs cores through one sequence of stages, in Python's own numbers, which add quickest."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.pipes = [stage.pipe for stage in stages]
        self._stages = [
            Stage(name, pipe, int(buffers), int(held_for), lag, float(handoff_cycles))
            for name, pipe, buffers, held_for, lag, handoff_cycles in stages
        ]
        self._waits = lru_cache(_MOST_LENGTHS)(self._list_waits)
        self._period_cycles = lru_cache(_MOST_PERIODS)(partial(period_cycles, self._stages))

    def run_core(self, work: CoreWork) -> _CoreEvents:
        events: list[float] = []
        folds, steps, folded_cycles = {}, 0, 0.0
        for run in work.runs:
            cycles, count = tuple(map(float, run.cycles)), int(run.steps)
            if count > KEPT_STEPS:
                fold_cycles = (count - KEPT_STEPS) * self._period_cycles(cycles)
                folds[steps + KEPT_STEPS // 2] = run, fold_cycles
                folded_cycles += fold_cycles
                count = KEPT_STEPS
            events += cycles * count
            steps += count
        ends = [*events, float(work.setup_cycles), -math.inf]  # each becomes its event's end
        waits, last_of_pipes = self._waits(steps)
        for event, handoff_cycles, on_pipe, on_input, on_slot in waits:
            start = ends[on_pipe]  # comparisons are several times quicker than `max` here
            if (ready := ends[on_input] + handoff_cycles) > start:
                start = ready
            if (ready := ends[on_slot]) > start:
                start = ready
            ends[event] += start
        total_cycles = max(map(ends.__getitem__, last_of_pipes)) + folded_cycles
        return _CoreEvents(events, ends, folds, total_cycles)

    def _list_waits(self, steps: int) -> tuple[list[tuple[int, float, int, int, int]], list[int]]:
        """List the events as they are issued, and the last one of each pipe.

        Each comes with its stage's handoff and the three events that it waits for: its pipe's
        previous one, the one that makes its input, and the one that frees its slot.
        """
        count, waits = len(self._stages), []
        last_of_pipe = dict.fromkeys(self.pipes, _SETUP)
        for turn in range(steps + max(stage.lag for stage in self._stages)):
            for index, (_, pipe, buffers, held_for, lag, handoff) in enumerate(self._stages):
                if not 0 <= (step := turn - lag) < steps:
                    continue
                event = step * count + index
                on_input = event - 1 if index else _NOTHING
                on_slot = (step - buffers) * count + min(index + held_for, count - 1)
                on_slot = on_slot if step >= buffers else _NOTHING
                waits.append((event, handoff, last_of_pipe[pipe], on_input, on_slot))
                last_of_pipe[pipe] = event
        return waits, list(last_of_pipe.values())


_pipeline = lru_cache(64)(_Pipeline)


def _bars(stages: Sequence[Stage], core: _CoreEvents) -> Iterator[tuple[Stage, float, float, int]]:
    """(stage, start, cycles, steps), with the folded time put back.

    A fold is drawn on each pipe just before that pipe's first stage in the turn where it occurs.
    """
    for pipe in dict.fromkeys(stage.pipe for stage in stages):
        own = [(index, stage) for index, stage in enumerate(stages) if stage.pipe == pipe]
        issued = sorted(
            (step + stage.lag, index, step)
            for index, stage in own
            for step in range(len(core.cycles) // len(stages))
        )
        pending, folded_cycles = dict(core.folds), 0.0
        for turn, index, step in issued:
            event = step * len(stages) + index
            cycles = core.cycles[event]
            start = core.ends[event] - cycles + folded_cycles
            if fold := pending.pop(turn - own[0][1].lag, None):
                run, fold_cycles = fold
                steps = int(run.steps) - KEPT_STEPS
                busy = [steps * float(run.cycles[position]) for position, _ in own]
                for (_, stage), end, length in zip(own, accumulate(busy), busy, strict=True):
                    if length:
                        yield stage, start + end - length, length, steps
                start, folded_cycles = start + fold_cycles, folded_cycles + fold_cycles
            if cycles:
                yield stages[index], start, cycles, 1
