"""What the vendor's model charges the vector pipe for one tile."""

from collections import Counter
from functools import lru_cache

from tilefwk.base.arithmetic import Numbers, ceil_div
from tilefwk.base.dtypes import dtype_bits
from tilefwk.kinds.vector.att.figures import issued_cycles, linear_cycles
from tilefwk.kinds.vector.att.problem import Instruction, SolverProblem, Transfer

_REGISTER_BITS = 2048
_BLOCK_BITS = 256
_V2_FUNCTION_CYCLES = 20
_MAX_REPEATS = 255


class VectorWork:
    """The instructions that span the same axes. On V2 they are one fused function."""

    def __init__(self, spans_rows: bool, spans_cols: bool) -> None:
        self.spans_rows, self.spans_cols = spans_rows, spans_cols
        self.fixed = self.per_element = self.per_row = 0.0
        self.latency = 0
        self.issues: Counter[int] = Counter()  # by elements in a register
        self.sum_issues: Counter[int] = Counter()

    def cycles(self, tile_rows: Numbers, tile_cols: Numbers) -> Numbers:
        elements = (tile_rows if self.spans_rows else 1) * (tile_cols if self.spans_cols else 1)
        total = self.fixed + self.per_element * elements + self.per_row * tile_rows
        if self.latency:
            total += _V2_FUNCTION_CYCLES + self.latency
        for lanes, issue in self.issues.items():
            total += issue * ceil_div(elements, lanes)
        for lanes, issue in self.sum_issues.items():
            registers = ceil_div(elements, lanes)
            second_level = (registers > lanes) * ceil_div(registers, lanes)
            total += issue * (registers + (registers > 1) + second_level)
        return total


def vector_work(problem: SolverProblem, v2: bool) -> list[VectorWork]:
    broadcasts = [
        load
        for load in problem.loads
        if (problem.rows > 1 and not load.spans_rows) or (problem.cols > 1 and not load.spans_cols)
    ]
    return _grouped(problem.instructions, tuple(broadcasts), v2)


@lru_cache(maxsize=4096)  # ops of one type and dtype differ only in sizes
def _grouped(
    instructions: tuple[Instruction, ...], broadcasts: tuple[Transfer, ...], v2: bool
) -> list[VectorWork]:
    groups: dict[tuple[bool, bool], VectorWork] = {}

    def group(*spans: bool) -> VectorWork:
        return groups.setdefault((spans[0], spans[1]), VectorWork(spans[0], spans[1]))

    for instruction in instructions:
        work = group(instruction.spans_rows, instruction.spans_cols)
        issued = issued_cycles(instruction.name, instruction.dtype) if v2 else []
        for latency, issue in issued:
            work.latency = max(work.latency, latency)
            counter = work.sum_issues if instruction.name == "ReduceSum" else work.issues
            counter[_REGISTER_BITS // dtype_bits(instruction.dtype)] += issue
        if not issued:
            slope, fixed = linear_cycles(instruction.name, instruction.dtype, instruction.to_dtype)
            work.per_element += slope
            work.fixed += fixed
    for load in broadcasts:
        _add_broadcast(group(True, True), load)
    return list(groups.values())


def _add_broadcast(work: VectorWork, load: Transfer) -> None:
    if not (load.spans_rows or load.spans_cols):
        slope, fixed = linear_cycles("Duplicate", load.dtype)
        work.per_element += slope
        work.fixed += fixed
        return
    bits = dtype_bits(load.dtype)
    slope, fixed = linear_cycles("Copy", load.dtype)
    work.per_row += slope * _REGISTER_BITS / bits + fixed / _MAX_REPEATS
    if load.spans_rows:
        slope, fixed = linear_cycles("Brcb", load.dtype)
        work.per_row += slope * _BLOCK_BITS / bits + fixed / (_MAX_REPEATS - (bits < 32))
