"""The gate of `compare` and a schedule's alarm fire on a slower profile, and on nothing else."""

import csv
import shlex

import pytest

from support.cli import run, run_json
from support.reference import shared
from support.server_profiles import forward, rows_of, saved, saved_ranks
from tilefwk.dashboard.schedules import read_regressions
from tilefwk.report.spending import spending_by_row
from tilefwk.schedules.definitions import Schedule, TuneJob, remove_schedule, save_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.regressions import WatchedProfile, watch
from tilefwk.schedules.triggers import parse_trigger
from tilefwk.serving.targets import resolve_setup
from tilefwk.storage.database import Database
from tilefwk.workload import load

GATE = ("--fail-above", 2)
DAY_US = 86_400e6


def test_steps_without_ids_are_found_and_counted():
    four, six = (shared(f"cases/serving/{n}_steps.csv") for n in ("four", "six_faster"))
    found = run_json("compare", four, six, *GATE)
    figures = [found[key] for key in ("old_steps", "new_steps", "old_us", "new_us")]
    assert figures == [4, 6, 110, 95]
    assert "6 and 4 decode steps" in run("compare", six, four, *GATE, code=4).stdout


def test_the_gate_asks_for_steps_that_the_rows_do_not_show(tmp_path):
    old = saved(tmp_path / "old.csv", rows_of(forward()[:-1] * 3))
    new = saved(tmp_path / "new.csv", rows_of(forward(matmul_us=123.0)[:-1] * 2))
    assert "--steps OLD,NEW" in run("compare", old, new, *GATE, code=2).stderr
    run("compare", old, new, *GATE, "--steps", "3,2", code=4)


def test_prefill_and_decode_are_compared_apart(tmp_path):
    def profile(name, prefills, decodes, decode_us):
        launches = forward(512, matmul_us=900.0) * prefills + forward(matmul_us=decode_us) * decodes
        return saved(tmp_path / name, rows_of(launches))

    old = profile("old.csv", 2, 2, 100.0)
    assert run_json("compare", old, profile("mix.csv", 3, 1, 100.0), *GATE)["change_us"] == 0
    assert (
        "of decode" in run("compare", old, profile("slow.csv", 1, 9, 123.0), *GATE, code=4).stderr
    )


def under_load(path, small, large, slower=1.0):
    """Save decode steps of 8 and of 64 requests; the larger take half as long again."""
    launches = forward(8, 8, matmul_us=100.0 * slower) * small
    return saved(path, rows_of(launches + forward(64, 64, matmul_us=150.0 * slower) * large))


def test_more_load_is_no_regression_and_less_load_hides_none(tmp_path):
    quiet, busy = under_load(tmp_path / "a.csv", 6, 2), under_load(tmp_path / "b.csv", 2, 7)
    found = run_json("compare", quiet, busy, *GATE)
    assert found["change_us"] == 0 and "batch sizes" in found["notes"][0]
    assert run_json("compare", under_load(tmp_path / "c.csv", 4, 0), busy, *GATE)["change_us"] == 0
    run("compare", busy, under_load(tmp_path / "d.csv", 6, 2, slower=1.05), *GATE, code=4)


def test_the_gate_does_not_judge_inputs_without_a_common_batch_size(tmp_path):
    quiet, busy = under_load(tmp_path / "a.csv", 3, 0), under_load(tmp_path / "b.csv", 0, 3)
    assert "same load" in run("compare", quiet, busy, *GATE, code=2).stderr


def test_the_alarm_holds_each_batch_size_to_itself(tmp_path):
    def alarms(*paths):
        workloads = [load(path, "910B2") for path in paths]
        spent = [spending_by_row(each, resolve_setup({}).target_for(each)) for each in workloads]
        return watch([WatchedProfile(each, moment) for moment, each in enumerate(spent)], {})[0]

    quiet, busy = under_load(tmp_path / "a.csv", 6, 2), under_load(tmp_path / "b.csv", 2, 6)
    assert alarms(quiet, busy) == []
    assert len(alarms(busy, under_load(tmp_path / "c.csv", 6, 2, slower=1.05))) == 1


def test_one_slower_device_of_many_fails_the_gate(tmp_path):
    def profile(name, last_us):
        times = enumerate([100.0] * 15 + [last_us])
        rows = [row for at, us in times for row in rows_of(forward(matmul_us=us), Device_id=at)]
        return saved(tmp_path / name, rows)

    done = run("compare", profile("a.csv", 100.0), profile("b.csv", 110.0), *GATE, code=4)
    assert "rank 15" in done.stderr


def test_the_rank_that_got_slower_is_blamed_and_not_those_that_wait(tmp_path):
    even = rows_of(forward(all_reduce_us=20.0))
    waits, slow = rows_of(forward(all_reduce_us=71.0)), rows_of(forward(8, 8, 8, 150.0, 20.0))
    old, new = saved_ranks(tmp_path / "a", even, even), saved_ranks(tmp_path / "b", waits, slow)
    found = run_json("compare", old, new)
    assert (found["rank"], found["kernels"][0]["part"]) == (1, "kernel")


def test_the_first_collectives_wait_for_other_profilers_is_no_slowdown(tmp_path):
    launches = forward(all_reduce_us=9.0) * 2
    old = saved(tmp_path / "old.csv", rows_of(launches))
    launches[1] = (*launches[1][:3], 14_000.0, launches[1][4])
    assert run_json("compare", old, saved(tmp_path / "b.csv", rows_of(launches)))["change_us"] == 0


def test_an_import_keeps_its_count_of_steps(tmp_path):
    three = saved(tmp_path / "three.csv", rows_of(forward() * 3))
    run("import", three, "--soc", "910B2", "-o", tmp_path / "three.yaml")
    slow = saved(tmp_path / "one.csv", rows_of(forward(matmul_us=200.0)))
    assert "3 and 1 steps" in run("compare", tmp_path / "three.yaml", slow, *GATE, code=4).stdout


class Watched:
    def __init__(self, folder):
        self.folder = folder
        job = TuneJob(path=str(folder), soc="910B2", trials=0)
        self.schedule = Schedule(
            name="nightly", job=job, trigger=parse_trigger(None, "1d", None, 0)
        )
        save_schedule(self.schedule)

    def arrives(self, name, matmul_us, day=0, **shape):
        launches = forward(matmul_us=matmul_us, **shape) * 2
        saved(self.folder / name, rows_of(launches, start_us=day * DAY_US + 0.125))

    def rename(self, name, other):
        (self.folder / other).write_bytes((self.folder / name).read_bytes())
        (self.folder / name).unlink()

    def alarms(self):
        found = run_schedule(self.schedule).regressions
        with Database() as database:
            assert [each["text"] for each in read_regressions(database)] == [
                f["text"] for f in found
            ]
        return found


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path / "incoming")


@pytest.mark.parametrize("has_baseline", [False, True])
def test_a_file_that_was_read_half_copied_is_no_baseline(watched, has_baseline):
    with shared("data/profiles/p05_cnn_910b_kernel_details.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    if has_baseline:
        saved(watched.folder / "a.csv", rows)
    for count in (len(rows) // 5, len(rows)):
        saved(watched.folder / "b.csv", rows[:count])
        assert watched.alarms() == []


def test_a_profile_is_known_by_its_content(watched):
    for name, matmul_us in (("slow.csv", 200.0), ("fast.csv", 100.0)):
        watched.arrives(name, matmul_us)
        assert watched.alarms() == []
    watched.rename("slow.csv", "z.csv")
    assert watched.alarms() == []
    away = watched.folder.rename(watched.folder.with_name("away"))
    assert watched.alarms() == []
    away.rename(watched.folder)
    assert watched.alarms() == []


def test_an_alarm_stands_until_a_newer_profile_decides(watched):
    watched.arrives("a.csv", 100.0, day=1)
    watched.arrives("b.csv", 200.0, day=2)
    assert len(watched.alarms()) == 1
    watched.rename("a.csv", "baseline.csv")
    (found,) = watched.alarms()
    assert [(each["old_us"], each["new_us"]) for each in found["grown"]] == [(100, 200)]
    assert run_json(*shlex.split(found["command"])[1:])["change_us"] == 1600
    watched.arrives("c.csv", 300.0, day=3)
    watched.arrives("d.csv", 100.0, day=4)
    assert watched.alarms() == []
    watched.arrives("found_again.csv", 900.0, day=0)
    assert watched.alarms() == []


def test_a_file_that_is_recorded_anew_is_compared_with_its_old_self(watched):
    for day, matmul_us, count in ((1, 100.0, 0), (2, 200.0, 1)):
        watched.arrives("latest.csv", matmul_us, day)
        assert len(watched.alarms()) == count


def test_another_batch_is_no_regression_and_hides_none(watched):
    watched.arrives("a.csv", 100.0, day=1)
    watched.arrives("large.csv", 400.0, day=2, tokens=64, requests=64)
    assert watched.alarms() == []
    watched.arrives("b.csv", 150.0, day=3)
    assert "than a.csv" in watched.alarms()[0]["text"]


def test_a_new_schedule_under_an_old_name_starts_clean(watched):
    watched.arrives("a.csv", 100.0, day=1)
    watched.arrives("b.csv", 200.0, day=2)
    assert len(watched.alarms()) == 1
    (watched.folder / "a.csv").unlink()
    save_schedule(watched.schedule, replace=True)
    assert len(watched.alarms()) == 1
    remove_schedule("nightly")
    save_schedule(watched.schedule)
    with Database() as database:
        assert read_regressions(database) == []
    assert watched.alarms() == []


def test_ranks_that_lie_side_by_side_are_each_compared_with_their_own(watched):
    def capture(day, *times_us):
        ranks = (rows_of(forward(matmul_us=us), start_us=day * DAY_US + 0.125) for us in times_us)
        saved_ranks(watched.folder, *ranks, suffix=f"{day}_")

    capture(1, 100.0, 200.0)
    assert watched.alarms() == []
    capture(2, 100.0, 300.0)
    (found,) = watched.alarms()
    assert "rank1_2_" in found["new"]
