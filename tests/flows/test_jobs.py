"""What each scheduled job does, without Prefect."""

import json
import time

import pytest
from sqlalchemy import func, select

import tilefwk
from support.cli import ATTENTION, GRAPH, MATMUL, write_ops
from support.tunes import newest_run
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.schedules.definitions import (
    AlreadyRunningError,
    MissesJob,
    RetentionJob,
    Schedule,
    TuneJob,
    VerifyJob,
    only_run_of,
)
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.triggers import Interval
from tilefwk.sim.calibrations import save_calibration
from tilefwk.sim.constants import Calibration
from tilefwk.storage import tables
from tilefwk.storage.database import Database
from tilefwk.storage.usage import Miss, costliest_misses, queue_misses

SOC = "910B2"


def schedule_of(job):
    return Schedule(name=job.kind, job=job, trigger=Interval(seconds=60, anchor=0))


def run_job(job):
    return run_schedule(schedule_of(job))


def changes(summary):
    return {row["file"]: row["change"] for row in summary.rows}


def sources(*ops, **options):
    with tilefwk.open_cache(**options) as cache:
        return [cache.lookup(tilefwk.make_op(**op), SOC).source for op in ops]


def tune(folder, *ops):
    return tilefwk.tune(tilefwk.load(write_ops(folder, ops)), direct=True, trials=0)


def count(table):
    with Database() as database:
        return database.rows(select(func.count()).select_from(table))[0][0]


def calibrate(factor):
    target = Target(find_chip(SOC))
    constants = kind_named("matmul").constants(target)
    name = next(iter(constants))
    values = {"matmul": {name: constants[name] * factor}}
    save_calibration(Calibration(name="lab", npu_arch=target.chip.npu_arch, values=values))


def test_a_folder_is_tuned_past_bad_files_and_changes_are_told(database_url, tmp_path):
    folder = tmp_path / "drop"
    folder.mkdir()
    job = TuneJob(path=str(folder), trials=0)
    assert not run_job(job).has_failed
    header = {key: value for key, value in ATTENTION.items() if "lens" not in key} | {"soc": SOC}
    log = folder / "batches.jsonl"
    log.write_text(json.dumps(header) + '\n{"q_lens": 1, "kv_lens": [900]}\n{"q_lens": 1, "kv_l')
    (folder / "a-half.json").write_text('{"soc": "910B2", "ops": [{"ki')
    (folder / ".copying.json").write_text("{")
    leaving = write_ops(folder, [MATMUL], name="leaving.json")
    write_ops(folder, [MATMUL], name="same.json")
    first = run_job(job)
    assert first.headline == "Files: 3 new, 1 failed. Kernels searched: 2."
    assert newest_run(tables.runs.c.command == "schedule tune").status == "completed with failures"

    log.write_text(log.read_text() + 'ens": [5000]}\n')
    write_ops(folder, [MATMUL | {"m": 64}], name="a-half.json")
    leaving.unlink()
    second = run_job(job)
    assert changes(second) == {
        "a-half.json": "new",
        "batches.jsonl": "changed",
        "leaving.json": "gone",
        "same.json": "unchanged",
    }
    grown = next(row for row in second.rows if row["change"] == "changed")
    assert (grown["kernels"], grown["searched"]) == (2, 1)
    assert grown["previous_us"] < grown["time_us"]


def test_a_job_whose_only_input_is_gone_is_recorded_as_failed(tmp_path):
    assert run_job(TuneJob(path=str(tmp_path / "gone.yaml"))).has_failed
    assert (newest_run().command, newest_run().status) == ("schedule tune", "failed")


def test_a_job_that_raises_is_recorded_as_failed():
    with pytest.raises(tilefwk.InputError):
        run_job(MissesJob(budget_seconds=1, calibration="deleted"))
    assert newest_run().status == "failed"
    assert "deleted" in newest_run().error


def test_misses_are_tuned_costliest_first_within_the_budget(database_url):
    small, large = MATMUL, MATMUL | {"m": 4096, "dtype": "fp16"}
    assert sources(small, large, GRAPH) == ["default"] * 3
    assert "Left for later: 2" in run_job(MissesJob(budget_seconds=0, trials=0)).headline
    assert [each == "cache" for each in sources(small, large, read_only=True)] == [False, True]
    assert "Misses tuned: 2" in run_job(MissesJob(budget_seconds=600, trials=0)).headline
    assert sources(small, large, GRAPH) == ["cache"] * 3
    assert count(tables.misses) == 0


def test_a_miss_that_cannot_be_read_blocks_no_other():
    sources(MATMUL)
    with Database() as database:
        with database.writing() as connection:
            queue_misses(connection, [Miss("0", "0", "odd", "matmul", SOC, 1, 1e9, {"op": {}})])
        summary = run_job(MissesJob(budget_seconds=0, trials=0))
        assert [row["outcome"] for row in summary.rows] == ["invalid", "tuned"]
        assert costliest_misses(database, 10) == []


def test_a_search_that_breaks_fails_the_run_and_its_miss_stays_queued():
    def broken_runner(pieces):
        raise MemoryError

    sources(MATMUL)
    assert run_schedule(schedule_of(MissesJob(budget_seconds=60)), broken_runner).has_failed
    assert count(tables.misses) == 1


def test_entries_are_tuned_again_for_each_new_calibration(database_url, tmp_path):
    tune(tmp_path, MATMUL, ATTENTION)
    job = MissesJob(budget_seconds=600, trials=0, calibration="lab")
    for factor in (1.1, 1.2):
        calibrate(factor)
        assert sources(MATMUL, calibration="lab", read_only=True) != ["cache"]
        assert "tuned again: 1." in run_job(job).headline
        assert sources(MATMUL, calibration="lab", read_only=True) == ["cache"]
        assert run_job(job).rows == []
    assert sources(MATMUL, ATTENTION) == ["cache"] * 2


def test_verifying_fails_on_a_damaged_entry(tmp_path):
    tune(tmp_path, MATMUL)
    assert not run_job(VerifyJob()).has_failed
    with Database() as database, database.writing() as connection:
        connection.execute(tables.entries.update().values(blob=b"torn"))
    assert run_job(VerifyJob()).has_failed
    assert newest_run().status == "failed"
    assert len(newest_run().summary["rows"]) == 1


def test_retention_drops_old_history_and_a_repeat_stays_free(database_url, tmp_path, monkeypatch):
    job = TuneJob(path=str(write_ops(tmp_path, [MATMUL])))
    run_job(job)
    sources(MATMUL)
    nothing = "Removed: runs 0, searches' trials 0, lookup counters 0."
    assert run_job(RetentionJob(keep_seconds=3600)).headline == nothing
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert run_job(RetentionJob(keep_seconds=3600)).headline == nothing.replace("0", "1")
    assert count(tables.results) == 0
    assert "trials 0" in run_job(RetentionJob(keep_seconds=3600)).headline
    assert run_job(job).headline == "Files: 1 unchanged. Kernels searched: 0."


def test_runs_of_one_schedule_never_overlap():
    with only_run_of(schedule_of(VerifyJob())):
        with pytest.raises(AlreadyRunningError):
            run_job(VerifyJob())
        assert not run_job(RetentionJob(keep_seconds=60)).has_failed
    assert not run_job(VerifyJob()).has_failed
