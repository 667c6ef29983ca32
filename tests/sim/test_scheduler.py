import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.task_graphs import task_graphs
from tilefwk.base.hardware import find_chip
from tilefwk.cache.blobs import CoreType, Task, decode_function, encode_function
from tilefwk.sim.scheduler import Demand, schedule

CHIP = find_chip("910B2")  # 24 cube and 48 vector cores
AIV, AIC = CoreType.AIV, CoreType.AIC


def run(tasks, demands):
    return schedule(decode_function(encode_function(tasks, [b""] * len(demands))), demands, CHIP)


@pytest.mark.parametrize(("cores", "makespan_us"), [(24, 10), (25, 20), (500, 20)])
def test_tasks_overlap_only_if_their_cores_are_free(cores, makespan_us):
    assert run([Task(AIV, 0)] * 2, [Demand(10, 0, 0, cores)]).makespan_us == makespan_us


def test_cube_and_vector_tasks_overlap_unless_one_needs_both():
    tasks, vector = [Task(AIC, 0), Task(AIV, 1)], Demand(4, vector_cores=48)
    assert run(tasks, [Demand(10, 0, 24, 0), vector]).start_us == (0, 0)
    assert run(tasks, [Demand(10, 0, 24, 48), vector]).start_us == (0, 10)


def test_overlapping_tasks_share_the_memory_system():
    tasks = [Task(AIC, 0), Task(AIV, 1)]
    assert run(tasks, [Demand(10, 9, 24, 0), Demand(10, 8, 0, 48)]).makespan_us == pytest.approx(17)
    assert run(tasks, [Demand(10, 2, 24, 0), Demand(10, 8, 0, 48)]).makespan_us == pytest.approx(10)


def test_a_hub_behind_a_virtual_node_takes_no_time():
    tasks = [Task(AIV, 0, tuple(range(1, 11))), Task(CoreType.HUB, 0, (11,))] + [Task(AIV, 0)] * 10
    result = run(tasks, [Demand(3, vector_cores=1)])
    assert (result.start_us[1], result.end_us[1], result.start_us[11]) == (3, 3, 3)
    assert result.makespan_us == 6


@given(task_graphs(), st.randoms(use_true_random=False))
def test_schedules_keep_edges_cores_and_bounds(tasks, random):
    demands = []
    for task in tasks:
        duration_us = random.randint(0, 50)
        cube = random.randint(1, 24) if task.core_type is AIC else 0
        memory_us = random.randint(0, duration_us)
        demands.append(Demand(duration_us, memory_us, cube, random.randint(0, 48)))
    result = run(tasks, demands)
    start, end = result.start_us, result.end_us
    for index, task in enumerate(tasks):
        assert end[index] - start[index] >= demands[index].duration_us - 1e-9
        assert all(start[successor] >= end[index] for successor in task.successors)
        running = [each for i, each in enumerate(demands) if start[i] <= start[index] < end[i]]
        assert sum(each.cube_cores for each in running) <= CHIP.cube_cores
        assert sum(each.vector_cores for each in running) <= CHIP.vector_cores
    assert result.makespan_us == max(end)
    assert sum(each.memory_us for each in demands) - 1e-9 <= result.makespan_us
    assert result.makespan_us <= sum(each.duration_us for each in demands) + 1e-9
