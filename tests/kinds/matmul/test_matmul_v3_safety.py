"""Whatever the template accepts obeys the bank's rules, and computes the product in NumPy."""

from contextlib import suppress
from dataclasses import replace
from math import ceil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.template_contract import assert_keeps_contract, legal_tilings, make_template
from tilefwk.base.errors import InputError
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.matmul.tiling_data import TilingData
from tilefwk.kinds.matmul.v3.choice import Choice
from tilefwk.kinds.matmul.v3.knowledge import Knowledge
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.space import as_candidates, as_tiling

SOCS = st.sampled_from(["910B2", "910B3", "910B4"])
quick = settings(max_examples=30, deadline=None, derandomize=True)


def v3(soc="910B3", **fields):
    fields = {"kind": "matmul", "dtype": "fp16", "operator": "MatMulV3"} | fields
    return make_template(fields, soc)


@st.composite
def products(draw, longest, deepest):
    def size(most):
        return draw(st.integers(1, most) | st.integers(1, most // 16).map(lambda n: 16 * n))

    dtype = draw(st.sampled_from(["fp16", "bf16", "fp32"]))
    is_fractal = dtype != "fp32" and draw(st.integers(0, 4)) == 0
    return {
        "dtype": dtype,
        "m": size(longest),
        "n": size(draw(st.sampled_from([64, longest]))),
        "k": size(draw(st.sampled_from([256, deepest, deepest]))),
        "weight_format": "FRACTAL_NZ" if is_fractal else "ND",
        "l2": draw(st.sampled_from(["cold", "warm"])),
        **{name: draw(st.booleans()) for name in ("trans_a", "trans_b", "bias")},
    }


def assert_safe(template, fields):
    """The rules once more, in plain numbers and with none of the product's code."""
    op, r = template.op, Knowledge(**fields)
    s = 4 if op.out_dtype == "fp32" else 2
    assert min(r[:11]) > 0
    assert r.usedCoreNum <= template.chip.cube_cores
    assert r.baseM % 16 == r.baseN % 16 == r.baseK % 16 == 0
    assert {r.dbL0A, r.dbL0B, r.dbL0C} <= {1, 2}
    assert max(r.baseM * r.dbL0A, r.baseN * r.dbL0B) * r.baseK * s <= 65536
    assert r.baseM * r.baseN * 4 * r.dbL0C <= 131072
    assert (r.depthA1 * r.baseM + r.depthB1 * r.baseN) * r.baseK * s <= 524288 - 1024 * op.bias
    assert r.baseN <= 256 or not op.bias
    assert r.iterateOrder in (0, 1)
    assert r.l2IterateOrder in (0, 1, 2)
    if r.tilingEnable == 3:
        assert 2 <= r.usedCoreNum <= ceil(op.k * s / 768)
        assert (op.n % 16, op.weight_format) == (0, "ND")
        assert r[3:7] + r[12:16] == (768 // s, 128, 128, 256 // s, 3, 3, 2, 2)
        assert r[7:12] in ((9, 6, 3, 1, 1), (6, 9, 1, 3, 0))
        held, long, size = (r[1], r[2], op.n) if r.stepM == 3 else (r[2], r[1], op.m)
        assert (held, size % 16) == (384, 0)
        assert long == size or long % 128 == 0
        return
    assert (r.tilingEnable, r.stepM, r.stepN) == (0, 1, 1)
    assert r[1:4] == (r.baseM, r.baseN, op.k)
    assert {r.depthA1 / r.stepKa, r.depthB1 / r.stepKb} <= {1, 2}
    assert r.stepKa % r.stepKb == 0 or r.stepKb % r.stepKa == 0
    assert 0 <= (r.l2MTileCnt - 1) * r.l2MTileBlock < ceil(op.m / r.baseM)
    assert 0 <= (r.l2NTileCnt - 1) * r.l2NTileBlock < ceil(op.n / r.baseN)


def offered(template, count=4):
    """Some legal tilings from each source that a search draws on, but never the default."""
    random = np.random.default_rng(0)
    by_cores = template.tilings_for_cores(np.arange(1, template.core_count + 1))
    by_tiles = template.tilings_for_tiles(16 * random.integers(1, 12, (8, 2)))
    found = [*legal_tilings(template, count), template.canary()]
    for rows in (by_cores, by_tiles):
        found += map(as_tiling, random.permutation(rows[template.legal(rows)])[:count])
    return [each for each in found if each != template.default_tiling()]


def computes_the_product(template, launch):
    inputs = template.sample_inputs(np.random.default_rng(0))
    return np.allclose(template.run_tiled(launch, inputs), template.run_untiled(inputs))


@quick
@given(products(60_000, 70_000), SOCS)
def test_every_tiling_on_offer_is_safe_and_is_timed_alike_in_both_forms(fields, soc):
    template = v3(soc, **fields)
    assert_keeps_contract(template, count=1, batch_tolerance=0.02)
    tilings = offered(template, 2)
    times_us = template.batch_time_us(as_candidates(tilings), template.constants)
    for tiling, time_us in zip(tilings, times_us, strict=True):
        knowledge, launch = template.knowledge(tiling), template.launch(tiling)
        assert_safe(template, knowledge)
        assert template.faults(launch) == []
        assert template.knowledge(pinned_tiling(template, knowledge)) == knowledge
        simulated_us = template.simulate(launch).time_us
        assert simulated_us >= template.bound_us()
        if knowledge != template.knowledge(template.default_tiling()):
            assert time_us == pytest.approx(simulated_us, rel=0.02)


@quick
@given(products(200, 1600), SOCS)
def test_every_tiling_on_offer_computes_the_product(fields, soc):
    template = v3(soc, **fields)
    for tiling in (template.default_tiling(), *offered(template, 1)[::2]):
        assert computes_the_product(template, template.launch(tiling))


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (10, {"m": 4, "n": 48, "k": 4864, "dtype": "fp32", "trans_b": True}),
        (20, {"m": 10128, "n": 192, "k": 64, "dtype": "fp32", "trans_a": True}),
        (1020, {"m": 10256, "n": 41, "k": 80}),
        (2020, {"m": 10256, "n": 51, "k": 32, "dtype": "fp32", "bias": True}),
        (2003, {"m": 130, "n": 130, "k": 7680}),
    ],
)
def test_the_defaults_other_kernels_have_a_time_and_compute_the_product(kernel, fields):
    template = v3(**fields)
    default = template.default_tiling()
    assert template.knowledge(default)["tilingEnable"] == kernel
    assert_keeps_contract(template, count=0, batch_tolerance=0.02)
    assert computes_the_product(template, template.launch(default))
    assert template.record_faults(template.bank_record(default))
    with pytest.raises(InputError, match="only tilingEnable 0 or 3"):
        pinned_tiling(template, template.knowledge(default) | {"usedCoreNum": 7})


@pytest.mark.parametrize("pin", [{"baseM": 32, "l2MTileBlock": 2}, {"tilingEnable": 3}])
@pytest.mark.parametrize("name", Knowledge._fields)
def test_a_changed_field_is_refused_everywhere_or_is_safe(name, pin):
    template = v3(m=112, n=80, k=1200, bias=True)
    tiling = pinned_tiling(template, pin | {"baseN": 32} if "baseM" in pin else pin)
    record, launch = template.bank_record(tiling), template.launch(tiling)
    usual = record.knowledge[name]
    for word in {-1, 0, 1, 2, 3, 4, usual - 16, usual + 1, usual + 16, 2 * usual, 2**31 - 1}:
        fields = record.knowledge | {name: word}
        data = TilingData.from_bytes(launch.tiling_data)._replace(**{name: word})
        changed = replace(launch, tiling_data=data.to_bytes(), block_dim=fields["usedCoreNum"])
        verdicts = [
            template.record_faults(BankRecord(record.info, fields)),
            template.faults(changed),
        ]
        with suppress(InputError):
            pinned = template.knowledge(pinned_tiling(template, fields))
            assert pinned == fields or (word == 0 and name.endswith("TileBlock"))
            assert_safe(template, pinned)
        if not all(verdicts):
            assert_safe(template, fields)
            assert computes_the_product(template, changed)


@pytest.mark.parametrize(
    "damage",
    [{"singleCoreM": 64}, {"singleCoreN": 64}, {"singleCoreK": 1184}, {"l2MTileCnt": 3}],
)
def test_what_fails_on_a_chip_fails_its_check_and_its_execution(damage):
    template = v3(m=112, n=80, k=1200)
    launch = template.launch(pinned_tiling(template, {"baseM": 32, "baseN": 32, "l2MTileCnt": 2}))
    data = TilingData.from_bytes(launch.tiling_data)._replace(**damage)
    damaged = replace(launch, tiling_data=data.to_bytes())
    assert template.faults(damaged)
    assert not computes_the_product(template, damaged)


@pytest.mark.parametrize(
    ("fields", "pin", "constraint"),
    [
        ({}, {"usedCoreNum": 1}, "split_cores"),
        ({"k": 1536}, {"usedCoreNum": 5}, "slices"),
        ({"n": 250}, {}, "split_n"),
        ({"m": 250}, {"iterateOrder": 0}, "split_m"),
        ({"weight_format": "NZ"}, {}, "weight_format"),
        ({}, {"baseK": 64}, "layout"),
    ],
)
def test_an_unsafe_split_names_its_rule(fields, pin, constraint):
    template = v3(**{"m": 256, "n": 256, "k": 4096} | fields)
    with pytest.raises(InputError, match=f"{constraint}: "):
        pinned_tiling(template, {"tilingEnable": 3} | pin)


@quick
@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 64), min_size=25, max_size=25))
def test_checks_bear_any_integers(values):
    template = v3(m=512, n=512, k=512)
    (legal,) = template.legal(as_candidates([Choice(*values)]))
    assert legal == (template.violations(tuple(values)) == [])


@quick
@given(products(20_000, 40_000), products(20_000, 40_000), SOCS)
def test_a_neighbours_tiling_adapts_to_a_legal_one(fields, other, soc):
    neighbour = v3(soc, **fields)
    template = v3(soc, **fields | {name: other[name] for name in "mnk"})
    for tiling in offered(neighbour, 1):
        assert template.violations(template.adapt(neighbour.describe(tiling))) == []


@quick
@given(products(20_000, 40_000), SOCS)
def test_a_canary_is_safe_and_far_slower_than_the_default(fields, soc):
    sizes = {"m": fields["m"] + 256, "k": 16 * (fields["k"] // 16) + 4096}
    template = v3(soc, **fields | sizes)
    assert template.record_faults(template.bank_record(template.canary())) == []
    pair = as_candidates([template.default_tiling(), template.canary()])
    default_us, canary_us = template.batch_time_us(pair, template.constants)
    assert canary_us > 1.5 * default_us
