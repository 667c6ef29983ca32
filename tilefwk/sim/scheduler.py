"""Runs a function's tasks on simulated cube and vector cores, by the ready counts in its blobs.

A task starts once all the cores that it needs are free, and holds them to its end. Tasks that
run side by side share the memory system: when together they ask for more than it can give, all
of them slow down alike. So the makespan lies between the summed memory time and the serial time.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tilefwk.base.hardware import Chip
from tilefwk.cache.blobs import CoreType, Function


@dataclass(frozen=True)
class Demand:
    """What one program takes when it has the chip to itself."""

    duration_us: float
    memory_us: float = 0.0  # the part of that time for which its traffic fills the memory system
    cube_cores: int = 0  # more cores than the chip has run in waves, and so take all of it
    vector_cores: int = 0

    @property
    def work_us(self) -> float:
        return max(self.duration_us, self.memory_us)

    @property
    def memory_share(self) -> float:
        return self.memory_us / self.work_us if self.memory_us else 0.0


@dataclass(frozen=True)
class Schedule:
    makespan_us: float
    start_us: tuple[float, ...]  # by task
    end_us: tuple[float, ...]


def schedule(function: Function, demands: Sequence[Demand], chip: Chip) -> Schedule:
    """`demands` has one entry for each of the function's programs."""
    queues = _ReadyQueues(function)
    demand_of = [demands[task.program] for task in function.tasks]
    cube = [min(demand.cube_cores, chip.cube_cores) for demand in demand_of]
    vector = [min(demand.vector_cores, chip.vector_cores) for demand in demand_of]
    free_cube, free_vector, now_us = chip.cube_cores, chip.vector_cores, 0.0
    start_us, end_us = [0.0] * len(demand_of), [0.0] * len(demand_of)
    left_us: dict[int, float] = {}  # by running task, at full speed
    while True:
        for queue in queues.by_type.values():
            while queue and cube[queue[0]] <= free_cube and vector[queue[0]] <= free_vector:
                task = queue.popleft()
                free_cube, free_vector = free_cube - cube[task], free_vector - vector[task]
                start_us[task], left_us[task] = now_us, demand_of[task].work_us
        if not left_us:
            return Schedule(now_us, tuple(start_us), tuple(end_us))
        step_us = min(left_us.values())
        now_us += step_us * max(1.0, sum(demand_of[task].memory_share for task in left_us))
        for task in list(left_us):
            left_us[task] -= step_us
            if left_us[task] <= 0:
                del left_us[task]
                free_cube, free_vector = free_cube + cube[task], free_vector + vector[task]
                end_us[task] = now_us
                for hub in queues.finish(task):
                    start_us[hub] = end_us[hub] = now_us


class _ReadyQueues:
    """A working copy of the ready counts, and a first-in, first-out queue for each core type."""

    def __init__(self, function: Function) -> None:
        self._stored_counts = function.ready_counts
        self._counts = list(function.ready_counts)
        self._nodes = function.tasks + function.virtual_nodes
        self._task_count = len(function.tasks)
        self.by_type: dict[CoreType, deque[int]] = {
            kind: deque() for kind in (CoreType.AIC, CoreType.AIV, CoreType.AICPU)
        }
        for task in function.ready:
            self.by_type[self._nodes[task].core_type].append(task)

    def finish(self, task: int) -> list[int]:
        """Queue what waited only for this task. Returns the hubs that thereby end at once."""
        ended = [task]
        for node in ended:
            # A virtual node stands for all the tasks that it waited for.
            weight = 1 if node < self._task_count else -self._stored_counts[node]
            for successor in self._nodes[node].successors:
                self._counts[successor] += weight
                if self._counts[successor] == 0:
                    self.by_type.get(self._nodes[successor].core_type, ended).append(successor)
        return [node for node in ended[1:] if node < self._task_count]
