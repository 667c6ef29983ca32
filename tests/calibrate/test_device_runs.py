"""Calibrating on the runs that `tune --measure` left in the store."""

import pytest

import tilefwk
from support.cli import ADD, run_json, write_ops
from tilefwk.base.hardware import ARCH_A2
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target
from tilefwk.sim.calibrations import load_calibration
from tilefwk.sim.constants import Calibration

SLOW_START = Calibration("truth", ARCH_A2, {"vector": {"launch_us": 4.0}})


def test_every_tiling_that_ran_on_this_chip_and_toolchain_is_fitted(tmp_path, database_url):
    ops = [{**ADD, "inputs": [[4**power], [4**power]]} for power in range(4, 11)]
    workload, ran = tilefwk.load(write_ops(tmp_path, ops)), set()

    def device(request):
        op = parse_op(request["op"])
        template = template_for(op, Target(workload.chip, calibration=SLOW_START))
        tiling = pinned_tiling(template, request["tiling"])
        ran.add((op.inputs, tiling))
        return template.simulate(template.launch(tiling)).time_us

    options = {"trials": 0, "measure_candidates": 1, "toolchain": "cann-8"}
    tilefwk.tune(workload, direct=True, measure=device, **options)

    for elsewhere, toolchain in [
        (workload, "cann-9"),
        (tilefwk.load(workload.path, "910B4"), "cann-8"),
    ]:
        with pytest.raises(tilefwk.InputError, match="no measured kernel"):
            tilefwk.fit_calibration(elsewhere, toolchain=toolchain)
    report = run_json("calibrate", "--soc", "910B2", "--toolchain", "cann-8", "--name", "lab")
    (fitted,) = report["kinds"]
    assert report["saved"]
    assert fitted["rows"] == len(ran) > fitted["shapes"] == len(ops)
    assert load_calibration("lab").values["vector"]["launch_us"] == pytest.approx(4, rel=0.1)
