"""The named constants of the attention cost model. Cycle figures are for one core."""

from pathlib import Path

from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

_Range = tuple[float, float, float]

# Timings of whole shapes hardly show what a tile's shape costs. So the A2 cube is held near the
# 4,100 cycles published for a 128 x 256 block, and what a query costs in each block is held low:
# left free, both promise large gains from low, wide blocks that no measurement supports.
# Name, meaning, then (physical, low, high) on A2/A3 and on the 950
_TABLE: tuple[tuple[str, str, _Range, _Range], ...] = (
    ("launch_us", "starting the kernel", (18, 5, 32), (6, 2, 12)),
    ("core_launch_us", "starting one cube core", (0.06, 0.05, 0.1), (0.06, 0.05, 0.1)),
    ("mask_launch_us", "empirical: setting up a mask", (2, 0.5, 8), (3, 0.5, 6)),
    ("hbm_efficiency", "share of HBM's peak", (0.75, 0.55, 0.9), (0.9, 0.7, 1)),
    ("l2_share", "share of L2 that holds data", (0.9, 0.5, 1), (0.9, 0.5, 1)),
    ("strided_factor", "empirical: KV heads interleave", (1.1, 1, 1.5), (1.02, 1, 1.5)),
    ("overlap", "how well cores hide memory", (4, 3, 8), (4, 2, 8)),
    ("mac_factor", "cube time over its peak", (1.35, 1.3, 1.4), (1.05, 1, 1.5)),
    ("wide_head_factor", "empirical: the same past 128", (1.05, 1, 1.6), (1.05, 1, 2)),
    ("load_bytes_per_cycle", "into L1", (80, 70, 90), (128, 60, 256)),
    ("store_bytes_per_cycle", "out of L0C", (121, 110, 140), (256, 85, 400)),
    ("cube_block_cycles", "set-up and hand-offs of a block", (660, 200, 900), (110, 30, 1000)),
    ("vector_block_cycles", "the same on a vector core", (660, 200, 1500), (110, 30, 1000)),
    ("row_cycles", "starting a row on a cube core", (800, 200, 3000), (800, 100, 1500)),
    ("softmax_cycles", "a score", (0.12, 0.07, 0.2), (0.05, 0.025, 0.12)),
    ("mask_cycles", "empirical: masking a score", (0.05, 0.02, 0.22), (0.03, 0.01, 0.12)),
    ("softmax_row_cycles", "a query in a block", (15, 5, 25), (5, 1, 40)),
    ("rescale_cycles", "a running output", (0.042, 0.02, 0.05), (0.02, 0.01, 0.06)),
    ("output_cycles", "a final output", (0.1, 0.04, 0.4), (0.04, 0.02, 0.15)),
    ("other_query_cycles", "empirical: a packed or training query", (20, 1, 160), (2, 1, 160)),
    ("training_factor", "empirical: cube transfers in training", (1.1, 1, 1.8), (1.1, 1, 1.8)),
    ("gradient_cycles", "a score's gradient", (0.2, 0.1, 0.5), (0.1, 0.05, 0.3)),
    ("atomic_factor", "an atomic add over a store", (2, 1, 4), (2, 1, 4)),
)
# Of the stock kernel for TND, which only A2 and A3 have. Decodes that leave some cores with a row
# more than the others show one core's rate.
_STOCK = (
    Constant("core_read_bytes_per_cycle", 62, 45, 85, "keys from HBM, by one core"),
    Constant("strided_read_bytes_per_cycle", 36, 30, 44, "the same where KV heads interleave"),
    Constant("strided_start_us", 40, 10, 80, "empirical: reading the first L2's worth of those"),
    Constant("stock_softmax_cycles", 0.15, 0.07, 0.25, "a score"),
    Constant("stock_mask_cycles", 0.2, 0.05, 0.5, "empirical: a score of a row's last block"),
)

MODEL = CostModel(
    version=3,
    declared={
        ARCH_A2: tuple(Constant(name, *a2, meaning) for name, meaning, a2, _ in _TABLE) + _STOCK,
        ARCH_950: tuple(Constant(name, *a5, meaning) for name, meaning, _, a5 in _TABLE),
    },
    fitted_file=Path(__file__).with_name("fitted.json"),
)
