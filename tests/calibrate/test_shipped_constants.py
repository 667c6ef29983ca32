"""The shipped constants: their bounds, their score on real chips' timings, and their refit."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilefwk
from support.reference import ROOT, shared
from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.kinds.registry import kind_named

FITTED_KINDS = pytest.mark.parametrize("kind", ["vector", "matmul", "attention", "fixed"])


@pytest.mark.parametrize("scorer", ["score_model.py", "score_layers.py"])
def test_the_scorer_meets_every_target(scorer):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, shared(f"tools/{scorer}")],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "every target met" in done.stdout


@pytest.mark.parametrize(
    ("name", "soc"),
    [("p01_llm_train_cann83", "910B4,clock_mhz=1650"), ("p02_gpt_2023", "910B1")],
)
def test_a_real_profile_is_estimated_closely(name, soc):
    workload = tilefwk.load(shared(f"data/profiles/{name}_kernel_details.csv"), soc)
    report = tilefwk.estimate(workload)
    errors = [abs(each.time_us / each.measured_us - 1) for each in report.kernels]
    assert np.median(errors) < 0.16
    measured_us = sum(each.count * each.measured_us for each in report.kernels)
    assert report.time_us == pytest.approx(measured_us, rel=0.1)


@FITTED_KINDS
def test_every_constant_lies_within_its_bounds(kind):
    model = kind_named(kind).model
    for npu_arch, declared in model.declared.items():
        for each in declared:
            assert each.low <= model.shipped[npu_arch][each.name] <= each.high, each.name


@pytest.mark.parametrize(("kind", "npu_arch"), [("matmul", ARCH_950), ("fixed", ARCH_A2)])
def test_a_refit_gives_the_shipped_constants(monkeypatch, kind, npu_arch):
    """On the quickest of the fits; `make refit` does them all."""
    reference = shared("data/timings").parents[1]
    monkeypatch.syspath_prepend(ROOT / "tools")
    import timings

    rows = dict(timings.by_architecture(kind, reference))[npu_arch]
    shipped = kind_named(kind).model.shipped[npu_arch]
    assert timings.fit(rows) == pytest.approx(shipped, rel=0.01)
