"""Kernels for the auto-tiler's tests."""

from functools import cache

from hypothesis import strategies as st

from tilefwk.base.hardware.chip import known_chips
from tilefwk.kinds.vector.att import Instruction, SolverProblem, Transfer
from tilefwk.kinds.vector.buffers import Buffers, UbUse

V1 = known_chips()["Ascend910B2"]
V2 = known_chips()["Ascend950PR_9589"]


@cache
def tiles(count, bits=32):
    return UbUse((Buffers(bits, True, True, queues=0, temporaries=count),), scratch_bytes=0)


def add(cols, rows=1, dtype="fp32", other=None, **fields):
    loads = (Transfer(dtype), other or Transfer(dtype))
    ub_use = tiles(6, 32 if dtype == "fp32" else 16)
    work = (Instruction("Add", dtype),)
    return SolverProblem(rows, cols, loads, (Transfer(dtype),), work, ub_use, **fields)


def total(rows, cols, axis, **fields):
    store = Transfer("fp32", spans_rows=axis != "rows", spans_cols=axis != "cols")
    work = (Instruction("ReduceSum", "fp32"),)
    loads = (Transfer("fp32"),)
    return SolverProblem(rows, cols, loads, (store,), work, tiles(3), reduced_axis=axis, **fields)


@st.composite
def problems(draw, longest=2**20):
    sizes = st.integers(1, 40) | st.integers(1, longest)
    rows, cols, batch = draw(sizes), draw(sizes), draw(st.sampled_from([1, 1, 3]))
    if axis := draw(st.sampled_from([None, None, "rows", "cols"])):
        return total(rows, cols, axis, batch=batch, may_spread=draw(st.booleans()))
    dtype = draw(st.sampled_from(["fp16", "fp32"]))
    other = Transfer(dtype, draw(st.booleans()), draw(st.booleans()))
    return add(cols, rows, dtype, other, batch=batch, transposed=draw(st.booleans()))
