"""Every op of the table keeps the template contract and computes the right thing in tiles."""

import pytest

from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    make_template,
)
from support.vector_ops import op_fields
from tilefwk.kinds.vector.table import OPS


@pytest.mark.parametrize("name", OPS)
def test_a_small_op_computes_the_same_in_tiles(name):
    template = make_template(op_fields(name, (3, 5, 44), "bf16"))
    assert_computes_the_right_thing(template, count=1)


@pytest.mark.parametrize("name", OPS)
def test_a_large_op_keeps_the_contract(name):
    soc = ("910B4", "950PR_9579")[len(name) % 2]
    template = make_template(op_fields(name, (4, 1000, 2048), "fp16"), soc)
    assert_keeps_contract(template, count=1, batch_tolerance=0.05)
