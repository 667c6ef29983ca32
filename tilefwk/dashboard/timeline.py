"""The pipe timeline of a kernel's busiest core, at a size that a browser draws at once."""

from dataclasses import dataclass, replace

from tilefwk.kinds.registry import require_model
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.sim.engine import timeline
from tilefwk.sim.program import Phase, PhaseTime

_SLOTS = 400  # across the time axis; spans of one stage that start in one slot become one bar


@dataclass(frozen=True)
class Bar:
    pipe: str
    stage: str
    start_us: float
    busy_us: float
    steps: int


def busiest_timeline(plan: KernelPlan) -> list[Bar]:
    """A phase ends with its slowest core, so leaving the others out moves no bar."""
    program = require_model(plan.template).program(plan.launch, plan.template.constants)
    phases = map(_slowest_core_only, program.phases, plan.simulation.phases)
    slot_us = plan.simulation.time_us / _SLOTS
    bars: dict[tuple[str, str, int], Bar] = {}
    for span in timeline(program._replace(phases=tuple(phases))):
        key = (span.pipe, span.stage, int(span.start_us / slot_us))
        bar = bars.get(key) or Bar(span.pipe, span.stage, float(span.start_us), 0.0, 0)
        busy_us, steps = bar.busy_us + float(span.duration_us), bar.steps + int(span.steps)
        bars[key] = replace(bar, busy_us=busy_us, steps=steps)
    return list(bars.values())


def _slowest_core_only(phase: Phase, timed: PhaseTime) -> Phase:
    if not timed.core_us:
        return phase
    work_of_core = [work for work in phase.work for _ in range(work.cores)]
    slowest = work_of_core[timed.core_us.index(max(timed.core_us))]
    return phase._replace(work=[slowest._replace(cores=1)])
