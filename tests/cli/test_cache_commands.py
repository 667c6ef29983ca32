import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import update

import tilefwk
from support.cli import ADD, GRAPH, MATMUL, run, run_json, write_ops
from tilefwk.cache.bundle import read_bundle, write_bundle
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.sim.calibrations import save_calibration
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries
from tilefwk.storage.inventory import Selection
from tilefwk.storage.tables import entries
from tilefwk.upkeep.bundles import export_bundle, import_bundle
from tilefwk.upkeep.pruning import prune
from tilefwk.upkeep.verification import verify_store


def tune(folder, *ops, **options):
    workload = tilefwk.load(write_ops(folder, ops))
    return workload, tilefwk.tune(workload, direct=True, **{"trials": 0} | options)


def test_list_show_and_stats(tmp_path, database_url):
    workload, report = tune(tmp_path, ADD, MATMUL | {"name": "[red]100%\x1b[2J"})
    tilefwk.replay(workload)
    matmul = report.kernels[1]
    (listed,) = run_json("cache", "list", "--name", "%", "--soc", "910b2")["entries"]
    assert (listed["hash"], listed["tiling"]) == (matmul.hash, matmul.tiling)
    shown = run("cache", "show", matmul.hash[:6]).stdout
    assert "[red]100%?[2J" in shown
    assert "args_format={i0*}{i1*}{o0*}{ws*}{t}" in shown
    stats = run_json("cache", "stats")
    assert (stats["entries"], stats["hit_rate"]) == (2, "2/2")
    assert "secret" not in stats["store"]


def test_why_names_the_fields_that_differ(tmp_path):
    tune(tmp_path, ADD, MATMUL, MATMUL | {"m": 8, "n": 8})
    wanted = write_ops(tmp_path, [ADD, MATMUL | {"k": 1024}, GRAPH], name="wanted.json")
    printed = run("cache", "why", wanted).stdout
    assert "  k: 1024 here, 640 there" in printed
    assert "the store has no graph entry" in printed
    assert "2 of 3" in printed
    misses = run_json("cache", "why", wanted, "--soc", "910B2,clock_mhz=1700")["misses"]
    assert misses[0]["differences"] == [{"field": "chip.clock_mhz", "wanted": 1700, "stored": 1800}]


def test_verify_finds_a_regression_and_edited_columns_and_prune_removes_them(tmp_path):
    _, report = tune(tmp_path, ADD, MATMUL, MATMUL | {"m": 8})
    flattered, edited, _ = (kernel.hash for kernel in report.kernels)
    with Database() as database:
        entry = read_entries(database, [flattered])[flattered]
        with database.writing() as connection:
            keep_better(connection, [replace(entry, time_us=entry.time_us / 2)])
            connection.execute(update(entries).where(entries.c.hash == edited).values(time_us=0))
    found = {each["hash"]: each["what"] for each in run_json("cache", "verify", code=1)["problems"]}
    assert "regression" in found.pop(flattered)
    assert "time_us" in found.pop(edited)
    assert not found
    assert "removed: 2" in run("cache", "prune", "--damaged").stdout
    assert "1 checked, 0 damaged" in run("cache", "verify").stdout


def test_a_graph_keeps_its_kernels_from_being_pruned(tmp_path, database_url):
    workload, _ = tune(tmp_path, GRAPH, MATMUL | {"m": 8})
    with Database() as database:
        pruned = prune(database, Selection(kind="matmul"))
        assert (len(pruned.removed), pruned.kept_for_graphs) == (1, 1)
        assert [kernel.is_miss for kernel in tilefwk.replay(workload).kernels] == [False, True]
        assert len(prune(database, Selection(), dry_run=True).removed) == 3
        assert verify_store(database).checked == 3


def test_prune_needs_a_selection():
    assert "nothing is selected" in run("cache", "prune", code=2).stderr


def test_entries_are_stale_once_their_calibration_is_gone(tmp_path):
    workload, _ = tune(tmp_path, MATMUL)
    shipped = kind_named("matmul").constants(Target(workload.chip))
    slower = {name: value * 1.01 for name, value in shipped.items()}
    saved = save_calibration(Calibration("lab", 2201, {"matmul": slower}))
    tune(tmp_path, MATMUL, calibration="lab")
    with Database() as database:
        assert (verify_store(database).stale, verify_store(database).problems) == (0, ())
        saved.unlink()
        assert verify_store(database).stale == 1
        assert len(prune(database, Selection(), stale=True).removed) == 1
    tilefwk.replay(workload, strict=True)


def test_a_bundle_moves_entries_and_the_better_one_stays(tmp_path, database_url):
    other = {"TILEFWK_DB": f"sqlite:///{tmp_path}/other.db"}
    workload, good = tune(tmp_path, ADD, GRAPH, trials=4)
    tune(tmp_path, GRAPH, evaluations=1, url=other["TILEFWK_DB"])
    run("cache", "export", tmp_path / "good")
    run("cache", "export", tmp_path / "poor", "--kind", "graph", env=other)
    assert run_json("cache", "import", tmp_path / "poor") == {"added": 0, "improved": 0, "kept": 3}
    merged = run_json("cache", "import", tmp_path / "good", env=other)
    assert (merged["added"], merged["improved"] > 0) == (1, True)
    for url in (database_url, other["TILEFWK_DB"]):
        assert tilefwk.replay(workload, strict=True, url=url).time_us == good.time_us
        with Database(url) as database:
            assert verify_store(database).problems == ()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    url = f"sqlite:///{folder}/source.db"
    tune(folder, ADD, MATMUL, url=url)
    with Database(url) as database:
        export_bundle(database, Selection(), folder / "whole")
    return folder / "whole"


@given(st.data())
def test_any_flipped_or_cut_bundle_is_refused_and_imports_nothing(bundle, home, data):
    whole = bytearray(bundle.read_bytes())
    at = data.draw(st.integers(0, len(whole) - 1) | st.integers(0, 40))
    whole[at] ^= data.draw(st.integers(1, 255))
    (broken := bundle.with_name("broken")).write_bytes(
        whole[: data.draw(st.sampled_from([at, None]))]
    )
    with Database() as database, pytest.raises(tilefwk.InputError, match="broken"):
        import_bundle(database, broken)
    assert not home.exists()


def test_a_bundle_that_claims_a_false_time_is_refused(bundle, home):
    first, second = read_bundle(bundle)
    write_bundle(false := bundle.with_name("false"), [first, replace(second, time_us=0.01)])
    with Database() as database, pytest.raises(tilefwk.InputError, match="entry 2: regression"):
        import_bundle(database, false)
    assert not home.exists()


@pytest.mark.parametrize("held", [1, 2, 3])
def test_a_bundle_is_imported_whole_whether_or_not_memory_holds_it(bundle, home, monkeypatch, held):
    monkeypatch.setattr("tilefwk.upkeep.bundles._MOST_HELD_ENTRIES", held)
    first, second = read_bundle(bundle)
    write_bundle(false := bundle.with_name("false"), [first, replace(second, time_us=0.01)])
    with Database() as database:
        with pytest.raises(tilefwk.InputError, match="entry 2"):
            import_bundle(database, false)
        assert import_bundle(database, bundle) == {"added": 2, "improved": 0, "kept": 0}


def test_a_bundle_from_a_newer_version_says_so(tmp_path):
    (newer := tmp_path / "newer").write_bytes(b"TFWKBNDL" + struct.pack("<II", 4, 0))
    assert "upgrade tilefwk" in run("cache", "import", newer, code=2).stderr


def test_list_calls_a_gain_a_tie_where_its_range_reaches_one(tmp_path):
    _, report = tune(tmp_path, MATMUL)
    with Database() as database:
        (entry,) = read_entries(database, [report.kernels[0].hash]).values()
        cases = ([1.02, 1.3], "1.05x "), ([0.9, 1.08], "tie"), ([0.9, 1.3], "1.05x?")
        for gain_range, shown in cases:
            edited = replace(entry, default_us=1.05 * entry.time_us, gain_range=gain_range)
            with database.writing() as connection:
                keep_better(connection, [edited], replace=True)
            assert shown in run("cache", "list").stdout


def test_a_measured_gain_is_listed_as_measured():
    op = tilefwk.make_op(kind="matmul", dtype="bf16", m=256, n=512, k=1024)
    workload = tilefwk.make_workload([op], "A3")
    tilefwk.tune(workload, direct=True, measure=lambda run: 100 if run["is_default"] else 50)
    (row,) = [line for line in run("cache", "list").stdout.splitlines() if "measured" in line]
    assert row.split()[-4:] == ["100.0", "50.0", "2.00x", "measured"]
