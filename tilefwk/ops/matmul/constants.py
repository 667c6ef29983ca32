"""The constants of the matmul cost model."""

from pathlib import Path

from tilefwk.hardware import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

# name, (physical, low, high) on A2 and A3, the same on the 950, meaning
_TABLE = (
    ("launch_us", (2.5, 1.0, 6.0), (2.5, 1.0, 6.0), "starting a kernel"),
    ("core_launch_us", (0.05, 0.02, 0.15), (0.02, 0.01, 0.15), "more for each cube core started"),
    ("merge_us", (2.0, 1.0, 5.0), (2.0, 1.0, 5.0), "waking the vector cores to add slices of K"),
    ("cube_factor", (1.02, 1.0, 1.15), (1.02, 1.0, 1.15), "cube time over that at peak rate"),
    ("cube_step_cycles", (23, 2, 62), (23, 2, 62), "starting the cube on a base block"),
    ("scalar_step_cycles", (200, 100, 300), (200, 100, 300), "scalar work for a base block"),
    (
        "load_factor",
        (1.1, 1.0, 1.8),
        (1.1, 1.0, 1.8),
        "time of a line into L1 over that at port rate",
    ),
    ("load_wait_cycles", (190, 60, 600), (560, 190, 800), "latency of a load into L1"),
    ("miss_factor", (0.5, 0.05, 4.0), (0.5, 0.05, 4.0), "extra time of a line that comes from HBM"),
    (
        "write_factor",
        (1.2, 1.0, 3.0),
        (1.2, 1.0, 3.0),
        "time of a line out of L0C over that at port rate",
    ),
    (
        "write_stall",
        (0.5, 0.1, 1.0),
        (0.5, 0.1, 1.0),
        "share of a write that stalls the cube with one L0C buffer",
    ),
    ("vector_cycles", (0.06, 0.03, 0.2), (0.03, 0.015, 0.2), "scaling or widening one element"),
    ("hbm_efficiency", (0.8, 0.7, 0.95), (0.95, 0.8, 1.0), "share of peak HBM bandwidth reached"),
    ("l2_efficiency", (1.0, 0.7, 1.5), (0.95, 0.7, 1.0), "L2 bandwidth over that of a plain copy"),
    ("l2_usable", (0.8, 0.5, 1.0), (0.8, 0.5, 1.0), "share of L2 that holds data for rereads"),
    ("l2_for_output", (0.3, 0.05, 0.8), (0.3, 0.05, 0.8), "share of L2 in which output may stay"),
    (
        "odd_pitch_factor",
        (1.91, 1.3, 2.2),
        (1.08, 1.0, 1.3),
        "memory time of rows not aligned to 32 bytes",
    ),
    ("overlap", (3.0, 1.5, 8.0), (6.0, 1.5, 12.0), "exponent that joins core time and memory time"),
)

MODEL = CostModel(
    version=1,
    declared={
        ARCH_A2: tuple(Constant(name, *a2, meaning) for name, a2, _, meaning in _TABLE),
        ARCH_950: tuple(Constant(name, *a5, meaning) for name, _, a5, meaning in _TABLE),
    },
    fitted_file=Path(__file__).with_name("fitted.json"),
)
