"""Vector ops from profiler rows."""

import pytest

from support.reference import shared
from tilefwk import workload
from tilefwk.base.errors import InputError
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.kinds.vector import KIND


def read(op_type, inputs, outputs, form="ND"):
    slots = (tuple(Slot(shape, "fp32", form) for shape in side) for side in (inputs, outputs))
    return KIND.from_profile(ProfiledKernel(op_type, *slots))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "wanted"),
    [
        ("ReduceSum", [(32, 256, 169), (2,)], [(256,)], {"axis": (0, 2), "assumed": ()}),
        ("ReduceSumD", [(32, 32)], [(1, 32)], {"axis": (0,), "keep_dims": True, "assumed": ()}),
        ("LpNormV2", [(4096,)], [()], {"op": "LpNorm", "axis": (0,)}),
        ("SwiGlu", [(8, 6, 4)], [(8, 3, 4)], {"axis": (1,)}),
        ("ConcatD", [(4, 2, 8), (4, 3, 8)], [(4, 5, 8)], {"axis": (1,)}),
        ("Transpose", [(4, 5, 6), (3,)], [(5, 4, 6)], {"perm": (1, 0, 2), "inputs": ((4, 5, 6),)}),
        ("ApplyAdamW", [(9,)] * 3 + [()] * 7 + [(9,)], [(9,)] * 3, {"inputs": ((9,),) * 4}),
        ("SplitD", [(4, 12, 8)], [(4, 4, 8)] * 3, {"axis": (1,), "groups": 3}),
        ("GroupNormV2", [(2, 12, 5), (12,), (12,)], [(2, 12, 5), (2, 3), (2, 3)], {"groups": 3}),
        ("ApplyAdamWV2", [(9,)] * 4 + [(1,)], [], {"op": "ApplyAdamW"}),
        ("Add", [(9,), ()], [(9,)], {"inputs": ((9,), ()), "autofuse": False}),
    ],
)
def test_attributes_come_from_the_shapes(op_type, inputs, outputs, wanted):
    op = read(op_type, inputs, outputs)
    assert {name: getattr(op, name) for name in wanted} == wanted


def test_an_ambiguous_axis_is_stated_as_a_guess():
    assert "axes [1]" in read("ReduceSumD", [(32, 32)], [(32,)]).assumed[0]
    assert "last axis" in read("SoftmaxV2", [(8, 32)], [(8, 32)]).assumed[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("Add", [(8, 4), (4,)], [(8, 5)]), "which its inputs do not give"),
        (("ReduceSum", [(8, 4)], [(5,)]), "no reduction"),
        (("Transpose", [(8, 8), (2,)], [(8, 8)]), "which axes"),
        (("Cast", [(8,)], []), "does not give its output"),
        (("ReduceSum", [(2, 2, 16, 16)], [(2,)], "FRACTAL_NZ"), "FRACTAL_NZ"),
        (("FusedAscBackend", [(8,)], [(8,)]), "AutoFuse compiled it"),
        (("GatherV2", [(8, 4), (2,)], [(2, 4)]), "tensor values"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_reason(row, words):
    with pytest.raises(InputError, match=words):
        read(*row)


def test_another_kinds_row_is_passed_on():
    assert read("MatMulV2", [(8, 4), (4, 2)], [(8, 2)]) is None


def test_only_rows_without_a_regular_tiling_are_skipped_in_a_training_step():
    loaded = workload.load(shared("data/profiles/p01_llm_train_cann83_kernel_details.csv"), "910B4")
    vector_us = sum(op.count * op.measured_us for op in loaded.ops if op.kind == "vector")
    assert vector_us > 83_000  # of the 85,400 us on vector cores; MemSet has most of the rest
