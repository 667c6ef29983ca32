"""What every template promises. Each op kind runs these on ops of its own."""

from dataclasses import replace
from typing import get_args

import numpy as np

from tilefwk.base.hardware import find_chip
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import Modelled, RequestOrder
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.space import as_candidates, as_tiling


def make_template(fields, soc="910B2", **target):
    return template_for(parse_op(fields), Target(find_chip(soc), **target))


def legal_tilings(template, count=4, seed=0):
    """The default and up to `count` random legal points of the grid."""
    if not template.parameters:
        return [template.default_tiling()]
    random = np.random.default_rng(seed)
    points = np.stack([random.choice(each.values, 2000) for each in template.parameters], axis=1)
    if isinstance(template, RequestOrder):
        points = random.random(points.shape).argsort(axis=1)
    legal = map(as_tiling, points[template.legal(points)][: 3 * count])
    found = [tiling for tiling in legal if not template.violations(tiling)]
    return [template.default_tiling(), *found[:count]]


def assert_keeps_contract(template, count=4, batch_tolerance=0.15):
    """The core, and each protocol that the template offers but for its execution."""
    op = template.op
    assert parse_op(op.identity()).identity() == op.identity()
    assert template.baseline in get_args(Baseline)
    assert template.apply in get_args(Apply)
    assert [*template.labels.items()] == [(each.name, each.labels) for each in template.parameters]
    for tiling in legal_tilings(template, count):
        assert template.violations(tiling) == []
        assert pinned_tiling(template, template.describe(tiling)) == tiling
        launch = LaunchRecord.from_bytes(template.launch(tiling).to_bytes())
        assert template.faults(launch) == []
        assert template.faults(replace(launch, tiling_data=launch.tiling_data[:-4] or b"0"))
        if isinstance(template, Modelled):
            time_us = template.simulate(launch).time_us
            assert time_us >= template.bound_us() >= 0
            (batch_us,) = template.batch_time_us(as_candidates([tiling]), template.constants)
            assert abs(batch_us / time_us - 1) <= batch_tolerance, (tiling, batch_us, time_us)


def assert_computes_the_right_thing(template, count=3):
    inputs = template.sample_inputs(np.random.default_rng(0))
    expected = template.run_untiled(inputs)
    for tiling in legal_tilings(template, count):
        computed = template.run_tiled(template.launch(tiling), inputs)
        for got, wanted in zip(computed, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-8, equal_nan=False)
