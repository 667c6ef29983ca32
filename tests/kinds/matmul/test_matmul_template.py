from dataclasses import replace
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    legal_tilings,
    make_template,
)
from tilefwk.base.errors import InputError
from tilefwk.kinds.matmul.template import GroupedTemplate
from tilefwk.kinds.matmul.tiling_data import WORDS, TilingData
from tilefwk.kinds.matmul.v3.template import BankTemplate, OwnKernelTemplate
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.space import as_candidates, as_tiling

SOCS = st.sampled_from(["910B2", "910B4", "950PR_9579"])
DTYPES = ["fp16", "bf16", "fp32", "int8", "int4", ["bf16", "int8"], ["int8", "int4"]]
quick = settings(max_examples=60, deadline=None, derandomize=True)


def matmul(soc="910B2", **fields):
    """A kernel of the user's own; test_matmul_v3_*.py have the stock MatMulV3."""
    return make_template({"kind": "matmul", "dtype": "bf16", "operator": "own", **fields}, soc)


def time_us(template, **pin):
    return template.simulate(template.launch(pinned_tiling(template, pin))).time_us


@st.composite
def ops(draw, longest, deepest):
    length = st.integers(0, longest) | st.sampled_from([1, 16, longest])
    fields = {
        "dtype": draw(st.sampled_from(DTYPES)),
        "n": draw(length),
        "k": draw(st.integers(0, deepest) | st.just(deepest)),
        "trans_b": draw(st.booleans()),
        "bias": draw(st.booleans()),
        "weight_format": draw(st.sampled_from(["ND", "FRACTAL_NZ"])),
        "l2": draw(st.sampled_from(["cold", "warm"])),
    }
    if draw(st.integers(0, 3)) == 0:
        return fields | {"group_tokens": draw(st.lists(length, min_size=1, max_size=5))}
    return fields | {
        "m": draw(length),
        "batch": draw(st.sampled_from([1, 1, 3, 2, 0])),
        "shared": draw(st.sampled_from(["none", "a", "b"])),
        "trans_a": draw(st.booleans()),
    }


@quick
@given(ops(20_000, 20_000), SOCS)
def test_any_op_keeps_the_template_contract(fields, soc):
    assert_keeps_contract(matmul(soc, **fields), batch_tolerance=0.02)


@quick
@given(ops(70, 600), SOCS)
def test_tiled_execution_equals_the_whole_product(fields, soc):
    assert_computes_the_right_thing(matmul(soc, **fields))


@quick
@given(ops(20_000, 20_000), SOCS)
def test_the_grid_holds_the_default_and_can_be_enumerated(fields, soc):
    template = matmul(soc, **fields)
    pairs = zip(template.default_tiling(), template.parameters, strict=True)
    assert all(value in parameter.values for value, parameter in pairs)
    assert prod(len(parameter.values) for parameter in template.parameters) <= 10**6


@quick
@given(ops(20_000, 20_000), ops(20_000, 20_000), SOCS)
def test_a_neighbour_of_the_same_family_adapts_to_a_legal_tiling(fields, other, soc):
    neighbour = matmul(soc, **fields)
    template = matmul(soc, **fields | {"n": other["n"], "k": other["k"]})
    for tiling in legal_tilings(neighbour, 2):
        assert template.violations(template.adapt(neighbour.describe(tiling))) == []


@quick
@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 64), min_size=11, max_size=11))
def test_checks_bear_any_integers(values):
    template = matmul(m=512, n=512, k=512)
    (legal,) = template.legal(as_candidates([values]))
    assert legal == (template.violations(tuple(values)) == [])
    assert not legal or min(values) >= 1


@quick
@given(
    st.integers(0, len(TilingData._fields) - 1),
    st.integers(-(2**31), 2**31 - 1) | st.integers(0, 300),
)
def test_a_changed_word_is_a_fault_or_another_correct_plan(position, word):
    template = matmul(m=70, n=40, k=600)
    launch = template.launch(pinned_tiling(template, {"base_m": 32, "split_k": 2, "l2_passes": 2}))
    words = list(TilingData.from_bytes(launch.tiling_data))
    words[position] = word
    changed = replace(launch, tiling_data=WORDS.pack(*words))
    if not template.faults(changed):
        inputs = template.sample_inputs(np.random.default_rng(0))
        np.testing.assert_allclose(
            template.run_tiled(changed, inputs), template.run_untiled(inputs)
        )


@pytest.mark.parametrize(
    "damage",
    [
        {"l2MTileCnt": 1},
        {"l2NTileBlock": 1},
        {"singleCoreM": 16},
        {"singleCoreN": 48},
        {"K": 599},
        {"groupNum": 1},
    ],
)
def test_a_damaged_plan_fails_its_check_and_its_execution(damage):
    template = matmul(m=70, n=90, k=600, batch=2)
    launch = template.launch(pinned_tiling(template, {"base_m": 32, "base_n": 32, "l2_passes": 2}))
    data = TilingData.from_bytes(launch.tiling_data)._replace(**damage)
    damaged = replace(launch, tiling_data=data.to_bytes())
    inputs = template.sample_inputs(np.random.default_rng(0))
    assert "doing the work once" in template.faults(damaged)[0]
    assert not np.allclose(template.run_tiled(damaged, inputs), template.run_untiled(inputs))


def test_another_routing_of_tokens_is_a_damaged_plan():
    template, other = (matmul(group_tokens=tokens, n=32, k=32) for tokens in ([5, 20], [20, 5]))
    launch = other.launch(other.default_tiling())
    inputs = template.sample_inputs(np.random.default_rng(0))
    assert "rows per expert" in template.faults(launch)[0]
    assert not np.allclose(template.run_tiled(launch, inputs), template.run_untiled(inputs))


def test_the_whole_product_undoes_transposes_then_scales_and_adds_the_bias():
    template = matmul(
        dtype="int8", m=3, n=4, k=5, batch=2, shared="a", trans_a=True, trans_b=True, bias=True
    )
    a, b, scale, bias = inputs = template.sample_inputs(np.random.default_rng(0))
    expected = np.einsum("km,bnk->bmn", a, b) * scale + bias
    np.testing.assert_allclose(template.run_untiled(inputs)[0], expected)


def test_groups_choose_the_grouped_template():
    assert type(matmul(group_tokens=[4, 4], n=8, k=8)) is GroupedTemplate
    assert type(matmul(m=8, n=8, k=8)) is OwnKernelTemplate
    assert type(matmul(m=8, n=8, k=8, operator="")) is BankTemplate


@pytest.mark.parametrize(
    ("soc", "dtype", "block"),
    [
        ("910B1", "fp16", (128, 256, 64)),
        ("910B1", "int8", (128, 256, 128)),
        ("950PR_9589", "fp16", (256, 256, 64)),
    ],
)
def test_a_large_product_defaults_to_the_vendors_best_block_and_fills_l1(soc, dtype, block):
    template = matmul(soc, dtype=dtype, m=8192, n=8192, k=8192, trans_b=True)
    tiling = template.default_tiling()
    data = TilingData.from_bytes(template.tiling_data(tiling))
    assert (data.baseM, data.baseN, data.baseK) == block
    assert data.usedCoreNum == template.chip.cube_cores
    (l1,) = (check for check in template.checks(as_candidates([tiling])) if check.name == "L1")
    assert l1.used == l1.limit


@pytest.mark.parametrize(
    ("pin", "constraint"),
    [
        ({"base_m": 256, "base_k": 128, "l0_buffers": 2}, "L0A"),
        ({"base_n": 256, "base_k": 128, "l0_buffers": 2}, "L0B"),
        ({"base_m": 128, "base_n": 256, "l0c_buffers": 2}, "L0C"),
        ({"base_m": 128, "base_k": 64, "step_ka": 32}, "L1"),
        ({"base_n": 100}, "alignment"),
        ({"step_ka": 2, "step_kb": 3}, "steps"),
        ({"cores": 25, "split_k": 2}, "cores"),
        ({"split_k": 25}, "split_k"),
        ({"l1_buffers": 3}, "l1_buffers"),
        ({"base_k": 0}, "range"),
    ],
)
def test_an_illegal_pin_names_its_constraint(pin, constraint):
    with pytest.raises(InputError, match=f"{constraint}: "):
        pinned_tiling(matmul(m=4096, n=4096, k=4096), pin)


@pytest.mark.parametrize(
    "pin",
    [
        {"base_m": 2048},
        {"base_k": 1024},
        {"step_ka": 3},
        {"step_kb": 24},
        {"l0c_buffers": 2},
        {"cores": 1},
    ],
)
def test_a_partial_pin_is_kept_and_completed(pin):
    template = matmul(m=4096, n=4096, k=4096)
    assert pin.items() <= template.describe(pinned_tiling(template, pin)).items()


def test_both_pgo_algorithms_get_legal_tilings():
    template = matmul(m=100, n=1000, k=4096)
    by_cores = template.tilings_for_cores(np.arange(1, 25))
    assert template.legal(by_cores).all()
    assert as_tiling(by_cores[-1]) == template.default_tiling()
    tiles = np.array([[16, 16], [112, 256], [112, 304], [16, 1008]])
    assert template.tiles_fit(tiles).tolist() == [True, True, False, True]
    assert template.legal(template.tilings_for_tiles(tiles[template.tiles_fit(tiles)])).all()


@pytest.mark.parametrize(
    "sizes",
    [
        {"m": 2**20, "n": 2**20, "k": 2**20},
        {"m": 1, "n": 1, "k": 2**31 - 1},
        {"m": 2**31 - 1, "n": 3, "k": 3, "batch": 4, "shared": "b"},
        {"m": 1, "n": 1, "k": 1, "batch": 2**31 - 1},
        {"group_tokens": list(range(4096)), "n": 4096, "k": 4096},
    ],
)
def test_the_largest_ops_keep_the_contract(sizes):
    assert_keeps_contract(matmul(**sizes), batch_tolerance=0.02)


def test_an_empty_op_costs_only_its_launch():
    template = matmul(group_tokens=[0, 0], n=4096, k=4096)
    simulation = template.simulate(template.launch(template.default_tiling()))
    assert simulation.time_us == simulation.launch_us


def test_fp8_needs_a_950():
    assert matmul("950PR_9579", dtype="fp8", m=64, n=64, k=64).op.scaled
    with pytest.raises(InputError, match="no fp8 cube"):
        matmul(dtype="fp8", m=64, n=64, k=64)


def test_splitting_k_helps_only_where_output_blocks_are_few():
    deep, wide = matmul(m=64, n=64, k=65536), matmul(m=4096, n=4096, k=1024)
    assert time_us(deep) < time_us(deep, split_k=1) / 2
    assert time_us(wide) < time_us(wide, split_k=2)


def test_experts_without_tokens_cost_nothing():
    sparse, dense = (
        matmul(group_tokens=tokens, n=2048, k=2048) for tokens in ([8, 0, 0, 8], [8, 8])
    )
    assert time_us(sparse) == time_us(dense)


def test_narrower_or_shared_weights_speed_up_decoding():
    sizes = {"m": 8, "n": 8192, "k": 8192, "batch": 4, "trans_b": True}
    plain_us = time_us(matmul(**sizes))
    assert time_us(matmul(dtype="int8", **sizes)) < 0.6 * plain_us
    assert time_us(matmul(dtype=["bf16", "int8"], **sizes)) < plain_us
    assert time_us(matmul(shared="b", **sizes)) < 0.4 * plain_us


def test_fractal_weights_spare_narrow_blocks_their_short_rows():
    plain, fractal = (matmul(m=16, n=768, k=4096, weight_format=name) for name in ("ND", "NZ"))
    pin = {"base_n": 32, "split_k": 1}
    assert time_us(fractal, **pin) < 0.75 * time_us(plain, **pin)
