"""What each stage of a block costs, in cycles. Heights and widths are numbers or arrays.

`loads.py` compiles the block costs, so they keep to plain arithmetic.
"""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers
from tilefwk.base.hardware import ARCH_A2, Chip
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.batches import SparseMode
from tilefwk.sim.constants import Constants
from tilefwk.sim.pipeline import Stage
from tilefwk.split.geometry import smaller


def _two_slot_stages(*names: str) -> tuple[Stage, ...]:
    """Cube and vector cores take turns, and each starts the next block before it ends this one."""
    pipes = ("cube", "vector") * 2
    return tuple(Stage(names[index], pipes[index], lag=index // 2) for index in range(4))


FORWARD_STAGES = _two_slot_stages("scores", "softmax", "values", "update")
BACKWARD_STAGES = _two_slot_stages("scores", "score gradients", "input gradients", "release")
MERGE_STAGES = (Stage("load part", "MTE2"), Stage("weigh part", "vector"))

BARRIER_CYCLES = 660.0  # all cores meet: one hand-off each way
_LOAD_LATENCY_CYCLES = 200.0
_INSTRUCTION_CYCLES, _FP32_CYCLES = 22.0, 0.021  # of a two-input vector instruction; per element
# Head sizes whose kernel keeps Q in L1 along a row
_FAST_HEADS = ((64, 64), (128, 128), (192, 128))


class Rates(NamedTuple):
    """The op's sizes, the chip's rates and the model's constants. Flags are 0 or 1."""

    depth: float  # head sizes, padded to the cube's 16
    depth_v: float
    backward: float
    keeps_query: float
    masks_every_block: float
    loads_weights: float  # P comes back through the workspace; the 950 hands it to L1 directly
    vectors: float  # for each cube core
    clock_mhz: float
    vector_load_cycles: float  # a byte
    mac_cycles: float
    load_cycles: float
    store_cycles: float
    atomic_cycles: float
    cube_block_cycles: float
    vector_block_cycles: float
    row_cycles: float
    score_cycles: float
    mask_cycles: float
    softmax_row_cycles: float
    rescale_cycles: float
    query_cycles: float  # finishing one query


def rates_for(op: AttentionOp, chip: Chip, constants: Constants) -> Rates:
    depth, depth_v = (op.head_dim + 15) // 16 * 16.0, (op.head_dim_v + 15) // 16 * 16.0
    transfer_factor = constants["training_factor"] if op.training else 1.0
    store_cycles = transfer_factor / constants["store_bytes_per_cycle"]
    query_cycles = depth_v * constants["output_cycles"]
    if op.is_packed or op.training:
        query_cycles += constants["other_query_cycles"]
    mac_factor = constants["mac_factor"] * (constants["wide_head_factor"] if depth_v > 128 else 1)
    return Rates(
        depth,
        depth_v,
        float(op.backward),
        float((op.head_dim, op.head_dim_v) in _FAST_HEADS and not op.prefix),
        float(op.is_masked and op.sparse_mode <= SparseMode.ALL_MASK),
        float(chip.npu_arch == ARCH_A2),
        float(chip.vector_cores_per_cube),
        float(chip.clock_mhz),
        1 / chip.gm_to_ub_bytes_per_cycle,
        mac_factor / chip.fp16_macs_per_cycle,
        transfer_factor / constants["load_bytes_per_cycle"],
        store_cycles,
        store_cycles * constants["atomic_factor"] if op.backward else 0.0,
        float(constants["cube_block_cycles"]),
        float(constants["vector_block_cycles"]),
        float(constants["row_cycles"]),
        constants["softmax_cycles"] + (constants["gradient_cycles"] if op.backward else 0.0),
        float(constants["mask_cycles"]),
        float(constants["softmax_row_cycles"]),
        float(constants["rescale_cycles"]),
        float(query_cycles),
    )


def cube_cycles(rates: Rates, macs: Numbers, loaded_bytes: Numbers, store: Numbers) -> Numbers:
    """A cube core's three pipes overlap, but stall each other where their times are close."""
    mac, load = macs * rates.mac_cycles, loaded_bytes * rates.load_cycles
    mac, load, store = mac * mac, load * load, store * store
    norm = ((mac * mac + load * load + store * store) ** 0.5) ** 0.5
    return norm + rates.cube_block_cycles / 2


def block_cycles(
    rates: Rates, height: Numbers, width: Numbers, crossed: Numbers, closes: Numbers
) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    """The four stages of a block.

    `crossed`: the mask's edge crosses it. `closes`: it bears what a core pays once for a row,
    the load of Q and the writing of the output.
    """
    m, w = (height + 15) // 16 * 16, (width + 15) // 16 * 16
    share = (m / 16 + rates.vectors - 1) // rates.vectors * 16  # the first vector core's queries
    queries = smaller(height, share)
    masked = smaller(crossed + rates.masks_every_block, 1.0)
    per_score = rates.score_cycles + masked * rates.mask_cycles
    softmax = queries * ((width + 31) // 32 * 32 * per_score + rates.softmax_row_cycles)
    idle = rates.vector_block_cycles / 2
    loaded_queries = height * (1 - rates.keeps_query * (1 - closes))
    weights, opening = height * w * rates.loads_weights, closes * rates.row_cycles
    d, dv = rates.depth, rates.depth_v
    if rates.backward:
        # QK' and dO V' first; then dS K, dS' Q and P' dO, each added into a fp32 workspace.
        loaded = 2 * (width + height) * (d + dv)
        first = cube_cycles(rates, m * w * (d + dv), loaded, 8 * height * w * rates.store_cycles)
        loaded = 6 * weights + 2 * width * d + 2 * height * (d + dv)
        added = 4 * (height * d + width * (d + dv)) * rates.atomic_cycles
        second = cube_cycles(rates, m * w * (2 * d + dv), loaded, added)
        return first + opening, softmax + idle, second, idle + 0 * softmax
    loaded = 2 * d * (width + loaded_queries)
    first = cube_cycles(rates, m * w * d, loaded, 4 * height * w * rates.store_cycles)
    value_loads = 1 + (width > 512) * ((height - 1) // 128)  # a wider V does not stay in L1
    loaded = 2 * (weights + width * dv * value_loads)
    second = cube_cycles(rates, m * w * dv, loaded, 4 * height * dv * rates.store_cycles)
    update = queries * (dv * rates.rescale_cycles + closes * rates.query_cycles)
    return first + opening, softmax + idle, second, update + idle


def part_cycles(rates: Rates, queries: Numbers) -> tuple[Numbers, Numbers]:
    """The merge's two stages, for one fp32 part of a slice: load it; scale it and add it."""
    elements = queries * rates.depth_v
    load = _LOAD_LATENCY_CYCLES + 4 * elements * rates.vector_load_cycles
    return load, 2 * (_INSTRUCTION_CYCLES + elements * _FP32_CYCLES)
