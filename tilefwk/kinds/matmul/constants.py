"""The constants of the matmul cost model, each with its physical value and its bounds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

_A2 = (
    Constant("launch_us", 2.5, 1.0, 4.0, "starting a kernel"),
    Constant("core_launch_us", 0.05, 0.02, 0.1, "more for each cube core started"),
    Constant("merge_us", 2.0, 1.0, 5.0, "waking the vector cores to add slices of K"),
    Constant("cube_factor", 1.02, 1.0, 1.15, "cube time over that at peak rate"),
    Constant("cube_step_cycles", 23, 2, 62, "starting the cube on a base block"),
    Constant("scalar_step_cycles", 200, 100, 320, "scalar work for a base block"),
    Constant("load_factor", 1.1, 1.0, 1.8, "time of a line into L1 over that at port rate"),
    Constant("load_wait_cycles", 190, 60, 600, "latency of a load into L1"),
    Constant("miss_wait_cycles", 300, 100, 500, "more latency from HBM"),
    Constant("miss_factor", 0.5, 0.05, 2.0, "extra port time of a line from HBM"),
    Constant("write_factor", 1.6, 1.0, 2.0, "time of a line out of L0C over that at port rate"),
    Constant("write_stall", 0.3, 0.05, 1.0, "share of a write that stalls a lone L0C buffer"),
    Constant("scale_cycles", 0.12, 0.05, 0.4, "vector work to scale one sum"),
    Constant("widen_cycles", 0.03, 0.015, 0.1, "vector work to widen one weight"),
    Constant("hbm_efficiency", 0.8, 0.7, 0.88, "share of peak HBM bandwidth reached"),
    Constant("l2_efficiency", 1.0, 0.7, 1.4, "L2 bandwidth over that of a plain copy"),
    Constant("l2_usable", 0.8, 0.5, 1.0, "share of L2 that holds data for rereads"),
    Constant("l2_for_output", 0.5, 0.05, 0.8, "share of L2 in which output may stay"),
    Constant("odd_pitch_factor", 1.91, 1.3, 2.2, "memory time of rows not aligned to 32 bytes"),
    Constant("aliased_pitch_factor", 1.3, 1.0, 3.0, "port time of a row's first line, 32 KiB on"),
    Constant("ragged_factor", 1.2, 1.0, 2.0, "port time of pieces that straddle lines"),
    Constant("overlap", 3.0, 1.5, 8.0, "exponent that joins core time and memory time"),
)
_STOCK_V3 = (
    Constant("convert_us", 5.0, 1.0, 20.0, "waking the vector cores to convert an operand"),
    Constant("convert_cycles", 0.1, 0.02, 0.4, "vector work to convert one byte to FRACTAL_NZ"),
    Constant("hold_stall", 0.7, 0.2, 2.0, "share of a held operand's load that stalls the cube"),
    Constant("hold_wait_cycles", 1000, 200, 4000, "starting on a slice of K"),
    Constant("sum_write_factor", 1.6, 1.0, 2.5, "time to add a line of sums, over port time"),
    Constant("split_l2_factor", 1.5, 0.8, 3.0, "room in L2 that split sums take, over their size"),
    Constant("add_us", 4.0, 1.0, 12.0, "waking the vector cores to add the cores' sums"),
    Constant("add_core_us", 0.4, 0.1, 1.0, "more for each core's sums"),
    Constant("add_factor", 1.2, 0.5, 2.5, "time to read those sums over that at port rate"),
)
_DIFFERENT_ON_950: dict[str, dict[str, Any]] = {
    "launch_us": {"low": 2.5},  # no timing of this chip is short enough to show it
    "core_launch_us": {"physical": 0.02},
    "load_wait_cycles": {"physical": 560, "high": 800},
    "scale_cycles": {"physical": 0.06},
    "hbm_efficiency": {"physical": 0.95, "high": 1.0},
    "l2_efficiency": {"physical": 0.95, "high": 1.0},
    "odd_pitch_factor": {"physical": 1.08, "low": 1.05},
    "aliased_pitch_factor": {"physical": 1.0},
    "ragged_factor": {"physical": 1.0},
    "scalar_step_cycles": {"high": 250},
    "overlap": {"physical": 6.0, "high": 12.0},
}
_950 = tuple(replace(each, **_DIFFERENT_ON_950.get(each.name, {})) for each in _A2)

MODEL = CostModel(
    2, {ARCH_A2: _A2 + _STOCK_V3, ARCH_950: _950}, Path(__file__).with_name("fitted.json")
)
