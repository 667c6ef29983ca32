"""The constants of the vector cost model. Starting values are from the vendor's tables."""

from pathlib import Path
from typing import TypeAlias

from tilefwk.base.hardware.chip import ARCH_950, ARCH_A2
from tilefwk.sim.constants import Constant, CostModel

_FACTORS = {
    "gelu_factor": ("Gelu",),
    "mish_factor": ("Mish",),
    "gated_factor": ("SwiGlu", "GeGlu"),
    "softmax_factor": ("Softmax", "LogSoftmax", "ScaledMaskedSoftmax", "MoeGatingTopK"),
    "norm_factor": ("RmsNorm", "AddRmsNorm", "LayerNorm", "AddLayerNorm", "KvRmsNormRopeCache"),
    "gradient_factor": (
        "RmsNormGrad",
        "LayerNormGrad",
        "SoftmaxGrad",
        "LogSoftmaxGrad",
        "SwiGluGrad",
    ),
    "quant_factor": ("DynamicQuant", "DequantSwigluQuant"),
    "norm_quant_factor": ("AddRmsNormDynamicQuant", "RmsNormDynamicQuant"),
}
FACTOR_OF = {op: factor for factor, ops in _FACTORS.items() for op in ops}
"""The empirical factor of each op whose stock kernel, or a like one, has published timings."""
ROW_BY_ROW_FACTORS = ("quant_factor", "norm_quant_factor")
"""These kernels cost hundreds of cycles a row, as if each scale went through the scalar unit."""

_Range: TypeAlias = tuple[float, float, float]  # physical, low, high
# name: on A2, on the 950, meaning
_TABLE: dict[str, tuple[_Range, _Range, str]] = {
    "launch_us": ((1.3, 0.8, 2.5), (1.2, 0.6, 2.5), "starting a kernel"),
    "static_launch_share": ((0.75, 0.5, 1), (0.75, 0.5, 1), "of that, with no tiling to fetch"),
    "core_launch_us": ((0.03, 0.009, 0.06), (0.02, 0.008, 0.05), "more for each core started"),
    "split_setup_us": (
        (0.3, 0.03, 1.2),
        (0.06, 0.012, 1.2),
        "empirical: the set-up of an op that is large enough for many cores",
    ),
    "wave_cycles": ((800, 200, 2000), (800, 200, 2000), "starting another block on a used core"),
    "row_op_setup_us": (
        (4, 0.2, 10),
        (1, 0.1, 4),
        "empirical: the set-up of stock softmax, norm and gated kernels that fill the chip",
    ),
    "reduce_setup_us": ((2, 0.5, 5), (1, 0.1, 4), "empirical: the set-up of a stock reduction"),
    "latency_cycles": ((300, 120, 700), (400, 160, 900), "from a transfer to what waits for it"),
    "tile_cycles": ((30, 20, 300), (30, 20, 300), "loop and flags, for each tile"),
    "port_share": ((0.9, 0.7, 1), (0.7, 0.3, 1), "the share of a core's port rate reached"),
    "segment_cycles": ((4, 1, 10), (2, 0.5, 10), "each contiguous piece of a transfer"),
    "unaligned_cycles": ((40, 8, 100), (4, 0.5, 30), "more for a piece off the 32-byte grid"),
    "repack_cycles": (
        (14, 4, 40),
        (2, 0.5, 20),
        "empirical: a stock kernel's shift of a short row",
    ),
    "instruction_cycles": ((22, 12, 45), (4, 1, 30), "starting a vector instruction"),
    "vector_factor": ((1, 0.8, 1.5), (0.6, 0.3, 1.5), "on the tabled cycles per element"),
    "reduce_factor": ((2.5, 1, 5.3), (1.5, 1, 4), "a reduction against an elementwise pass"),
    "row_cycles": ((15, 4, 120), (8, 1, 40), "finishing the reduction of one row"),
    "quant_row_cycles": ((200, 20, 600), (8, 1, 100), "empirical: more for that when quantising"),
    "broadcast_cycles": ((4, 1, 12), (2, 0.5, 20), "applying one row's value to that row"),
    "wide_factor": (
        (100, 2, 300),
        (4, 2, 16),
        "64-bit arithmetic, which is emulated, against 32-bit",
    ),
    "merge_cycles": ((330, 100, 2000), (330, 100, 2000), "the barrier before partials are merged"),
    "hbm_share": ((0.85, 0.7, 1), (0.9, 0.7, 1), "the share of peak HBM bandwidth reached"),
    "slow_hbm_share": ((0.95, 0.7, 1), (0.95, 0.7, 1), "the same on parts under 1 TB/s"),
    "turnaround_share": ((0.3, 0.05, 0.8), (0.2, 0.05, 0.8), "HBM time lost to mixing in writes"),
    "l2_write_share": ((0.4, 0.1, 0.9), (0.4, 0.1, 0.9), "the share of L2 where outputs can stay"),
    "burst_bytes": ((10, 4, 20), (10, 4, 20), "HBM time lost on each contiguous piece"),
    "straddle_share": ((0.28, 0.1, 0.35), (0.03, 0.01, 0.2), "HBM time lost off the line grid"),
    "overlap": ((4, 2, 8), (4, 2, 8), "how well cores hide contention; see sim.memory"),
}


def _declared(npu_arch: int) -> tuple[Constant, ...]:
    factors = (
        Constant(name, 1, 0.4, 6, f"empirical: on the vector time of {', '.join(ops)}")
        for name, ops in _FACTORS.items()
    )
    tabled = (
        Constant(name, *(on_a2 if npu_arch == ARCH_A2 else on_950), meaning)
        for name, (on_a2, on_950, meaning) in _TABLE.items()
    )
    return (*tabled, *factors)


MODEL = CostModel(
    version=4,
    declared={npu_arch: _declared(npu_arch) for npu_arch in (ARCH_A2, ARCH_950)},
    fitted_file=Path(__file__).with_name("fitted.json"),
)
