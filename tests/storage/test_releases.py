"""What a later release changes, or a colleague's home lacks, costs no entry and no device run."""

from dataclasses import replace

import pytest
from pydantic import StrictBool, create_model

import tilefwk
from support.cli import ADD, MATMUL
from support.stores import cache_command
from tilefwk.base.hardware import chip, find_chip, names
from tilefwk.kinds import registry
from tilefwk.kinds.target import Target
from tilefwk.serving.plans import keys
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.sim.calibrations import save_calibration
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better

QUICK = {"direct": True, "trials": 0, "evaluations": 12}
MEASURED = QUICK | {"measure": lambda run: 100 if run["is_default"] else 50}


def workload(*ops, soc="A3"):
    return tilefwk.make_workload([tilefwk.make_op(**each) for each in ops], soc)


@pytest.fixture
def correct_the_rate():
    def forget():
        names._chips_by_plain_name.cache_clear()
        keys._chip_texts.cache_clear()

    def correct():
        part = chip.known_chips()["Ascend910_9382"]
        chip.known_chips()[part.name] = chip.replace(part, hbm_tbps=1.6)
        forget()

    yield correct
    chip.known_chips.cache_clear()
    forget()


@pytest.mark.parametrize("soc", ["A3", "A3,hbm_tbps=1.6", "A3,hbm_tbps=1.75", "A3,clock_mhz=1000"])
def test_a_corrected_rate_outdates_simulated_entries_alone(soc, correct_the_rate):
    assert tilefwk.tune(workload(MATMUL, soc=soc), **MEASURED).device.runs
    correct_the_rate()
    (kernel,) = tilefwk.replay(workload(MATMUL, soc=soc), strict=True).kernels
    assert (kernel.timing, kernel.time_us) == ("measured", 50)
    found = cache_command("verify")
    assert (found["stale"], found["problems"]) == (1, [])
    assert tilefwk.tune(workload(MATMUL, soc=soc), **MEASURED).device.runs == 0


def test_a_new_optional_field_changes_no_key_until_it_is_set():
    old, target = tilefwk.make_op(**MATMUL), Target(find_chip("A3"))
    record = create_model("Later", __base__=type(old), relu=(StrictBool, False))
    fields = {name: value for name, value in MATMUL.items() if name != "kind"}
    for function in (keys.function_key, keys.measurements_hash):
        assert function(record(**fields), target) == function(old, target)
        assert function(record(**fields, relu=True), target) != function(old, target)


def test_entries_of_an_unknown_kind_are_reported_and_kept(tmp_path, monkeypatch):
    other = {"TILEFWK_DB": f"sqlite:///{tmp_path}/other.db"}
    both = workload(ADD, MATMUL)
    tilefwk.tune(both, **MEASURED)
    with monkeypatch.context() as patch:
        known = dict(registry._entry_points())
        del known["vector"], known["graph"]  # a graph's model is that of its children
        patch.setattr(registry, "_entry_points", lambda: known)
        registry.kind_named.cache_clear()
        found = cache_command("verify")
        assert (found["unknown"], found["stale"], found["problems"]) == (2, 0, [])
        assert cache_command("stats")["unknown"] == 2
        listed = cache_command("list", "--kind", "vector")["entries"]
        assert [each["state"] for each in listed] == ["unknown"] * 2
        assert cache_command("show", listed[0]["hash"])["op"]["kind"] == "vector"
        cache_command("export", tmp_path / "all")
        assert cache_command("import", tmp_path / "all", env=other)["unknown"] == 2
        assert cache_command("prune", "--stale", "--damaged")["removed"] == []
        pruned = cache_command("prune", "--older-than", "0", "--measured")
        assert (len(pruned["removed"]), pruned["kept_as_unknown"]) == (2, 2)
    assert tilefwk.replay(workload(ADD), strict=True).kernels[0].timing == "measured"
    assert tilefwk.tune(both, url=other["TILEFWK_DB"], **MEASURED).device.runs == 0


def test_an_entry_with_a_field_of_a_later_release_is_not_pruned():
    plan = untuned_plan(tilefwk.make_op(**MATMUL), target := Target(find_chip("A3")))
    problem = plan.key.problem.replace('"kind"', '"relu":true,"kind"')
    key = replace(plan.key, problem=problem, time_source="simulated:0123456789abcdef")
    with Database() as database, database.writing() as connection:
        keep_better(connection, [replace(plan.to_entry(target, 1.0, 1.0), key=key)])
    for options in (["--stale"], ["--older-than", "0"]):
        pruned = cache_command("prune", *options)
        assert (pruned["removed"], pruned["kept_as_unknown"]) == ([], 1)
    assert cache_command("prune", "--kind", "matmul")["removed"] == [key.hash]


def test_two_homes_may_mean_different_constants_by_one_name(database_url, tmp_path, monkeypatch):
    ops = workload(MATMUL)
    shipped = registry.kind_named("matmul").constants(Target(ops.chip))

    def calibrate_and_tune(home, factor):
        monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / home))
        constants = {name: value * factor for name, value in shipped.items()}
        save_calibration(Calibration("lab", 2201, {"matmul": constants}))
        return tilefwk.tune(ops, calibration="lab", **QUICK).kernels[0].hash

    first, second = calibrate_and_tune("a", 1.01), calibrate_and_tune("b", 1.02)
    assert first != second
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / "c"))
    assert cache_command("prune", "--stale")["removed"] == []
    cache_command("export", tmp_path / "all")
    elsewhere = {"TILEFWK_DB": f"sqlite:///{tmp_path}/other.db"}
    cache_command("import", tmp_path / "all", env=elsewhere)
    assert cache_command("prune", "--stale", env=elsewhere)["removed"] == []
    calibrate_and_tune("a", 1.03)
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / "b"))
    assert cache_command("prune", "--stale")["removed"] == [first]
    assert tilefwk.replay(ops, calibration="lab", strict=True).kernels[0].hash == second
