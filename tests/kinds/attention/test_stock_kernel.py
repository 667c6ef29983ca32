"""The stock kernel for TND: its paths, its times, and its order as a result of the pipeline."""

import json
import random

import numpy as np
import pytest

import tilefwk
from support.reference import shared
from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.target import Target
from tilefwk.report.explanation import explain_kernel
from tilefwk.report.explanation_view import kernel_view
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.results import result_of

TND = {"kind": "attention", "layout": "TND", "q_heads": 28, "kv_heads": 4, "head_dim": 128}
TND |= {"page_size": 128, "sparse_mode": 3, "q_lens": 1}
STACKED = TND | {"kv_lens": [1500 if at % 6 else 24_000 for at in range(36)]}
SPLITTER_PIN = {"m_base_size": 16, "s2_base_size": 1024, "cores": 24, "policy": "timed"}


def workload(*ops, soc="910B2"):
    return tilefwk.make_workload([tilefwk.make_op(**each) for each in ops], soc)


def explained(op):
    plan = untuned_plan(op, Target(find_chip("910B2")))
    return explain_kernel(plan, result_of(op, plan))


def estimated(fields, soc="910B2"):
    return tilefwk.estimate(workload(fields, soc=soc)).kernels[0]


def ragged(seed, count=32, **more):
    draw = random.Random(seed)
    return TND | {"kv_lens": [int(draw.lognormvariate(8, 0.9)) for _ in range(count)]} | more


def test_paths_and_loads_equal_the_vectors():
    lines = shared("vectors/request_order_vectors.jsonl").read_text().splitlines()
    assert len(lines) == 40
    for vector in map(json.loads, lines):
        expected, soc = vector.pop("expected"), {24: "910B2", 20: "910B3"}[vector.pop("cores")]
        template = make_template(TND | vector, soc)
        assert (template.baseline, template.path) == ("vendor", expected.pop("path")), vector[
            "name"
        ]
        for keys in expected.values():
            assert list(template.keys_per_core(template.default_tiling())) == keys, vector["name"]


def test_long_requests_on_one_seat_take_over_twice_as_long():
    spread = TND | {"kv_lens": sorted(STACKED["kv_lens"], reverse=True)}
    assert estimated(STACKED).time_us > 2 * estimated(spread).time_us


@pytest.mark.parametrize(
    ("fields", "tiles"),
    [
        ({}, (64, 256)),
        ({"q_lens": 65}, (128, 128)),
        ({"kv_lens": 128}, (128, 128)),
        ({"q_lens": 500, "head_dim": 256}, (64, 256)),
        ({"head_dim": 192, "head_dim_v": 128}, (128, 128)),
        ({"sparse_mode": 4, "pre_token": 128, "next_token": 0}, (128, 128)),
        ({"sparse_mode": 4, "pre_token": 129, "next_token": 0}, (64, 256)),
    ],
)
def test_the_950_has_the_stock_blocks(fields, tiles):
    tiling = estimated(TND | {"kv_lens": 4000} | fields, "950PR").tiling
    assert (tiling["m_base_size"], tiling["s2_base_size"]) == tiles


@pytest.mark.parametrize("seed", range(12))
def test_the_closed_form_follows_the_simulation(seed):
    draw = random.Random(seed)
    fields = ragged(seed, 30, kv_heads=draw.choice([1, 2, 4, 7]), sparse_mode=draw.choice([0, 3]))
    if seed % 2:
        fields |= {"q_lens": [1] * 29 + [700], "kv_lens": [*fields["kv_lens"][:29], 2000]}
    template = make_template(fields, draw.choice(["910B2", "910B4"]))
    (positions,), given = template.interchangeable, template.default_tiling()
    one, other = draw.sample(positions.tolist(), 2)
    swapped = tuple({one: other, other: one}.get(at, at) for at in given)
    (closed_us,) = template.batch_time_us(np.array([swapped]), template.constants)
    assert template.simulate(template.launch(swapped)).time_us == pytest.approx(closed_us, rel=0.02)


def test_a_tune_stores_an_order_that_replay_and_lookup_serve():
    mixed = ragged(2, q_lens=[1] * 31 + [300])
    batches = workload(STACKED, ragged(1), mixed)
    missed, tuned = tilefwk.replay(batches), tilefwk.tune(batches, direct=True)
    assert missed.evaluations == 0 < tuned.evaluations
    assert tuned.gain_range[0] > 1.1
    assert missed.time_us == pytest.approx(tuned.time_us)
    replayed = tilefwk.replay(batches)
    with tilefwk.open_cache() as cache:
        for op, miss, kernel, hit in zip(
            batches.ops, missed.kernels, tuned.kernels, replayed.kernels, strict=True
        ):
            heads = {"q_heads": 28, "kv_heads": 4, "soc": "910B2", "q_lens": op.q_lens}
            assert (miss.is_miss, miss.apply) == (True, "order")
            assert list(miss.order) == tilefwk.order_requests(op.kv_lens, **heads)
            assert (kernel.baseline, kernel.route, hit.source) == ("vendor", "order", "cache")
            assert hit.order == kernel.order == cache.lookup(op, "910B2").order
            assert kernel.order == miss.order
            lengths = {"q_lens": op.query_lengths, "kv_lens": op.key_lengths}
            by_hand = {name: [each[at] for at in kernel.order] for name, each in lengths.items()}
            assert estimated(TND | by_hand).time_us == pytest.approx(kernel.time_us)
    assert tuned.kernels[2].order[-1] == 31


@pytest.mark.parametrize("soc", ["910B2", "910B3", "910B4"])
def test_the_simulator_agrees_that_a_new_order_is_faster(soc):
    draw = random.Random(soc)
    for seed in range(60):
        kv_heads, chunk = draw.choice([1, 2, 4, 8]), draw.randint(30, 2048)
        fields = ragged(seed, draw.choice([16, 32, 64]), kv_heads=kv_heads, q_heads=8 * kv_heads)
        if seed % 2:
            fields["q_lens"] = [1] * len(fields["kv_lens"]) + [chunk]
            fields["kv_lens"].append(chunk + draw.choice([0, 4000]))
        template = make_template(fields, soc)
        orders = template.quick_tiling()[0], template.default_tiling()
        ordered_us, given_us = (template.simulate(template.launch(each)).time_us for each in orders)
        assert ordered_us <= given_us, fields


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"kv_lens": [30_000, 500]}, "balances so few rows"),
        ({"kv_lens": 3000, "batch": 32}, "no order of these requests matters"),
        (ragged(1, page_size=0), "Without pages"),
    ],
)
def test_a_batch_with_no_order_to_choose_says_why(fields, note):
    (kernel,) = tilefwk.tune(workload(TND | fields), direct=True).kernels
    assert (kernel.apply, kernel.order, kernel.gain) == ("none", None, 1)
    assert note in kernel.apply_note


def test_a_measured_tune_hands_over_the_order_and_stores_what_it_measured():
    def harness(request):
        keys = [request["op"]["kv_lens"][at] for at in request["order"]]
        assert request["is_default"] == (request["order"] == list(range(36)))
        return max(sum(keys[seat::6]) for seat in range(6)) / 100

    (kernel,) = tilefwk.tune(workload(STACKED), direct=True, measure=harness).kernels
    assert (kernel.timing, kernel.default_us, kernel.time_us) == ("measured", 1440, 315)
    (hit,) = tilefwk.replay(workload(STACKED)).kernels
    assert (hit.timing, hit.apply, hit.order) == ("measured", "order", kernel.order)


def test_an_explanation_has_the_loads_before_and_after():
    order = sorted(range(36), key=lambda at: at % 6)
    op = tilefwk.make_op(**STACKED, tiling={"order": order})
    explanation = explained(op)
    assert explanation.default.keys_per_core == (144_000,) * 4 + (9000,) * 20
    assert explanation.chosen.keys_per_core == (31_500,) * 24
    assert max(explanation.chosen.core_us) < max(explanation.default.core_us) / 4
    assert "simulated" in explanation.reasons[0]
    assert "not of the whole step" in explanation.reasons[1]


def test_a_pin_of_blocks_needs_a_kernel_of_ones_own():
    with pytest.raises(InputError, match="write `operator: own`"):
        estimated(STACKED | {"tiling": SPLITTER_PIN})
    own = STACKED | {"operator": "own"}
    pinned = estimated(own | {"tiling": SPLITTER_PIN | {"fd_slice": 4}})  # 8 is the default
    assert (pinned.source, pinned.apply, pinned.order) == ("pinned", "own-kernel", None)
    assert SPLITTER_PIN.items() <= pinned.tiling.items()
    assert (pinned.baseline, pinned.default_us) == ("stand-in", estimated(own).time_us)
    op = tilefwk.make_op(**own, tiling=SPLITTER_PIN)
    assert list(kernel_view(explained(op)))


@pytest.mark.parametrize("order", ["0,1", "0,0,1", "1,2,3", "first", "0,1,-2", "0,1,2.0"])
def test_a_pinned_order_must_hold_each_request_once(order):
    with pytest.raises(InputError, match=r"tiling\.order.*each of 0 to 2 once"):
        estimated(TND | {"kv_lens": [5, 6, 7], "tiling": {"order": order}})
