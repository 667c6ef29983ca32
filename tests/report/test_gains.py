from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import tilefwk
from support.cli import ADD, MATMUL, write_ops
from tilefwk.base.errors import DamagedEntryError
from tilefwk.base.hardware import find_chip
from tilefwk.cache.entry import Entry
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.report.summary import summary
from tilefwk.serving.plans import kernel as plan_module
from tilefwk.serving.plans.gains import is_tie, is_worth_measuring, pooled_range
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.sim.plausible import plausible_constants

TARGET = Target(find_chip("910B2"))


def kernel(name, default_us, time_us, gain_range, apply="rebuild"):
    return KernelResult(
        *(name, "attention", 28, name, "cache", "simulated", default_us, time_us, time_us / 2),
        *(1234.5, {}, "stand-in", apply),
        gain_range=gain_range,
    )


def printed(*kernels, top=0):
    console = Console(width=100, markup=False)
    with console.capture() as capture:
        for part in summary(Report("chip", kernels, ()), top=top):
            console.print(part, soft_wrap=isinstance(part, str))
    return capture.get()


@pytest.mark.parametrize(
    ("gain", "gain_range", "expected"),
    [
        (1.02, (1.01, 1.04), True),
        (1.05, (0.99, 1.09), True),
        (1.05, (1.0, 1.09), True),
        (1.04, (1.01, 1.3), False),
        (1.04, None, False),
        (0.7, (0.6, 0.8), False),
    ],
)
def test_a_tie_is_a_small_gain_or_a_range_that_reaches_one(gain, gain_range, expected):
    assert is_tie(gain, 1.0, gain_range) is expected
    assert not is_worth_measuring(gain_range)


@pytest.mark.parametrize(("gain", "gain_range"), [(1.2, (0.99, 1.3)), (1.02, (1.0, 1.1))])
def test_a_range_that_reaches_one_and_a_large_gain_is_worth_measuring(gain, gain_range):
    assert is_worth_measuring(gain_range)
    assert not is_tie(gain, 1.0, gain_range)


@pytest.mark.parametrize("kind", ["vector", "matmul", "attention", "sparse_indexer_grad"])
def test_plausible_constants_stay_in_bounds_and_move_every_constant(kind):
    model = kind_named(kind).model
    for arch, declared in model.declared.items():
        physical, *draws = plausible_constants(declared, model.shipped[arch])
        assert physical == {constant.name: constant.physical for constant in declared}
        for constant in declared:
            values = {draw[constant.name] for draw in draws}
            assert constant.low <= min(values) <= max(values) <= constant.high
            assert len(values) > 1 or constant.low == constant.high


@given(st.lists(st.tuples(st.floats(1, 1e6), st.floats(0.5, 3), st.booleans()), min_size=1))
def test_a_pooled_range_holds_the_pooled_gain(kernels):
    parts = [(us, us / gain, (gain / 1.1, gain * 1.2) if on else None) for us, gain, on in kernels]
    least, most = pooled_range(parts)
    gain = sum(part[0] for part in parts) / sum(part[1] for part in parts)
    assert least * (1 - 1e-9) <= gain <= most * (1 + 1e-9)


def test_a_slower_pin_has_a_range_below_one_and_the_default_has_none(tmp_path):
    big = MATMUL | {"m": 2048, "n": 2048}
    path = write_ops(tmp_path, [big | {"tiling": {"cores": 2}}, big])
    pinned, default = tilefwk.estimate(tilefwk.load(path)).to_json()["kernels"]
    least, most = pinned["gain_range"]
    assert least <= pinned["default_us"] / pinned["time_us"] <= most < 0.5
    assert least < most
    assert (pinned["is_tie"], default["is_tie"], default["gain_range"]) == (False, True, (1, 1))


def test_replay_reads_the_ranges_that_tuning_stored(tuned, monkeypatch):
    path, report = tuned
    monkeypatch.setattr(plan_module, "plausible_constants", None)
    replayed = tilefwk.replay(tilefwk.load(path), read_only=True)
    assert [k.gain_range for k in replayed.kernels] == [k.gain_range for k in report.kernels]
    assert any(each.gain_range[0] < each.gain_range[1] for each in replayed.kernels)
    for each in (*replayed.kernels, replayed):
        least, most = each.gain_range
        assert least - 1e-9 <= each.default_us / each.time_us <= most + 1e-9


def test_a_measured_gain_has_no_range(measured):
    report = tilefwk.replay(tilefwk.load(measured))
    assert [(each.gain_range, each.is_tie) for each in report.kernels] == [(None, False)] * 2
    assert report.gain_range is None


@pytest.mark.parametrize("gains", [[1.0], [0.0, 1.0], ["a", "b"]])
def test_an_unsound_stored_range_is_damage(gains):
    entry = untuned_plan(tilefwk.make_op(**ADD), TARGET).to_entry(TARGET, 1.0, 1.0)
    assert Entry.from_bytes(entry.to_bytes()).gain_range == [1.0, 1.0]
    with pytest.raises(DamagedEntryError, match="range"):
        Entry.from_bytes(replace(entry, gain_range=gains).to_bytes())


def test_an_uncertain_large_gain_is_called_worth_measuring():
    text = printed(kernel("unsure", 1100, 1000, (0.95, 1.2)))
    assert "worth measuring" in text
    assert "nothing worth applying" not in text


def test_a_tie_sends_nobody_off_to_rebuild():
    text = printed(kernel("unsure", 1050, 1000, (0.95, 1.08)))
    assert "nothing worth applying" in text
    assert "0.95-1.08" in text
    assert "rebuild" not in text
    assert "rebuild: patch" in printed(kernel("sure", 1100, 1000, (1.05, 1.2)))


def test_a_total_counts_only_what_is_worth_applying_and_leads_with_stock_routes(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("LINES", "24")
    tie = kernel("big " + "x" * 30, 9000, 8990, (1.0, 1.01), "bank")
    refuted = kernel("refuted", 500, 100, (4.0, 6.0), "bank").refuted("It is slower.")
    own = kernel("own", 300, 200, (1.4, 1.6), "own-kernel")
    bank = kernel("bank", 200, 150, (1.2, 1.4), "bank")
    assert Report("chip", (tie, refuted), ()).gain_range == (1, 1)
    for kernels, gains in [((tie, refuted), (1, 1)), ((own,), (1, 1.5))]:
        report = Report("chip", kernels, ())
        assert (report.stock_gain, report.gain) == gains
        assert "a stock server has nothing to apply" in printed(*kernels).splitlines()[-1]
    report = Report("chip", (tie, refuted, own, bank), ())
    assert (report.stock_gain, report.gain) == pytest.approx((10_000 / 9950, 10_000 / 9850))
    assert report.totals["simulated"]["stock_gain"] == report.stock_gain
    text = printed(*report.kernels, top=1)
    assert "Total, simulated: 1.005x stock, 1.015x in all" in text
    assert text.splitlines()[-1] == "Verdict: a stock server gains 1.005x, simulated, by bank."
    assert max(map(len, printed(*report.kernels).splitlines())) <= 100
    assert "…" not in text


def test_a_gain_over_a_kernel_that_no_timing_covers_is_only_worth_measuring():
    op = tilefwk.make_op(kind="matmul", dtype="bf16", m=4096, n=5120, k=25600, trans_b=True)
    report = tilefwk.tune(tilefwk.make_workload([op], "910B4"), direct=True)
    (result,) = report.kernels
    assert (result.gain > 1.5, result.gain_range[0], result.is_worth_measuring) == (True, 1, True)
    assert report.advice[0].action.startswith("Worth measuring")
