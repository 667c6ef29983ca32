"""A tiling that gave a wrong result is never served, wherever it comes from."""

import time

import pytest

import tilefwk
from support.formats import FIXTURES, restore_bundle, restore_store
from support.stores import cache_command
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries
from tilefwk.upkeep.verification import verify_store

QUICK = {"direct": True, "trials": 1, "evaluations": 40}


def custom(rows=64, name="k"):
    fields = {"shape": {"rows": rows}, "parameters": {"block": [1, 2]}, "default": {"block": 1}}
    return tilefwk.make_workload([tilefwk.make_op(kind="custom", name=name, **fields)], "910B2")


def device(request):
    return 100 if request["is_default"] else 50


def only_the_default(request):
    return request["is_default"]


def served(workload, **options):
    with tilefwk.open_cache(**options) as cache:
        return cache.lookup(workload.ops[0], workload.chip).tiling


def prune_all():
    cache_command("prune", "--older-than", "0", "--measured")


def problems():
    with Database() as database:
        return verify_store(database).problems


@pytest.mark.parametrize("pruned", [False, True])
def test_a_bundle_does_not_bring_it_back(database_url, tmp_path, pruned):
    for name in ("k", "other"):
        tilefwk.tune(custom(name=name), measure=device, **QUICK)
    cache_command("export", tmp_path / "old")
    tilefwk.tune(custom(), measure=device, check=only_the_default, **QUICK)
    if pruned:
        prune_all()
    counts = cache_command("import", tmp_path / "old")
    assert counts == {"added": pruned, "improved": 0, "kept": not pruned, "wrong": 1}
    assert (served(custom()), served(custom(name="other"))) == ({"block": 1}, {"block": 2})
    assert problems() == ()


def test_a_bundle_carries_what_is_known_to_be_wrong(tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    tilefwk.tune(custom(), measure=device, **QUICK)
    tilefwk.tune(custom(), measure=device, check=only_the_default, url=other, **QUICK)
    cache_command("export", tmp_path / "new", env={"TILEFWK_DB": other})
    assert served(custom()) == {"block": 2}
    cache_command("import", tmp_path / "new")
    assert (served(custom()), problems()) == ({"block": 1}, ())


def test_a_bundle_carries_the_runs(tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    assert tilefwk.tune(custom(), measure=device, url=other, **QUICK).device.runs
    cache_command("export", tmp_path / "new", env={"TILEFWK_DB": other})
    cache_command("import", tmp_path / "new")
    assert tilefwk.tune(custom(), measure=device, **QUICK).device.runs == 0


def test_a_neighbour_does_not_lend_it():
    tilefwk.tune(custom(), measure=device, check=only_the_default, **QUICK)
    prune_all()
    tilefwk.tune(custom(rows=65), measure=device, **QUICK)
    assert (served(custom()), served(custom(rows=66))) == ({"block": 1}, {"block": 2})


def test_it_is_as_wrong_with_a_warm_l2():
    def warm(rows):
        op = tilefwk.make_op(**custom(rows).ops[0].identity() | {"l2": "warm"})
        return tilefwk.make_workload([op], "910B2")

    tilefwk.tune(custom(), measure=device, check=only_the_default, **QUICK)
    tilefwk.tune(warm(65), measure=device, **QUICK)
    assert (served(warm(64)), served(warm(66))) == ({"block": 1}, {"block": 2})


def test_a_simulated_winner_gives_way_under_every_toolchain():
    op = tilefwk.make_op(kind="vector", op="ReduceSum", dtype="fp32", inputs=[[3, 90000]], axis=1)
    workload = tilefwk.make_workload([op], "910B2")
    (winner,) = tilefwk.tune(workload, **QUICK).kernels
    assert winner.time_us < winner.default_us
    with Database() as database:
        (entry,) = read_entries(database, [winner.hash]).values()

    def check(request):
        return request["tiling"] != winner.tiling

    tilefwk.tune(workload, measure=device, check=check, toolchain="a", **QUICK)
    assert (served(workload) != winner.tiling, problems()) == (True, ())
    prune_all()
    assert tilefwk.tune(workload, **QUICK).kernels[0].tiling != winner.tiling
    assert (tilefwk.tune(workload, **QUICK).evaluations, problems()) == (0, ())
    with Database() as database, database.writing() as connection:
        keep_better(connection, [entry], replace=True)
    assert served(workload, toolchain="b") != winner.tiling
    assert ["wrong result" in each.what for each in problems()] == [True]


def test_an_open_cache_drops_it_though_no_entry_changes(tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    tilefwk.tune(custom(rows=65), measure=device, **QUICK)
    tilefwk.tune(custom(), measure=device, check=only_the_default, url=other, **QUICK)
    tilefwk.tune(custom(name="unrelated"), measure=device, url=other, **QUICK)
    cache_command("export", tmp_path / "new", "--name", "unrelated", env={"TILEFWK_DB": other})
    (op,) = custom().ops
    with tilefwk.open_cache() as cache:
        assert cache.lookup(op, "910B2").tiling == {"block": 2}
        cache_command("import", tmp_path / "new")
        deadline = time.monotonic() + 20
        while cache.lookup(op, "910B2").tiling != {"block": 1}:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_wrong_default_gives_way_to_a_tiling_that_worked():
    tilefwk.tune(custom(), measure=device, **QUICK)
    tilefwk.tune(custom(), measure=device, check=lambda run: not run["is_default"], **QUICK)
    prune_all()
    assert served(custom()) == {"block": 2}


def test_what_format_1_knew_of_a_pruned_entry_still_counts(database_url, tmp_path):
    fixture = FIXTURES / "format-0001-measured"
    restore_store(fixture, database_url)
    assert cache_command("import", restore_bundle(fixture, tmp_path / "old"))["wrong"] == 1
    assert served(tilefwk.load(fixture / "pruned.json"), toolchain="old") == {"block": 1}
