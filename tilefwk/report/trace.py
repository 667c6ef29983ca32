"""Simulated kernels as a Chrome trace: a process for each core, and a thread for each pipe."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_TRACE_EVENTS
from tilefwk.kinds.registry import require_model
from tilefwk.report.listing import Listed
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.sim.engine import timeline
from tilefwk.sim.program import Span

_KERNELS = "kernels"  # the process above the cores; kernels that overlap take a thread each
_NS_PER_US = 1000
_FIRST_THREAD = 10_000  # above every pid: viewers take a thread with tid = pid for the process


@dataclass(frozen=True)
class _Slot:
    """When a kernel runs. In a graph, that can be longer than it takes alone."""

    name: str
    plan: KernelPlan
    start_us: float
    end_us: float


def chrome_trace(listed: Sequence[Listed], most_events: int = MAX_TRACE_EVENTS) -> dict[str, Any]:
    """One launch of each op, one after the other. Past `most_events`, bars are merged."""
    slots = sorted(_slots(listed), key=lambda slot: slot.start_us)
    if not slots:
        raise InputError("there is nothing to trace", "only simulated kernels have a timeline")
    bars_per_lane = (most_events - len(slots)) // max(sum(map(_lane_count, slots)), 1)
    if bars_per_lane < 1:
        problem = f"{len(slots):,} kernels do not fit a trace of {most_events:,} events"
        raise InputError(problem, "choose one with --kernel", "--trace")
    trace = _Trace()
    for slot in slots:
        (row,) = trace.reserve(_KERNELS, 1, slot)
        details = {"tiling": slot.plan.tiling, "launch_us": slot.plan.simulation.launch_us}
        trace.add(_KERNELS, f"kernel {row}", slot.name, slot.start_us, slot.end_us, details)
        _add_cores(trace, slot, bars_per_lane)
    return {"traceEvents": trace.events, "otherData": {"timing": "simulated"}}


def _slots(listed: Sequence[Listed]) -> Iterator[_Slot]:
    now_us = 0.0
    for each in listed:
        tasks = each.plan.tasks
        for named, (plan, start_us, end_us) in zip(each.children or [each], tasks, strict=False):
            yield _Slot(named.op.label, plan, now_us + start_us, now_us + end_us)
        now_us += max((end_us for _, _, end_us in tasks), default=0.0)


def _lane_count(slot: _Slot) -> int:
    return sum(len(phase.core_us) * len(phase.pipe_us) for phase in slot.plan.simulation.phases)


def _add_cores(trace: "_Trace", slot: _Slot, bars_per_lane: int) -> None:
    plan, widths = slot.plan, defaultdict[str, int](int)
    for phase in plan.simulation.phases:
        widths[phase.core_type] = max(widths[phase.core_type], len(phase.core_us))
    cores = {core_type: trace.reserve(core_type, n, slot) for core_type, n in widths.items()}
    lanes = defaultdict[tuple[str, str], list[Span]](list)
    for span in timeline(
        require_model(plan.template).program(plan.launch, plan.template.constants)
    ):
        lane = lanes[f"{span.core_type} core {cores[span.core_type][span.core]}", span.pipe]
        lane.append(span if len(lane) < bars_per_lane else _merged(lane.pop(), span))
    stretch = (slot.end_us - slot.start_us) / plan.simulation.time_us
    for (core, pipe), spans in lanes.items():
        for span in spans:
            start_us = slot.start_us + stretch * span.start_us
            end_us = min(start_us + stretch * span.duration_us, slot.end_us)
            trace.add(core, pipe, span.stage, start_us, end_us, {"steps": span.steps})


def _merged(earlier: Span, later: Span) -> Span:
    return earlier._replace(
        stage="the rest, gaps included",
        duration_us=later.start_us + later.duration_us - earlier.start_us,
        steps=earlier.steps + later.steps,
    )


class _Trace:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._processes: dict[str, int] = {}
        self._threads: dict[tuple[str, str], int] = {}
        self._lane_end_ns: dict[int, int] = {}
        self._free_from_us: dict[tuple[str, int], float] = {}

    def reserve(self, pool: str, wanted: int, slot: _Slot) -> list[int]:
        """The lowest-numbered cores that are free for this slot. Slots come in order of start."""
        free = (n for n in count() if self._free_from_us.get((pool, n), 0.0) <= slot.start_us)
        taken = list(islice(free, wanted))
        self._free_from_us |= {(pool, number): slot.end_us for number in taken}
        return taken

    def add(
        self, process: str, thread: str, name: str, start_us: float, end_us: float, details: object
    ) -> None:
        """Perfetto counts nanoseconds, and drops a bar that overlaps another on its lane."""
        lane = self._lane(process, thread)
        start_ns = max(round(start_us * _NS_PER_US), self._lane_end_ns.get(lane["tid"], 0))
        self._lane_end_ns[lane["tid"]] = end_ns = max(round(end_us * _NS_PER_US), start_ns)
        times = {"ts": start_ns / _NS_PER_US, "dur": (end_ns - start_ns) / _NS_PER_US}
        self.events.append({"ph": "X", "name": name, **lane, **times, "args": details})

    def _lane(self, process: str, thread: str) -> dict[str, int]:
        if process not in self._processes:
            pid = self._processes[process] = len(self._processes) + 1
            self._describe("process_name", {"pid": pid, "tid": 0}, name=process)
            self._describe("process_sort_index", {"pid": pid, "tid": 0}, sort_index=pid)
        is_new = (process, thread) not in self._threads
        tid = self._threads.setdefault((process, thread), _FIRST_THREAD + len(self._threads))
        lane = {"pid": self._processes[process], "tid": tid}
        if is_new:
            self._describe("thread_name", lane, name=thread)
        return lane

    def _describe(self, what: str, lane: dict[str, int], **details: object) -> None:
        self.events.append({"ph": "M", "name": what, **lane, "ts": 0, "args": details})
