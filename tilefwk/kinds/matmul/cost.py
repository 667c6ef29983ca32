"""The stage costs of a matmul, and the two forms of its time.

A step of the pipeline is one base block along K. A load into L1 serves several steps and a write
ends many, so each step bears its share of both; what cannot overlap at the two ends is added.
"""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, any_of, ceil_div, maximum, minimum, round_up, where
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.tiles import TaskLayout, Tiles, lay_out
from tilefwk.kinds.matmul.traffic import (
    Traffic,
    merge_traffic_us,
    missed_bytes,
    partial_bytes,
    product_traffic,
)
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import contended_us, least_memory_us
from tilefwk.sim.pipeline import Stage, pipelined_cycles
from tilefwk.sim.program import CoreWork, Phase, Program, Run

# From the pipe times of the vendor's matmul samples.
_L0_MOVE_CYCLES = 47
_LOAD_SCALAR_CYCLES = 125
_ALIASED_PITCH_BYTES = 32 * 1024  # empirical: rows this far apart seem to share a memory bank
_SHORTEST_ROW_BYTES = 128  # no timing shows that shorter rows move any faster
_MERGE_STAGES = (Stage("add slices", "vector"),)


class _Task(NamedTuple):
    rows: Numbers
    columns: Numbers
    k: Numbers
    cube_rows: Numbers  # padded to whole fractals, as the cube works
    cube_columns: Numbers
    cube_k: Numbers  # of one step
    steps: Numbers
    a_loads: Numbers
    b_loads: Numbers


class Product(NamedTuple):
    stages: tuple[Stage, ...]
    cycles: tuple[Numbers, ...]  # of one step, for each stage
    task_steps: Numbers
    head_cycles: Numbers  # the rest of the first load
    tail_cycles: Numbers  # the rest of the last write
    memory_us: Numbers


def closed_form_us(
    problem: GroupedProduct, chip: Chip, tiles: Tiles, constants: Constants
) -> Numbers:
    layout = lay_out(problem, tiles)
    time_us = launch_us(layout.blocks, constants)
    if problem.empty:
        return time_us
    product = _product(problem, chip, tiles, layout, constants)
    time_us = time_us + product_us(chip, product, layout.waves, constants)
    if any_of(layout.slices > 1):
        core_us = _merge_cycles(problem, chip, layout, constants) / chip.clock_mhz
        memory_us = merge_traffic_us(problem, chip, layout, constants)
        merge_us = contended_us(core_us, memory_us, constants["overlap"])
        time_us = time_us + (layout.slices > 1) * merge_us
    return time_us


def event_program(
    problem: GroupedProduct, chip: Chip, tiles: Tiles, constants: Constants
) -> Program:
    layout = lay_out(problem, tiles)
    start_us, overlap = float(launch_us(layout.blocks, constants)), constants["overlap"]
    if problem.empty:
        return Program(chip.clock_mhz, start_us, ())
    product = _product(problem, chip, tiles, layout, constants)
    core_type = "MIX" if problem.uses_vector else "AIC"
    counts = int(layout.tasks), int(layout.cores), int(layout.waves)
    phases = [product_phase(product, core_type, *counts, overlap)]
    if layout.slices > 1:
        adding = Run(1, (_merge_cycles(problem, chip, layout, constants),))
        work = [CoreWork([adding], int(layout.cores) * chip.vector_cores_per_cube)]
        memory_us = merge_traffic_us(problem, chip, layout, constants)
        phases.append(Phase("merge", "AIV", _MERGE_STAGES, work, memory_us, overlap))
    return Program(chip.clock_mhz, start_us, tuple(phases))


def product_us(chip: Chip, product: Product, waves: Numbers, constants: Constants) -> Numbers:
    cycles = pipelined_cycles(product.stages, product.cycles, waves * product.task_steps)
    core_us = (product.head_cycles + cycles + product.tail_cycles) / chip.clock_mhz
    return contended_us(core_us, product.memory_us, constants["overlap"])


def product_phase(
    product: Product, core_type: str, tasks: int, cores: int, waves: int, overlap: float
) -> Phase:
    last_write = Run(1, (*[0.0] * (len(product.stages) - 1), product.tail_cycles))
    busiest = max(tasks - (waves - 1) * cores, 1)
    work = [
        CoreWork(
            [Run(own_tasks * int(product.task_steps), product.cycles), last_write],
            count,
            product.head_cycles,
        )
        for own_tasks, count in ((waves, busiest), (waves - 1, cores - busiest))
        if count
    ]
    return Phase("matmul", core_type, product.stages, work, product.memory_us, overlap)


def roofline_us(problem: GroupedProduct, chip: Chip) -> float:
    if problem.empty:
        return 0.0
    macs_per_us = chip.cube_cores * macs_per_cycle(problem, chip) * chip.clock_mhz
    moved_bytes = problem.a_bytes + problem.b_bytes + max(problem.output_bytes - chip.l2_bytes, 0)
    memory_us = least_memory_us(chip, moved_bytes, warm=problem.op.l2 == "warm")
    return max(problem.total_rows * problem.n * problem.op.k / macs_per_us, memory_us)


def _product(
    problem: GroupedProduct, chip: Chip, tiles: Tiles, layout: TaskLayout, constants: Constants
) -> Product:
    missed = missed_bytes(problem, chip, tiles, layout, constants)
    traffic = product_traffic(problem, chip, layout, missed, constants)
    return product_of(problem, chip, tiles, layout, traffic, constants)


def product_of(
    problem: GroupedProduct,
    chip: Chip,
    tiles: Tiles,
    layout: TaskLayout,
    traffic: Traffic,
    constants: Constants,
) -> Product:
    task = _typical_task(problem, tiles, layout)
    steps, a_loads, b_loads = task.steps, task.a_loads, task.b_loads

    scalar = constants["scalar_step_cycles"] + _LOAD_SCALAR_CYCLES * (a_loads + b_loads) / steps
    load_a, load_b = _load_cycles(problem, chip, tiles, task, traffic, constants)
    load = load_a + load_b
    to_l0 = _L0_MOVE_CYCLES + task.cube_k * problem.element_bytes * (
        task.cube_rows / chip.l1_to_l0a_bytes_per_cycle
        + task.cube_columns / chip.l1_to_l0b_bytes_per_cycle
    )
    leaves_sums = problem.scales_on_vector | (layout.slices > 1)
    out_width = where(leaves_sums, ACCUMULATOR_BYTES, problem.out_bytes)
    out_bytes = task.rows * _line_bytes(chip, task.columns, tiles.base_n, problem.n, out_width)
    write = out_bytes * (constants["write_factor"] / chip.fixpipe_bytes_per_cycle) / steps
    macs = task.cube_rows * task.cube_columns * task.cube_k
    cube = macs * (constants["cube_factor"] / macs_per_cycle(problem, chip))
    stall = (tiles.l0c_buffers == 1) * constants["write_stall"] * write
    cube = cube + constants["cube_step_cycles"] + stall

    miss_share = maximum(traffic.a_miss_share, traffic.b_miss_share)
    wait = constants["load_wait_cycles"] + constants["miss_wait_cycles"] * miss_share
    step_wait = wait * maximum(a_loads, b_loads) / steps
    # One L1 buffer of several blocks is emptied at the cube's pace, not at that of MTE1.
    paced_by_cube = tiles.l1_buffers == 1
    if any_of(paced_by_cube):
        paced_by_cube = paced_by_cube & (minimum(a_loads, b_loads) < steps)
    stages = [
        Stage("issue", "scalar"),
        Stage("load L1", "MTE2", buffers=tiles.l1_buffers, held_for=1 + paced_by_cube),
        Stage("load L0", "MTE1", buffers=tiles.l0_buffers, handoff_cycles=step_wait),
        Stage("multiply", "cube"),
        Stage("write", "FixPipe"),
    ]
    cycles = [scalar, load, to_l0, cube, write]
    finish = write
    if problem.uses_vector:
        scale, widen = _vector_cycles(problem, chip, task, constants)
        stages.append(Stage("convert", "vector"))
        cycles.append(scale + widen)
        finish = write + scale

    # Of a long load and the steps that it feeds, the quicker one is left without overlap.
    compute = maximum(maximum(scalar, to_l0), cube)
    first_load = steps * (load_a / a_loads + load_b / b_loads) - load
    head = first_load * minimum(compute / load, 1) + wait - step_wait
    tail = (steps - 1) * minimum(finish, maximum(compute, load))
    return Product(tuple(stages), tuple(cycles), steps, head, tail, traffic.time_us)


def _typical_task(problem: GroupedProduct, tiles: Tiles, layout: TaskLayout) -> _Task:
    """Return the busiest core's mean task.

    It has one whole block, and blocks of mean size in the other waves.
    """

    def extent(base: Numbers, length: int, total: int, blocks: Numbers) -> Numbers:
        mean = total / blocks
        return mean + (minimum(base, length) - mean) / layout.waves

    whole_m, whole_n = round_up(problem.rows, FRACTAL), round_up(problem.n, FRACTAL)
    steps = ceil_div(layout.slice_k, tiles.base_k)
    return _Task(
        rows=extent(tiles.base_m, problem.rows, problem.total_rows, layout.row_blocks),
        columns=extent(tiles.base_n, problem.n, problem.n, layout.column_blocks),
        k=layout.slice_k,
        cube_rows=extent(tiles.base_m, whole_m, problem.padded_rows, layout.row_blocks),
        cube_columns=extent(tiles.base_n, whole_n, whole_n, layout.column_blocks),
        cube_k=round_up(layout.slice_k, problem.fractal_k) / steps,
        steps=steps,
        a_loads=ceil_div(steps, tiles.step_ka),
        b_loads=ceil_div(steps, tiles.step_kb),
    )


def _load_cycles(
    problem: GroupedProduct,
    chip: Chip,
    tiles: Tiles,
    task: _Task,
    traffic: Traffic,
    constants: Constants,
) -> tuple[Numbers, Numbers]:
    """A step's share of the loads of A and of B into L1."""
    op, width = problem.op, problem.element_bytes

    def pieces(count: Numbers, elements: Numbers, stride: Numbers, pitch: int) -> Numbers:
        """Price these transfers as the bytes that would keep the port as busy."""
        line, moved = chip.gm_align_bytes, _line_bytes(chip, elements, stride, pitch, width)
        stride_bytes = stride * int(8 * width) // 8
        aligned_to = stride_bytes & -stride_bytes
        is_ragged = (stride < pitch) & (aligned_to < minimum(stride_bytes, line))
        moved = moved * (1 + is_ragged * (constants["ragged_factor"] - 1))
        if pitch * width % _ALIASED_PITCH_BYTES == 0:
            moved = moved + line * (constants["aliased_pitch_factor"] - 1)
        return count * moved

    def along_k(rows: Numbers, loads: Numbers, step: Numbers) -> Numbers:
        return pieces(rows * loads, task.k / loads, step * tiles.base_k, problem.k)

    if problem.converted[0]:
        a_bytes = task.cube_rows * task.cube_k * task.steps * width
    elif op.trans_a:
        a_bytes = pieces(task.k, task.rows, tiles.base_m, problem.rows)
    else:
        a_bytes = along_k(task.rows, task.a_loads, tiles.step_ka)
    if problem.has_fractal_b or problem.widens_weights:
        b_bytes = task.cube_columns * task.cube_k * task.steps * width
    elif op.trans_b:
        b_bytes = along_k(task.columns, task.b_loads, tiles.step_kb)
    else:
        b_bytes = pieces(task.k, task.columns, tiles.base_n, problem.n)
    a_cycles = a_bytes * load_cycles_per_byte(chip, traffic.a_miss_share, constants) / task.steps
    b_cycles = b_bytes * load_cycles_per_byte(chip, traffic.b_miss_share, constants) / task.steps
    return 0.0 if problem.resident[0] else a_cycles, 0.0 if problem.resident[1] else b_cycles


def load_cycles_per_byte(chip: Chip, miss_share: Numbers, constants: Constants) -> Numbers:
    per_byte = constants["load_factor"] / chip.gm_to_l1_bytes_per_cycle
    return per_byte * (1 + constants["miss_factor"] * miss_share)


def _vector_cycles(
    problem: GroupedProduct, chip: Chip, task: _Task, constants: Constants
) -> tuple[Numbers, Numbers]:
    """A step's share of scaling the sums, and of widening the weights."""
    columns = task.columns / chip.vector_cores_per_cube
    sums = problem.scales_on_vector * task.rows * columns / task.steps
    weights = problem.widens_weights * columns * task.cube_k
    return sums * constants["scale_cycles"], weights * constants["widen_cycles"]


def _line_bytes(
    chip: Chip, elements: Numbers, stride: Numbers, pitch: int, width: Numbers
) -> Numbers:
    """The bytes of the memory lines that a piece of a row touches, on average.

    Pieces start at multiples of `stride` in rows of `pitch` elements. A port moves whole lines,
    which is why short or unaligned pieces are slow. Whole rows follow each other, and share lines.
    """
    starts = minimum(stride, pitch) | pitch
    aligned_to = minimum((starts & -starts) * width, chip.gm_align_bytes)
    touched = chip.gm_align_bytes + maximum(elements * width - aligned_to, 0)
    return where(stride >= pitch, maximum(pitch * width, _SHORTEST_ROW_BYTES), touched)


def macs_per_cycle(problem: GroupedProduct, chip: Chip) -> float:
    return chip.fp16_macs_per_cycle * problem.macs_against_fp16


def launch_us(blocks: Numbers, constants: Constants) -> Numbers:
    return constants["launch_us"] + constants["core_launch_us"] * blocks


def _merge_cycles(
    problem: GroupedProduct, chip: Chip, layout: TaskLayout, constants: Constants
) -> Numbers:
    reading = partial_bytes(problem, layout) / chip.gm_to_ub_bytes_per_cycle
    writing = problem.output_bytes / chip.ub_to_gm_bytes_per_cycle
    vector_cores = layout.cores * chip.vector_cores_per_cube
    return constants["merge_us"] * chip.clock_mhz + (reading + writing) / vector_cores
