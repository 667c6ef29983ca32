"""`schedule add NAME misses --measure`."""

import pytest

import tilefwk
from support.cli import GRAPH, MATMUL, run, run_json
from support.devices import SOC, script

HALVING = 'grep -q "is_default.: true" "$1" && echo 100 || echo 50'
ONE_CANDIDATE = ("--every", "1d", "--trials", 0, "--measure-candidates", 1)


def custom(name):
    return {
        "kind": "custom",
        "name": name,
        "parameters": {"block": [1, 2]},
        "default": {"block": 1},
    }


def look_up(*ops, soc=SOC, **options):
    with tilefwk.open_cache(**options) as cache:
        plans = [cache.lookup(tilefwk.make_op(**op), soc) for op in ops]
    return [(plan.source, plan.timing) for plan in plans]


def night(code=0):
    summary = run_json("schedule", "run", "night", "--direct", code=code)
    return {row["kernel"]: row["outcome"] for row in summary["rows"]}, summary["headline"]


def test_the_costliest_misses_get_the_budget_and_the_rest_wait_for_the_next_run(tmp_path):
    ops = [custom("rare") | {"measured_us": 1}, custom("hot") | {"measured_us": 900}]
    ops.append(MATMUL | {"name": "product"})
    look_up(*ops, toolchain="cann-9")
    options = ("--measure", script(tmp_path, HALVING), "--measure-budget", 40, "--device", "0,1")
    run("schedule", "add", "night", "misses", *ONE_CANDIDATE, *options)
    outcomes, headline = night()
    assert outcomes == {"hot": "tuned", "product": "tuned"}
    assert "Left for later: 1. Device runs: 32 of 40." in headline
    assert look_up(*ops[1:], toolchain="cann-9") == [("cache", "measured")] * 2
    assert night()[0] == {"rare": "tuned"}


def test_a_graph_is_measured_by_its_kernels(tmp_path):
    look_up(GRAPH)
    run(
        "schedule",
        "add",
        "night",
        "misses",
        *ONE_CANDIDATE,
        "--measure",
        script(tmp_path, "echo 9"),
    )
    assert list(night()[0].values()) == ["tuned"]
    with tilefwk.open_cache() as cache:
        plan = cache.lookup(tilefwk.make_op(**GRAPH), SOC)
    assert (plan.source, {child.timing for child in plan.children}) == ("cache", {"measured"})


def test_what_the_device_cannot_measure_stays_queued(tmp_path):
    look_up(custom("broken"), toolchain="cann-9")
    look_up(custom("old"), toolchain="cann-8")
    look_up(custom("elsewhere"), soc="910B4", toolchain="cann-9")
    options = ("--measure", script(tmp_path, "exit 1"), "--toolchain", "cann-9", "--soc", SOC)
    run("schedule", "add", "night", "misses", *ONE_CANDIDATE, *options)
    others = {"old": "needs the toolchain 'cann-8'", "elsewhere": "needs the chip Ascend910B4"}
    assert night(code=1)[0] == others | {"broken": "failed"}
    script(tmp_path, HALVING)
    assert night()[0] == others | {"broken": "tuned"}


@pytest.mark.parametrize(
    "options",
    [("--measure-budget", 50), ("--toolchain", "a"), ("--measure", "true", "--measure-budget", 5)],
    ids=str,
)
def test_an_option_that_cannot_act_is_refused_at_once(options):
    refusal = run("schedule", "add", "night", "misses", "--every", "1d", *options, code=2).stderr
    assert options[-2].rpartition("-")[2] in refusal
