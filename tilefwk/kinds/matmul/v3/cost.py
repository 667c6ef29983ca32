"""The time of MatMulV3's kernels: converting operands, the product, then adding up split sums.

The kernels that keep an operand in L1 are timed as the base one without that operand's loads.
"""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, ceil_div, maximum, minimum
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul import cost
from tilefwk.kinds.matmul.cost import Product
from tilefwk.kinds.matmul.problem import GroupedProduct
from tilefwk.kinds.matmul.tiles import Tiles, lay_out
from tilefwk.kinds.matmul.traffic import first_miss_share, miss_share, product_traffic, shared_us
from tilefwk.kinds.matmul.v3.knowledge import (
    A_RESIDENT,
    B_RESIDENT,
    Conversions,
    Knowledge,
    splits_k_over_cores,
    splits_own_k,
)
from tilefwk.kinds.matmul.v3.split_cost import VectorPass, split_work
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us
from tilefwk.sim.pipeline import Stage
from tilefwk.sim.program import CoreWork, Phase, Program, Run


class KernelVariant(NamedTuple):
    """What all records that are timed together have in common."""

    tiling_enable: int
    conversions: Conversions


class _Work(NamedTuple):
    cores: Numbers
    tasks: Numbers
    product: Product
    before: tuple[VectorPass, ...]
    after: tuple[VectorPass, ...]


def closed_form_us(
    problem: GroupedProduct,
    chip: Chip,
    kernel: KernelVariant,
    record: Knowledge,
    constants: Constants,
) -> Numbers:
    work = _work(problem, chip, kernel, record, constants)
    time_us = cost.launch_us(work.cores, constants)
    waves = ceil_div(work.tasks, work.cores)
    time_us = time_us + cost.product_us(chip, work.product, waves, constants)
    for each in work.before + work.after:
        core_us = each.cycles / chip.clock_mhz
        time_us = time_us + contended_us(core_us, each.memory_us, constants["overlap"])
    return time_us


def event_program(
    problem: GroupedProduct,
    chip: Chip,
    kernel: KernelVariant,
    record: Knowledge,
    constants: Constants,
) -> Program:
    work = _work(problem, chip, kernel, record, constants)
    cores, tasks, overlap = int(work.cores), int(work.tasks), constants["overlap"]

    def phase(each: VectorPass) -> Phase:
        runs = [CoreWork([Run(1, (each.cycles,))], cores * chip.vector_cores_per_cube)]
        return Phase(each.name, "AIV", (Stage(each.name, "vector"),), runs, each.memory_us, overlap)

    product = cost.product_phase(work.product, "AIC", tasks, cores, ceil_div(tasks, cores), overlap)
    phases = (*map(phase, work.before), product, *map(phase, work.after))
    return Program(chip.clock_mhz, float(cost.launch_us(cores, constants)), phases)


def _work(
    problem: GroupedProduct,
    chip: Chip,
    kernel: KernelVariant,
    record: Knowledge,
    constants: Constants,
) -> _Work:
    before: tuple[VectorPass, ...] = ()
    if any(kernel.conversions):
        before = (_conversion(problem, chip, kernel.conversions, record.usedCoreNum, constants),)
        problem = problem._replace(converted=kernel.conversions)
    if splits_k_over_cores(kernel.tiling_enable) or splits_own_k(kernel.tiling_enable):
        is_shared = not splits_own_k(kernel.tiling_enable)
        cores, tasks, product, adding = split_work(problem, chip, record, is_shared, constants)
        return _Work(cores, tasks, product, before, (adding,))

    is_double = (record.depthA1 > record.stepKa) & (record.depthB1 > record.stepKb)
    if held := kernel.tiling_enable % 100:
        problem = problem._replace(resident=(held == A_RESIDENT, held == B_RESIDENT))
        is_double = True
    tiles = Tiles(
        cores=record.usedCoreNum,
        base_m=record.baseM,
        base_n=record.baseN,
        base_k=record.baseK,
        step_ka=record.stepKa,
        step_kb=record.stepKb,
        l1_buffers=1 + is_double,
        l0_buffers=minimum(record.dbL0A, record.dbL0B),
        l0c_buffers=record.dbL0C,
        l2_passes=1,
        split_k=1,
    )
    layout = lay_out(problem, tiles)
    missed = _missed_bytes(problem, chip, record, layout.cores, constants)
    traffic = product_traffic(problem, chip, layout, missed, constants)
    product = cost.product_of(problem, chip, tiles, layout, traffic, constants)
    return _Work(layout.cores, layout.tasks, product, before, ())


def _conversion(
    problem: GroupedProduct,
    chip: Chip,
    converted: Conversions,
    cores: Numbers,
    constants: Constants,
) -> VectorPass:
    moved = converted.a * problem.a_bytes + converted.b * problem.b_bytes
    cycles = moved * constants["convert_cycles"] / (cores * chip.vector_cores_per_cube)
    missed = moved * first_miss_share(problem, chip, constants)
    memory_us = shared_us(chip, missed, 2 * moved - missed, constants)
    return VectorPass("convert", constants["convert_us"] * chip.clock_mhz + cycles, memory_us)


def _missed_bytes(
    problem: GroupedProduct, chip: Chip, record: Knowledge, cores: Numbers, constants: Constants
) -> tuple[Numbers, Numbers]:
    """The bytes of A and of B that come from HBM.

    A tile's tasks are dealt diagonally, so each wave reads across both operands, and its tasks
    share what they fetch. Tiles follow each other along N: the next one rereads the same part of
    A, and the next row of tiles rereads all of B.
    """
    m, n, line_bytes = problem.rows, problem.n, problem.k * problem.element_bytes
    down = _longest_side(ceil_div(m, record.baseM), record.l2MTileCnt, record.l2MTileBlock)
    across = _longest_side(ceil_div(n, record.baseN), record.l2NTileCnt, record.l2NTileBlock)
    rows, columns = minimum(down * record.baseM, m), minimum(across * record.baseN, n)

    def missed(rows: Numbers, columns: Numbers, outputs: Numbers = 0) -> Numbers:
        touched = (rows + columns) * line_bytes + outputs * problem.out_bytes
        return miss_share(chip, touched, constants)

    more_waves = maximum(down * across / cores - 1, 0)
    in_tile_a = missed(rows, minimum(maximum(down, cores) * record.baseN, columns))
    in_tile_b = missed(minimum(maximum(across, cores) * record.baseM, rows), columns)
    a_again = record.l2NTileCnt * minimum(more_waves, across - 1) * in_tile_a
    a_again = a_again + (record.l2NTileCnt - 1) * missed(rows, columns, rows * columns)
    b_again = record.l2MTileCnt * minimum(more_waves, down - 1) * in_tile_b
    b_again = b_again + (record.l2MTileCnt - 1) * missed(rows, n, rows * n)
    first_a, first_b = (
        first_miss_share(problem, chip, constants, new) for new in problem.converted
    )
    return problem.a_bytes * (first_a + a_again), problem.b_bytes * (first_b + b_again)


def _longest_side(tasks: Numbers, count: Numbers, block: Numbers) -> Numbers:
    """The last tile takes whatever tasks remain."""
    return maximum(minimum(block, tasks), tasks - (count - 1) * block)
