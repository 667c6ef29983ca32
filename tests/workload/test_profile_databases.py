"""The profiler's SQLite file gives what its CSV gives."""

import random
from dataclasses import replace

import pytest

from support.profile_databases import write_database
from support.profiles import START_US, csv_text, step
from support.reference import shared
from tilefwk.base.errors import InputError
from tilefwk.workload import load


def both(tmp_path, rows, *options):
    (tmp_path / "rows.csv").write_text(csv_text(rows))
    database = write_database(tmp_path / "a b?#%.db", rows, *options)
    return load(database, "910B2"), load(tmp_path / "rows.csv", "910B2")


def launches(workload):
    rows = workload.profile.launches
    groups = [
        (g.op_type, g.unit, g.op_index, g.on_ai_core and (g.block_dim, dict(g.pipe_shares)))
        for g in rows.groups
    ]
    columns = rows.group_indices, rows.starts_us, rows.durations_us, rows.context_indices
    return [(*groups[g], *times, rows.contexts[c]) for g, *times, c in zip(*columns, strict=True)]


@pytest.mark.parametrize("version", ["1.0", "1.2"])
def test_it_gives_the_same_workload_as_the_csv(tmp_path, version, caplog):
    ours, text = both(tmp_path, step(), version)
    assert (ours.ops, ours.skipped) == (text.ops, text.skipped)
    assert replace(ours.profile, launches=None) == replace(text.profile, launches=None)
    assert launches(ours) == launches(text)
    assert launches(ours)[0][3] == (24, {"aic_mac": 0.5, "aic_mte2": pytest.approx(0.25, 1e-4)})
    assert not caplog.text


def test_rows_keep_their_order_and_steps(tmp_path):
    starts = f"(7, {START_US * 1000}), (8, {(START_US + 1400) * 1000})"
    steps = f"CREATE TABLE STEP_TIME (id, startNs); INSERT INTO STEP_TIME VALUES {starts}"
    rows = [each | {"Step Id": "7" if at < 3 else "8"} for at, each in enumerate(step())]
    for workload in both(tmp_path, rows[::-1], "1.0", steps):
        launches = workload.profile.launches
        indices = zip(launches.group_indices, launches.context_indices, strict=True)
        found = [(launches.groups[g].op_type, launches.contexts[c][0]) for g, c in indices]
        assert found == [(each["Type"], each["Step Id"]) for each in rows]
        assert sorted(workload.profile.launches.steps) == ["7", "8"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_collective_that_is_listed_twice_counts_once(tmp_path, order):
    rows = [*step(), step()[2] | {"Name": "AivKernel", "Block Dim": "8"}][::order]
    for workload in both(tmp_path, rows):
        (collective,) = (each for each in workload.skipped if "communication" in each.reason)
        assert (collective.count, collective.measured_us) == (1, 120)
        assert workload.profile.total_us == 1520.5


def test_of_several_devices_each_is_a_rank(tmp_path, caplog):
    rows = [each | {"Device_id": device} for device in "05" for each in step()]
    for workload in both(tmp_path, rows):
        assert workload.profile.total_us == 2 * 1520.5
        assert [(each.rank, each.compute_us) for each in workload.profile.ranks] == [
            (0, 1400.5),
            (5, 1400.5),
        ]
    assert not caplog.text


def test_reading_leaves_the_folder_as_it_was(tmp_path):
    path = write_database(tmp_path / "msprof_1.db", step(), "1.0", "PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    assert len(load(tmp_path, "910B2").ops) == 3
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("DROP TABLE TASK; CREATE TABLE StepTraceTime (step)", "no table TASK.*analysis.db"),
        ("ALTER TABLE TASK RENAME endNs TO stop", "no column endNs"),
        ("DELETE FROM COMPUTE_TASK_INFO; DELETE FROM COMMUNICATION_OP", "no rows"),
    ],
)
def test_a_database_without_kernels_gets_the_cause(tmp_path, statement, words):
    with pytest.raises(InputError, match=words):
        load(write_database(tmp_path / "x.db", step(), "1.0", statement), "910B2")


def test_a_task_that_ends_before_it_starts_is_named(tmp_path):
    damage = "UPDATE TASK SET endNs = 0 WHERE globalTaskId = 1"
    workload = load(write_database(tmp_path / "x.db", step(), "1.0", damage), "910B2")
    assert workload.skipped[-1].reason.startswith("row 2 has no duration")


def test_any_damage_is_read_or_refused(tmp_path):
    path, chance = write_database(tmp_path / "x.db", step()), random.Random(0)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="damaged or cut short"):
        load(path, "910B2")
    used = [at for at, byte in enumerate(whole) if byte]
    for _ in range(100):
        data = bytearray(whole)
        data[chance.choice(used)] = chance.randrange(256)
        path.write_bytes(data)
        try:
            assert load(path, "910B2").profile.total_us >= 0
        except InputError as error:
            assert error.file and error.fix


def test_real_databases():
    folder = shared("data/profiles")
    profile = load(next(folder.glob("p12_*.db")), "910B2").profile
    rows = list(zip(profile.launches.group_indices, profile.launches.durations_us, strict=True))
    collectives_us = [time_us for at, time_us in rows if profile.launches.groups[at].communicates]
    assert (len(rows), len(collectives_us), profile.launches.steps) == (191, 4, ("50",))
    assert sum(collectives_us) == pytest.approx(98_590.190, abs=1e-3)
    assert profile.total_us == pytest.approx(98_590.190 + 8_915.634, abs=1e-3)
    with pytest.raises(InputError, match="24 cube cores at 1800 MHz"):
        load(next(folder.glob("p12_*.db")))
    with pytest.raises(InputError, match=r"level 0.*Level1"):
        load(next(folder.glob("p13_*.db")), "910B2")
