from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefwk.sim.engine import simulate, timeline
from tilefwk.sim.pipeline import Stage, pipelined_cycles
from tilefwk.sim.program import CoreWork, Phase, Program, Run

DOUBLE = (Stage("load", "MTE2"), Stage("compute", "VEC"), Stage("store", "MTE3"))
SINGLE = (Stage("load", "MTE2", buffers=1, held_for=2), *DOUBLE[1:])
ATTENTION = (
    Stage("C1", "cube"),
    Stage("V1", "vector", handoff_cycles=30),
    Stage("C2", "cube", lag=1, handoff_cycles=30),
    Stage("V2", "vector", lag=1, handoff_cycles=30),
)


def program(stages, runs, memory_us=0.0, cores=1):
    phase = Phase("main", "AIV", stages, [CoreWork(runs, cores)], memory_us, overlap=4)
    return Program(clock_mhz=1.0, launch_us=0.0, phases=(phase,))


def time_us(stages, runs, **more):
    return simulate(program(stages, runs, **more)).time_us


def test_double_buffering_costs_the_slowest_stage_a_step():
    assert time_us(DOUBLE, [Run(1000, (30, 50, 20))]) == 1000 * 50 + 30 + 20


def test_a_single_buffer_costs_every_stage_every_step():
    assert time_us(SINGLE, [Run(1000, (30, 50, 20))]) == 1000 * 100


def test_shared_memory_bounds_the_kernel_and_is_named():
    simulation = simulate(program(DOUBLE, [Run(10, (30, 50, 20))], memory_us=5000.0, cores=8))
    assert simulation.time_us == pytest.approx(5000, rel=0.01)
    assert simulation.time_us > 5000
    assert simulation.bottleneck == "memory"
    assert len(simulation.phases[0].core_us) == 8


@st.composite
def pipelines(draw):
    stages = draw(st.sampled_from([DOUBLE, SINGLE, ATTENTION]))
    cycles = st.tuples(*[st.integers(1, 1000)] * len(stages))
    return stages, draw(
        st.lists(st.builds(Run, st.integers(1, 60), cycles), min_size=1, max_size=4)
    )


@given(pipelines())
def test_folding_matches_the_unfolded_simulation(pipeline):
    stages, runs = pipeline
    unfolded = [Run(1, run.cycles) for run in runs for _ in range(run.steps)]
    assert time_us(stages, runs) == pytest.approx(time_us(stages, unfolded), rel=0.03)


@given(pipelines())
def test_the_closed_form_matches_the_events_on_long_runs(pipeline):
    stages, runs = pipeline
    batched = pipelined_cycles(stages, [np.array([each]) for each in runs[0].cycles], 500)
    assert batched[0] == pytest.approx(time_us(stages, [Run(500, runs[0].cycles)]), rel=0.01)


@given(pipelines())
def test_the_timeline_holds_all_work_and_no_pipe_does_two_things_at_once(pipeline):
    stages, runs = pipeline
    lanes = defaultdict(list)
    for span in timeline(program(stages, runs)):
        lanes[span.pipe].append(span)
    simulation = simulate(program(stages, runs))
    for pipe, spans in lanes.items():
        spans.sort(key=lambda span: span.start_us)
        assert sum(span.duration_us for span in spans) == pytest.approx(
            simulation.phases[0].pipe_us[pipe]
        )
        assert all(a.start_us + a.duration_us <= b.start_us + 1e-6 for a, b in pairwise(spans))
        assert spans[-1].start_us + spans[-1].duration_us <= simulation.time_us + 1e-6
