"""The time of a plan's work: in closed form for many candidates, and for the event engine."""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, any_of, maximum, minimum
from tilefwk.base.hardware import Chip
from tilefwk.kinds.vector.baseline import stock_cores
from tilefwk.kinds.vector.constants import ROW_BY_ROW_FACTORS
from tilefwk.kinds.vector.layout import PlaneLayout
from tilefwk.kinds.vector.record import VectorOp
from tilefwk.kinds.vector.work import Arithmetic, Transfers, Work
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import (
    BYTES_PER_US_PER_TBPS,
    contended_us,
    hbm_us,
    l2_hit_share,
    l2_us,
    least_memory_us,
)
from tilefwk.sim.pipeline import Stage, fill_cycles, period_cycles, pipelined_cycles
from tilefwk.sim.program import CoreWork, Phase, Program, Run

_FULL_REDUCTION = 256  # elements; stock reductions of fewer start about as fast as an add


class Costs(NamedTuple):
    launch_us: Numbers
    stages: tuple[Stage, ...]
    cycles: tuple[Numbers, ...]  # of each stage, for one tile
    restart_cycles: Numbers  # between two blocks on one core
    memory_us: Numbers
    merge_cycles: Numbers
    overlap: float


def stage_costs(
    op: VectorOp, layout: PlaneLayout, chip: Chip, work: Work, constants: Constants
) -> Costs:
    latency = constants["latency_cycles"]
    stages = (
        Stage("load", "MTE2", work.buffers, held_for=2 if layout.kernel.only_copies else 1),
        Stage("compute", "VEC", work.buffers, handoff_cycles=latency if layout.loads else 0.0),
        Stage("store", "MTE3", work.buffers),
    )
    vector_cycles = constants["tile_cycles"] * work.passes
    vector_cycles = vector_cycles + constants["repack_cycles"] * work.loads.repacked_rows
    for factor, arithmetic in work.arithmetic.items():
        vector_cycles = vector_cycles + _vector_cycles(factor, arithmetic, constants)
    cycles = (
        _transfer_cycles(work.loads, chip.gm_to_ub_bytes_per_cycle, constants),
        vector_cycles,
        _transfer_cycles(work.stores, chip.ub_to_gm_bytes_per_cycle, constants),
    )
    restart_cycles = 0.0
    if any_of(work.waves > 1):
        drain_cycles = fill_cycles(stages, cycles) - period_cycles(stages, cycles)
        restart_cycles = constants["wave_cycles"] + drain_cycles
    launch_us = launch_cost_us(op, chip, work.blocks, constants)
    # The set-up goes by the op's size: no timing shows that a tiling could save any of it.
    elements, usual_cores = layout.rows * layout.cols, stock_cores(layout, chip)
    launch_us = launch_us + constants["split_setup_us"] * (1 - 1 / usual_cores)
    if layout.kernel.is_library_row_op:
        busy_share = usual_cores / chip.vector_cores
        launch_us = launch_us + constants["row_op_setup_us"] * busy_share**2
    elif layout.reduced and not op.autofuse:
        launch_us = launch_us + constants["reduce_setup_us"] * min(elements / _FULL_REDUCTION, 1)
    return Costs(
        launch_us,
        stages,
        cycles,
        restart_cycles,
        _memory_us(op, chip, work, constants),
        _merge_cycles(chip, work, constants) if any_of(work.partial_bytes) else 0.0,
        constants["overlap"],
    )


def launch_cost_us(op: VectorOp, chip: Chip, blocks: Numbers, constants: Constants) -> Numbers:
    """Return the kernel's start, which is linear in its cores, as in the vendor's own model."""
    cores = minimum(blocks, chip.vector_cores)
    share = constants["static_launch_share"] if op.static else 1.0
    return constants["launch_us"] * share + cores * constants["core_launch_us"]


def closed_form_us(chip: Chip, work: Work, costs: Costs) -> Numbers:
    core_cycles = pipelined_cycles(costs.stages, costs.cycles, work.tiles)
    core_us = (core_cycles + (work.waves - 1) * costs.restart_cycles) / chip.clock_mhz
    tiles_us = contended_us(core_us, costs.memory_us, costs.overlap)
    return costs.launch_us + tiles_us + costs.merge_cycles / chip.clock_mhz


def as_program(chip: Chip, work: Work, costs: Costs, block_tiles: int, total_tiles: int) -> Program:
    """Core c runs blocks c, c + cores, ...; every busy block but the last has `block_tiles`."""
    busy, cycles = int(work.busy_blocks), tuple(map(float, costs.cycles))
    cores = min(busy, chip.vector_cores)
    waves, last_core = int(work.waves), (busy - 1) % cores
    groups = (  # cores, their blocks, their tiles
        (last_core, waves, waves * block_tiles),
        (1, waves, total_tiles - (busy - waves) * block_tiles),
        (cores - last_core - 1, waves - 1, (waves - 1) * block_tiles),
    )
    core_work = [
        CoreWork([Run(tiles, cycles)], count, float((blocks - 1) * costs.restart_cycles))
        for count, blocks, tiles in groups
        if count
    ]
    phases = [Phase("tiles", "AIV", costs.stages, core_work, float(costs.memory_us), costs.overlap)]
    if costs.merge_cycles:
        merging = CoreWork([Run(1, (float(costs.merge_cycles),))], cores)
        phases.append(
            Phase("merge", "AIV", (Stage("merge", "VEC"),), [merging], 0.0, costs.overlap)
        )
    return Program(chip.clock_mhz, float(costs.launch_us), tuple(phases))


def roofline_us(layout: PlaneLayout, chip: Chip, warm: bool) -> float:
    if layout.is_empty:
        return 0.0
    read = sum(map(layout.size_bytes, layout.loads))
    written = sum(map(layout.size_bytes, layout.stores))
    through_hbm_us = least_memory_us(chip, read + max(written - chip.l2_bytes, 0), warm)
    return max(through_hbm_us, (read + written) / (chip.l2_tbps * BYTES_PER_US_PER_TBPS))


def _transfer_cycles(
    moved: Transfers, port_bytes_per_cycle: float, constants: Constants
) -> Numbers:
    return (
        moved.size_bytes / (port_bytes_per_cycle * constants["port_share"])
        + moved.segments * constants["segment_cycles"]
        + moved.unaligned_segments * constants["unaligned_cycles"]
    )


def _vector_cycles(factor: str, work: Arithmetic, constants: Constants) -> Numbers:
    element_cycles = (
        work.element_cycles
        + work.reduce_cycles * constants["reduce_factor"]
        + work.wide_cycles * constants["wide_factor"]
    )
    cycles = (
        work.instructions * constants["instruction_cycles"]
        + element_cycles * constants["vector_factor"]
    )
    row_cycles = constants["row_cycles"]
    if factor in ROW_BY_ROW_FACTORS:
        row_cycles += constants["quant_row_cycles"]
    return (
        cycles * (constants[factor] if factor else 1.0)
        + work.reduced_rows * row_cycles
        + work.broadcast_rows * constants["broadcast_cycles"]
    )


def _memory_us(op: VectorOp, chip: Chip, work: Work, constants: Constants) -> Numbers:
    """First touches go to HBM, but for what is warm and the last outputs; all passes through L2."""
    loads, stores = work.loads, work.stores
    read_bytes, written_bytes = _hbm_bytes(loads, constants), _hbm_bytes(stores, constants)
    staying_bytes = 0 if op.write_back else chip.l2_bytes * constants["l2_write_share"]
    evicted_share = 1 - staying_bytes / max(stores.first_bytes, 1)
    evicted_bytes = written_bytes * max(evicted_share, 0)
    turnaround_bytes = minimum(read_bytes, evicted_bytes) * constants["turnaround_share"]
    hbm_bytes = read_bytes + evicted_bytes + turnaround_bytes
    if op.l2 == "warm":
        hbm_bytes = hbm_bytes * (1 - l2_hit_share(chip, loads.first_bytes + stores.first_bytes))
    l2_bytes = read_bytes + written_bytes + loads.repeated_bytes + stores.repeated_bytes
    share = constants["slow_hbm_share" if chip.hbm_tbps < 1 else "hbm_share"]
    return maximum(hbm_us(chip, hbm_bytes, share), l2_us(chip, l2_bytes))


def _hbm_bytes(moved: Transfers, constants: Constants) -> Numbers:
    return (
        moved.first_bytes
        + moved.bursts * constants["burst_bytes"]
        + moved.straddling_bytes * constants["straddle_share"]
    )


def _merge_cycles(chip: Chip, work: Work, constants: Constants) -> Numbers:
    """A barrier; then the busy cores read the partial results back, and fold them."""
    core_bytes = work.partial_bytes / minimum(work.busy_blocks, chip.vector_cores)
    port_bytes_per_cycle = chip.ub_to_gm_bytes_per_cycle * constants["port_share"]
    cycles = constants["merge_cycles"] + 2 * core_bytes / port_bytes_per_cycle
    return (work.partial_bytes > 0) * cycles
