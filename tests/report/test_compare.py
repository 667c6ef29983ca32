"""`compare`, and the regressions that a schedule finds."""

import csv
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk
from support.cli import ADD, MATMUL, run, run_json, write_ops
from support.profiles import csv_text, row, step
from support.reference import shared
from tilefwk.report.comparison import compare, compare_workloads
from tilefwk.report.spending import Slice, Spending, Spent
from tilefwk.schedules.definitions import Schedule, TuneJob
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.triggers import parse_trigger
from tilefwk.serving.targets import resolve_setup
from tilefwk.workload import write_workload
from tilefwk.workload.loading import load_to_compare

P01 = "data/profiles/p01_llm_train_cann83_kernel_details.csv"


def saved(path, rows):
    path.write_text(csv_text(rows))
    return path


def compared(old, new, steps=None):
    workloads = (tilefwk.load(each, "910B2") for each in (old, new))
    return compare_workloads(*workloads, resolve_setup(None, None), steps)


def slowed(rows, op_type, factor):
    longer = lambda each: {"Duration(us)": str(float(each["Duration(us)"]) * factor)}  # noqa: E731
    return [each | longer(each) if each["Type"] == op_type else each for each in rows]


def test_a_slower_kernel_of_a_real_profile_comes_first_and_fails_a_limit(tmp_path):
    old = shared(P01)
    with old.open(newline="") as file:
        new = saved(tmp_path / "new.csv", slowed(list(csv.DictReader(file)), "SwiGluGrad", 2.5))
    limit = ("--soc", "910B4", "--fail-above", 1)
    assert run_json("compare", old, old, *limit)["change_us"] == 0
    done = run("compare", old, new, *limit, code=4)
    assert "SwiGluGrad" in done.stderr
    first, second = compared(old, new).kernels[:2]
    assert ("SwiGluGrad" in first.name, first.change) == (True, "slower")
    assert first.new_us == pytest.approx(2.5 * first.old_us)
    assert first.change_us == pytest.approx(1.5 * first.old_us * first.old_count)
    assert second.change == "same" or "SwiGluGrad" in second.name


def test_slower_is_told_from_more_often_new_and_gone(tmp_path):
    matmul, add, collective, other_add, _, convolution = step()
    rows = [matmul | {"Name": "renamed_17"}, add, other_add, add, other_add]
    rows += slowed([collective], "hcom_allReduce_", 3) + slowed([convolution], "Conv2D", 0.5)
    rows += [row("Sigmoid", "8192,1024", "8192,1024", 1700, 150)]
    comparison = compared(saved(tmp_path / "a.csv", step()), saved(tmp_path / "b.csv", rows))
    assert [(each.change, each.part, each.change_us) for each in comparison.kernels] == [
        ("slower", "communication", 240),
        ("new", "kernel", 150),
        ("gone", "kernel", -100.125),
        ("more often", "kernel", 80),
        ("faster", "unmodelled", pytest.approx(-10.0625, abs=1e-3)),
        ("same", "kernel", 0),
    ]
    assert comparison.old_wall_clock.idle_us == pytest.approx(100)


def test_profiles_with_different_numbers_of_steps_are_compared_per_step(tmp_path):
    def steps(count, is_named=True):
        rows = [
            each | {"Step Id": at} if is_named else each for at in range(count) for each in step()
        ]
        return saved(tmp_path / f"{count}{is_named}.csv", rows)

    comparison = compared(steps(1), steps(3))
    assert (comparison.is_per_step, comparison.change_us) == (True, 0)
    assert {each.change for each in comparison.kernels} == {"same"}
    unnamed = steps(2, False), steps(3, False)
    assert "--steps" in compared(*unnamed).notes[0]
    assert compared(*unnamed, steps=(2, 3)).change_us == 0


def test_a_measured_time_is_never_set_against_a_simulated_one(tmp_path):
    profile = saved(tmp_path / "a.csv", step())
    workload = tilefwk.load(profile, "910B2")
    write_workload(workload, tmp_path / "imported.yaml")
    imported = compared(profile, tmp_path / "imported.yaml")
    assert (imported.timing, imported.change_us) == ("measured", 0)
    mixed = compared(
        profile, write_ops(tmp_path, [op.identity() | {"count": op.count} for op in workload.ops])
    )
    assert (mixed.timing, mixed.change_us) == ("simulated", 0)
    assert "both sides are simulated" in mixed.notes[0]


def test_workloads_show_in_the_terminal_and_bad_limits_are_refused(tmp_path):
    old = write_ops(tmp_path, [ADD, MATMUL], name="old.json")
    new = write_ops(tmp_path, [ADD | {"name": "[bold]x", "count": 3}, MATMUL], name="new.json")
    (line,) = [each for each in run("compare", old, new).stdout.splitlines() if "[bold]x" in each]
    assert "1 to 3" in line
    assert "more often" in line
    assert "--fail-above" in run("compare", old, new, "--fail-above", "nan", code=2).stderr


SIDES = st.dictionaries(st.sampled_from("abcde"), st.tuples(st.integers(1, 9), st.floats(0, 1e6)))


@given(SIDES, SIDES, st.integers(1, 4), st.integers(1, 4))
def test_the_kernels_changes_add_up_to_the_totals(old, new, old_steps, new_steps):
    def spending(side, steps):
        kernels = {name: Spent(name, "kernel", *figures) for name, figures in side.items()}
        return Spending("", "measured", (Slice(kernels, steps),))

    comparison = compare(spending(old, old_steps), spending(new, new_steps))
    changes = [each.change_us for each in comparison.kernels]
    assert math.fsum(changes) == pytest.approx(comparison.new_us - comparison.old_us, abs=0.1)
    assert changes == sorted(changes, key=abs, reverse=True)


def test_a_schedule_compares_each_new_profile_with_the_one_before(tmp_path):
    folder = tmp_path / "incoming"
    folder.mkdir()
    job = TuneJob(path=str(folder), soc="910B2", trials=0)
    schedule = Schedule(name="nightly", job=job, trigger=parse_trigger(None, "1d", None, 0))

    def arrives(name, rows, moment):
        os.utime(saved(folder / name, rows), (moment, moment))

    arrives("monday.csv", step(), 1)
    assert run_schedule(schedule).regressions == []
    (folder / "monday.csv").unlink()
    arrives("tuesday.csv", slowed(step(), "Sigmoid", 2), 2)
    summary = run_schedule(schedule)
    (found,) = summary.regressions
    assert "tuesday.csv takes 6.6% more time than monday.csv" in summary.headline
    assert "Sigmoid" in found["kernel"]
    assert found["hash"] == tilefwk.replay(tilefwk.load(found["new"], "910B2")).kernels[2].hash
    assert run_schedule(schedule).regressions == [found]
    arrives("tuesday.csv", step(), 3)
    assert run_schedule(schedule).regressions == []


def test_profiles_need_no_chip_and_differing_chips_are_named(tmp_path):
    old = saved(tmp_path / "old.csv", step())
    new = saved(tmp_path / "new.csv", slowed(step(), "Sigmoid", 3))
    assert run_json("compare", old, new)["change_us"] == pytest.approx(200.25)
    first, second = (write_ops(tmp_path, [MATMUL], soc, name=soc) for soc in ("910B2", "910B4"))
    loaded = load_to_compare((old, second), None, {})
    assert [each.chip.name for each in loaded] == ["Ascend910B4"] * 2
    loaded = load_to_compare((first, second), None, {})
    assert "chips differ" in compare_workloads(*loaded, resolve_setup(None, None)).notes[0]


def test_collectives_match_whatever_the_numbers_of_their_launches(tmp_path):
    def profile(group, time_us):
        names = (f"hcom_allReduce__{group}_{launch}_1" for launch in range(2))
        rows = [row(name, None, None, 0.125, time_us, "COMMUNICATION") for name in names]
        return saved(tmp_path / f"{group}.csv", rows)

    (kernel,) = compared(profile(123, 100.0), profile(77, 150.0)).kernels
    assert (kernel.change, kernel.change_us) == ("slower", 100)
