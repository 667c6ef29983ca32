"""Costs that depend on where a kernel runs, and on who wrote it."""

import pytest

from support.template_contract import make_template
from support.vector_ops import op_fields
from tilefwk.kinds.profiled import ProfiledKernel, Slot
from tilefwk.kinds.vector import KIND


def time_us(fields):
    template = make_template(fields, "910B2")
    return template.simulate(template.launch(template.default_tiling())).time_us


def test_writing_back_costs_only_what_would_have_stayed_in_l2():
    def slowdown(elements):
        fields = op_fields("TensorMove", [elements])
        return time_us(fields | {"write_back": True}) / time_us(fields)

    assert slowdown(2**23) > 1.7
    assert slowdown(2**31) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("shape", "write_back"), [((4096,), True), ((64, 64), False)])
def test_a_profiled_kernel_on_flat_tensors_writes_back(shape, write_back):
    slots = (Slot(shape, "fp32"),)
    assert KIND.from_profile(ProfiledKernel("Abs", slots, slots)).write_back is write_back


def test_a_stock_reduction_takes_longer_to_start():
    fields = op_fields("ReduceSum", [4096])
    assert time_us(fields | {"autofuse": False}) > time_us(fields) + 1
