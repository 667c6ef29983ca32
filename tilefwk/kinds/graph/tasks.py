"""A kernel graph as one function that calls its kernels by hash, and the time of those blobs."""

from collections.abc import Mapping, Sequence

from tilefwk.base.errors import DamagedEntryError
from tilefwk.base.hardware import Chip
from tilefwk.cache.blobs import (
    CacheValue,
    CoreType,
    Task,
    call_program,
    callee_of,
    decode_function,
    encode_function,
)
from tilefwk.kinds.graph.dataflow import reachable, reversed_edges
from tilefwk.kinds.graph.kernels import KernelGraph
from tilefwk.sim.program import Simulation
from tilefwk.sim.scheduler import Demand, Schedule, schedule


def encode_graph(kernel_graph: KernelGraph, child_hashes: Sequence[str]) -> CacheValue:
    """`child_hashes` has one hash for each kernel. Equal hashes share a program."""
    programs = {each: index for index, each in enumerate(dict.fromkeys(child_hashes))}
    successors = reversed_edges(_without_implied(kernel_graph.dependencies))
    tasks = [
        Task(
            CoreType.AIV if kernel.kind == "vector" else CoreType.AIC, programs[each], tuple(after)
        )
        for kernel, each, after in zip(kernel_graph.kernels, child_hashes, successors, strict=True)
    ]
    return encode_function(tasks, list(map(call_program, programs)))


def schedule_graph(
    value: CacheValue, simulations_by_hash: Mapping[str, Simulation], chip: Chip
) -> Schedule:
    """Work out when each task of the stored graph runs, given its kernels' simulations."""
    function = decode_function(value)
    demands = []
    for program in function.programs:
        callee = callee_of(program)
        if callee is None or callee not in simulations_by_hash:
            raise DamagedEntryError(f"the task graph calls an unknown kernel ({callee})")
        demands.append(_demand(simulations_by_hash[callee], chip))
    return schedule(function, demands, chip)


def _without_implied(dependencies: Sequence[Sequence[int]]) -> list[list[int]]:
    """Drop each edge that a longer path implies."""
    ancestors = reachable(dependencies, range(len(dependencies)))
    direct = []
    for tasks in dependencies:
        implied = 0
        for task in tasks:
            implied |= ancestors[task]
        direct.append([task for task in tasks if not implied >> task & 1])
    return direct


def _demand(simulation: Simulation, chip: Chip) -> Demand:
    """A kernel holds, from launch to end, the most cores of each type that any phase uses."""
    cores = dict.fromkeys(("AIC", "AIV", "MIX"), 0)
    for phase in simulation.phases:
        cores[phase.core_type] = max(cores[phase.core_type], len(phase.core_us))
    return Demand(
        duration_us=simulation.time_us,
        memory_us=sum(phase.memory_us for phase in simulation.phases),
        cube_cores=max(cores["AIC"], cores["MIX"]),
        vector_cores=max(cores["AIV"], cores["MIX"] * chip.vector_cores_per_cube),
    )
