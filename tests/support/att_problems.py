"""Kernels for the auto-tiler's tests."""

from dataclasses import dataclass

from hypothesis import strategies as st

from tilefwk.base.arithmetic import round_up
from tilefwk.base.hardware.chip import known_chips
from tilefwk.kinds.vector.att import Instruction, SolverProblem, Transfer

V1 = known_chips()["Ascend910B2"]
V2 = known_chips()["Ascend950PR_9589"]


@dataclass(frozen=True)
class Buffers:
    count: int
    element_bytes: int = 4

    def __call__(self, rows, cols):
        return self.count * rows * round_up(cols * self.element_bytes, 32)


def add(cols, rows=1, dtype="fp32", other=None, **fields):
    loads = (Transfer(dtype), other or Transfer(dtype))
    ub_use = Buffers(6, 4 if dtype == "fp32" else 2)
    work = (Instruction("Add", dtype),)
    return SolverProblem(rows, cols, loads, (Transfer(dtype),), work, ub_use, **fields)


def total(rows, cols, axis, **fields):
    store = Transfer("fp32", spans_rows=axis != "rows", spans_cols=axis != "cols")
    work = (Instruction("ReduceSum", "fp32"),)
    loads = (Transfer("fp32"),)
    return SolverProblem(rows, cols, loads, (store,), work, Buffers(3), reduced_axis=axis, **fields)


@st.composite
def problems(draw, longest=2**20):
    sizes = st.integers(1, 40) | st.integers(1, longest)
    rows, cols, batch = draw(sizes), draw(sizes), draw(st.sampled_from([1, 1, 3]))
    if axis := draw(st.sampled_from([None, None, "rows", "cols"])):
        return total(rows, cols, axis, batch=batch, may_spread=draw(st.booleans()))
    dtype = draw(st.sampled_from(["fp16", "fp32"]))
    other = Transfer(dtype, draw(st.booleans()), draw(st.booleans()))
    return add(cols, rows, dtype, other, batch=batch, transposed=draw(st.booleans()))
