"""The stage costs of the kernels that cut K into slices.

For each slice, a core holds up to three blocks of one operand in L1 and streams the other past
them. A step is one block of the output over one slice; it is added to fp32 sums in the workspace.
"""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, ceil_div, maximum, minimum, round_up, where
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.cost import Product, load_cycles_per_byte, macs_per_cycle
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.traffic import first_miss_share, miss_share, shared_us
from tilefwk.kinds.matmul.v3.default_split import SPLIT_BLOCK
from tilefwk.kinds.matmul.v3.knowledge import Knowledge
from tilefwk.sim.constants import Constants
from tilefwk.sim.pipeline import Stage

_STAGES = (Stage("load L1", "MTE2"), Stage("multiply", "cube"), Stage("write", "FixPipe"))


class VectorPass(NamedTuple):
    name: str
    cycles: Numbers  # of each vector core
    memory_us: Numbers


class SplitWork(NamedTuple):
    cores: Numbers
    tasks: Numbers  # each is one slice of K
    product: Product
    adding: VectorPass


def split_work(
    problem: GroupedProduct, chip: Chip, record: Knowledge, is_shared: bool, constants: Constants
) -> SplitWork:
    """`is_shared`: each core takes some slices of the whole output, not all slices of a part."""
    m, n, k = problem.rows, problem.n, problem.k
    task_rows, task_columns = minimum(record.singleCoreM, m), minimum(record.singleCoreN, n)
    parts = ceil_div(m, task_rows) * ceil_div(n, task_columns)
    slices = ceil_div(k, record.singleCoreK)
    cores = minimum(record.usedCoreNum, slices if is_shared else parts)
    rows, columns = (m, n) if is_shared else (task_rows, task_columns)
    tasks = slices if is_shared else slices * cores * ceil_div(parts, cores)
    depth = minimum(record.singleCoreK, k)

    holds_b = record.stepN > 1
    held, streamed = where(holds_b, columns, rows), where(holds_b, rows, columns)
    groups = ceil_div(held, SPLIT_BLOCK * maximum(record.stepM, record.stepN))
    task_side: Numbers = where(holds_b, task_rows, task_columns)
    pieces = ceil_div(streamed, task_side)
    steps = ceil_div(rows, SPLIT_BLOCK) * ceil_div(columns, SPLIT_BLOCK)
    line_bytes = depth * problem.element_bytes
    held_bytes, streamed_bytes = pieces * held * line_bytes, groups * streamed * line_bytes

    # Between two adds to one sum lie all cores' sums and one slice of their operands.
    live_sums = cores * task_rows * task_columns * ACCUMULATOR_BYTES
    spilled = miss_share(chip, live_sums * constants["split_l2_factor"], constants)
    first = first_miss_share(problem, chip, constants)
    operand_bytes = problem.a_bytes + problem.b_bytes
    loaded = maximum(tasks * (held_bytes + streamed_bytes), operand_bytes)
    again = miss_share(chip, operand_bytes + live_sums, constants) if is_shared else 0.0
    missed = operand_bytes * first + (loaded - operand_bytes) * again
    summed = slices * (m * n * ACCUMULATOR_BYTES)
    from_hbm, from_l2 = missed + 2 * summed * spilled, loaded - missed + summed * (1 - spilled)

    per_byte = load_cycles_per_byte(chip, missed / loaded, constants)
    write = rows * columns * ACCUMULATOR_BYTES / chip.fixpipe_bytes_per_cycle
    write = write * constants["sum_write_factor"]
    macs = round_up(rows, FRACTAL) * round_up(columns, FRACTAL) * depth
    cube = macs * constants["cube_factor"] / macs_per_cycle(problem, chip)
    cube = cube + steps * record.stepKa * constants["cube_step_cycles"]
    # The held operand has one buffer, so the cube waits while it is replaced.
    refill = held_bytes * per_byte * constants["hold_stall"]
    refill = refill + groups * pieces * constants["hold_wait_cycles"]
    load = (held_bytes + streamed_bytes) * per_byte
    cube = cube + refill + (record.dbL0C == 1) * write
    cycles = load / steps, cube / steps, write / steps
    product = Product(
        _STAGES, cycles, steps, 0.0, 0.0, shared_us(chip, from_hbm, from_l2, constants)
    )

    buffers = cores if is_shared else 1
    sums = buffers * (m * n * ACCUMULATOR_BYTES)
    adding = sums / chip.gm_to_ub_bytes_per_cycle * constants["add_factor"]
    adding = adding / (cores * chip.vector_cores_per_cube)
    waits_us = constants["add_us"] + constants["add_core_us"] * buffers
    moved = sums + problem.output_bytes
    memory_us = shared_us(chip, moved * spilled, moved * (1 - spilled), constants)
    merge = VectorPass("merge", waits_us * chip.clock_mhz + adding, memory_us)
    return SplitWork(cores, tasks, product, merge)
