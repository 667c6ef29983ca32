from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.template_contract import (
    assert_computes_the_right_thing,
    assert_keeps_contract,
    make_template,
)
from tilefwk.base.errors import InputError
from tilefwk.kinds.indexer import rows, tiling_data
from tilefwk.kinds.pinning import pinned_tiling

CAUSAL_4K = {
    "kind": "sparse_indexer_grad",
    "q_lens": 4096,
    "kv_lens": 4096,
    "q_heads": 64,
    "topk": 2048,
}
SMALL = CAUSAL_4K | {"q_lens": 30, "kv_lens": 26, "q_heads": 8, "topk": 512}


@st.composite
def ops(draw, most_queries, most_keys):
    layout, batch = draw(st.sampled_from(["TND", "BSND"])), draw(st.integers(1, 3))
    ratio, mode = draw(st.sampled_from([1, 4])), draw(st.sampled_from([3, 0]))
    count = batch if layout == "TND" else 1

    def lengths(most):
        values = st.one_of(st.integers(0, most), st.sampled_from([most, most // 3]))
        return st.lists(values, min_size=count, max_size=count)

    return CAUSAL_4K | {
        "layout": layout,
        "batch": batch,
        "q_lens": draw(lengths(most_queries).filter(any)),
        "kv_lens": draw(lengths(most_keys)),
        "q_heads": draw(st.sampled_from([8, 16, 32, 64])),
        "topk": draw(st.sampled_from([512, 2048, 8192])),
        "sparse_mode": mode,
        "cmp_ratio": ratio,
        "cmp_residual": draw(st.integers(0, ratio - 1)) if mode else 0,
        "deterministic": draw(st.booleans()),
        "l2": draw(st.sampled_from(["cold", "warm"])),
    }


@settings(max_examples=60)
@given(ops(5000, 9000), st.sampled_from(["910B2", "910B4", "Ascend910_9382"]))
def test_generated_ops_keep_the_contract(fields, soc):
    assert_keeps_contract(make_template(fields, soc), batch_tolerance=0.05)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("queries", [1, 25, 60])
def test_both_timers_agree_where_a_core_has_only_a_few_rows(queries, deterministic):
    template = make_template(CAUSAL_4K | {"q_lens": queries, "deterministic": deterministic})
    assert_keeps_contract(template, batch_tolerance=0.05 if deterministic else 0.02)


@settings(max_examples=25)
@given(ops(20, 600))
def test_every_plan_computes_the_untiled_result(fields):
    assert_computes_the_right_thing(make_template(fields), count=2)


def test_the_untiled_result_is_the_gradient_of_the_kl_loss():
    template, random = make_template(SMALL), np.random.default_rng(1)
    inputs = template.sample_inputs(random)
    target, chosen = inputs[4], inputs[3] >= 0

    def loss(at, change):
        moved = [each + change if index == at else each for index, each in enumerate(inputs)]
        return -(target[chosen] * np.log(template.run_untiled(moved)[3][chosen])).sum()

    for at, gradient in enumerate(template.run_untiled(inputs)[:3]):
        step = 1e-7 * random.standard_normal(gradient.shape)
        slope = (loss(at, step) - loss(at, -step)) / 2
        assert slope == pytest.approx((gradient * step).sum(), rel=1e-4)


@pytest.mark.parametrize(
    "starts", [(6, 10, 20), (0, 20, 10), (0, 10, 20, 25)], ids=["late", "overlap", "unlaunched"]
)
def test_a_damaged_plan_fails_the_check_and_the_execution(starts):
    template = make_template(SMALL)
    plan = tiling_data.IndexerPlan(3, (*starts, *[30] * (25 - len(starts))))
    data = tiling_data.encode(template.op, template.chip.vector_cores, plan)
    launch = replace(template.launch((3, 0, 0)), tiling_data=data)
    assert template.faults(launch)
    inputs = template.sample_inputs(np.random.default_rng(0))
    assert not np.allclose(template.run_tiled(launch, inputs)[1], template.run_untiled(inputs)[1])


def test_damage_to_any_word_of_the_launch_is_a_fault():
    template = make_template(CAUSAL_4K)
    launch = template.launch(template.default_tiling())
    for at in range(3, 440, 4):
        data = bytearray(launch.tiling_data)
        data[at] ^= 0x80
        assert template.faults(replace(launch, tiling_data=bytes(data))), at
    for change in ({"block_dim": 23}, {"tiling_key": 0}, {"workspace_bytes": 1}):
        assert template.faults(replace(launch, **change))


@given(st.lists(st.sampled_from([0, 1, 70, 300, 2000]), min_size=1, max_size=9), st.integers(1, 5))
def test_no_contiguous_split_has_a_lighter_heaviest_core_than_the_balanced_one(loads, cores):
    running, count = np.cumsum([0, *loads]), len(loads)

    def heaviest(starts):
        return max(running[b] - running[a] for a, b in pairwise([*starts, count]))

    splits = combinations(range(1, count), min(cores, count) - 1)
    starts = rows.balanced_starts(running, cores)
    assert heaviest(starts) == min(heaviest((0, *cuts)) for cuts in splits)
    assert running[starts[0]] == 0
    assert set(starts[cores:]) == {count}


def reference_times(fields):
    template = make_template(fields)
    launches = {name: template.launch(each) for name, each in template.reference_tilings().items()}
    return {name: template.simulate(launch).time_us for name, launch in launches.items()}


def test_balancing_pays_under_a_causal_mask_but_not_in_lockstep():
    free, lockstep = (
        reference_times(CAUSAL_4K),
        reference_times(CAUSAL_4K | {"deterministic": True}),
    )
    assert 1.05 < free["even"] / free["balanced"] < 1.29  # the ratio of the heaviest loads
    assert free["even"] < lockstep["even"] < lockstep["balanced"]


@pytest.mark.parametrize(
    ("pinned", "tiling"),
    [
        ({"block_dim": 7}, (7, 0, 0)),
        ({"policy": "balanced"}, (24, 1, 256)),
        ({"row_cost": 77}, (24, 1, 77)),
    ],
)
def test_a_partial_pin_is_completed(pinned, tiling):
    assert pinned_tiling(make_template(CAUSAL_4K), pinned) == tiling


@pytest.mark.parametrize(
    ("fields", "pinned", "constraint"),
    [
        ({}, {"block_dim": 25}, "max_cores"),
        ({}, {"block_dim": 0}, "min_cores"),
        ({}, {"policy": "even", "row_cost": 64}, "even_row_cost"),
        ({"head_dim": 64}, {"policy": "balanced"}, "balanced_head_dim"),
    ],
)
def test_an_illegal_pin_names_its_constraint(fields, pinned, constraint):
    with pytest.raises(InputError, match=constraint):
        pinned_tiling(make_template(CAUSAL_4K | fields), pinned)


def test_a_neighbours_tiling_shrinks_to_the_rows_there_are():
    template = make_template(SMALL | {"q_lens": 5})
    assert template.adapt({"block_dim": 24, "policy": 1, "row_cost": 96}) == (5, 1, 96)
