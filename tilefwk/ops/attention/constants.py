"""The named constants of the attention cost model. Cycle figures are for one core."""

from pathlib import Path

from tilefwk.hardware import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

# name, meaning, then (physical, low, high) on A2/A3 and on the 950
_TABLE = (
    ("launch_us", "starting the kernel", (18, 5, 32), (6, 2, 12)),
    ("core_launch_us", "starting one cube core", (0.06, 0.05, 0.1), (0.06, 0.05, 0.1)),
    ("hbm_efficiency", "share of HBM's peak", (0.75, 0.55, 0.9), (0.9, 0.7, 1)),
    ("strided_factor", "empirical: KV heads interleave", (1.1, 1, 1.5), (1.02, 1, 1.5)),
    ("overlap", "how well cores hide memory", (4, 3, 8), (4, 2, 8)),
    ("mac_factor", "cube time over its peak", (1.1, 1, 1.5), (1.05, 1, 1.5)),
    ("load_bytes_per_cycle", "into L1", (100, 60, 153), (106, 60, 130)),
    ("store_bytes_per_cycle", "out of L0C", (121, 90, 140), (256, 85, 400)),
    ("cube_block_cycles", "set-up and hand-offs of a block", (660, 200, 1500), (330, 100, 1000)),
    ("vector_block_cycles", "the same on a vector core", (660, 200, 1500), (330, 100, 1000)),
    ("softmax_cycles", "a score", (0.12, 0.07, 0.18), (0.05, 0.025, 0.12)),
    ("mask_cycles", "masking a score", (0.05, 0.02, 0.22), (0.03, 0.01, 0.12)),
    ("softmax_row_cycles", "a query in a block", (30, 10, 80), (5, 1, 40)),
    ("rescale_cycles", "a running output", (0.05, 0.02, 0.12), (0.02, 0.01, 0.06)),
    ("output_cycles", "a final output", (0.08, 0.04, 0.3), (0.04, 0.02, 0.15)),
    ("packed_query_cycles", "empirical: a query of a packed batch", (20, 1, 160), (2, 1, 160)),
    ("gradient_cycles", "a score's gradient", (0.2, 0.1, 0.5), (0.1, 0.05, 0.3)),
    ("atomic_factor", "an atomic add over a store", (2, 1, 4), (2, 1, 4)),
)

MODEL = CostModel(
    version=1,
    declared={
        ARCH_A2: tuple(Constant(name, *a2, meaning) for name, meaning, a2, _ in _TABLE),
        ARCH_950: tuple(Constant(name, *a5, meaning) for name, meaning, _, a5 in _TABLE),
    },
    fitted_file=Path(__file__).with_name("fitted.json"),
)
