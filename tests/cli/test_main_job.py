"""A real training profile, from the command line: tune it, store it, replay it."""

import pytest

from support.cli import run, run_json
from support.reference import shared

SOC = ("--soc", "910B4")


@pytest.fixture
def profile():
    return shared("data/profiles/p01_llm_train_cann83_kernel_details.csv")


def figures(report):
    return [(k["hash"], k["tiling"], k["default_us"], k["time_us"]) for k in report["kernels"]]


@pytest.mark.parametrize("algo", ["core_select", "pruning"])
def test_tune_then_replay_in_a_fresh_process(profile, algo):
    tuned = run_json("tune", profile, *SOC, "--algo", algo, "--direct", "--workers", 2)
    kernels = tuned["kernels"]
    covered_us = sum(kernel["count"] * kernel["measured_us"] for kernel in kernels)
    assert covered_us >= 0.95 * 231_290
    skipped_us = sum(row["measured_us"] for row in tuned["skipped"])
    assert covered_us + skipped_us == pytest.approx(651_464.36)
    assert all(row["reason"] for row in tuned["skipped"])
    assert all(each["bound_us"] <= each["time_us"] <= each["default_us"] for each in kernels)
    assert (tuned["soc"], tuned["timing"]) == ("Ascend910B4", "simulated")
    assert tuned["evaluations"] > 0

    again = run_json("tune", profile, *SOC, "--algo", algo)
    assert (again["evaluations"], again["autofuse_dfx_flags"]) == (0, tuned["autofuse_dfx_flags"])
    replayed = run_json("replay", profile, *SOC, "--strict", fresh=True)
    assert figures(replayed) == figures(again) == figures(tuned)
    assert {kernel["source"] for kernel in replayed["kernels"]} == {"cache"}

    table = run("tune", profile, *SOC, "--algo", algo, "--top", 0).stdout
    for shown in ("simulated", "roofline", "the mask is causal", "Next:"):
        assert shown in table
    assert "No kernel here is compiled by AutoFuse" in table
    assert "AUTOFUSE_DFX_FLAGS=" not in table  # they would change nothing, so only JSON has them
    assert tuned["autofuse_dfx_flags"] is not None
