"""What a bank's record must obey. The operator checks none of it, and a bad record gives wrong
numbers without an error, so this is the one owner of these rules for pins, searches and exports."""

from collections.abc import Iterator

from tilefwk.base.arithmetic import Numbers, all_of, any_of, ceil_div, maximum, minimum
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL
from tilefwk.kinds.matmul.tiles import NEEDS
from tilefwk.kinds.matmul.v3.default_split import (
    HOLDS_A,
    HOLDS_B,
    SplitLayout,
    in_shared_layout,
    slice_k,
)
from tilefwk.kinds.matmul.v3.knowledge import BASE, CORES_SPLIT_K, Knowledge, Shape
from tilefwk.space import Check

BIAS_BYTES = 1024  # of the bias table, and of the room that it takes in L1


def safety_checks(shape: Shape, chip: Chip, record: Knowledge) -> Iterator[Check]:
    """Sizes must be at least 1, and small enough that products of three fit 64 bits."""
    is_base, is_split = record.tilingEnable == BASE, record.tilingEnable == CORES_SPLIT_K
    message = "a bank can safely hold only tilingEnable 0 or 3"
    yield Check("kernel", (is_base | is_split) == 0, 0, message)
    yield Check("cores", record.usedCoreNum, shape.cores, "{used} cores, but the chip has {limit}")
    unaligned = (record.baseM | record.baseN | record.baseK) & (FRACTAL - 1)
    yield Check("alignment", unaligned, 0, "baseM, baseN and baseK must be multiples of 16")
    most_buffers = maximum(maximum(record.dbL0A, record.dbL0B), record.dbL0C)
    yield Check("l0_buffers", most_buffers, 2, "{used} buffers, but the most is {limit}")
    yield Check("order", record.iterateOrder, 1, "iterateOrder must be 0 or 1")
    yield Check("l2_order", record.l2IterateOrder, 2, "l2IterateOrder must be 0, 1 or 2")
    yield from _buffer_checks(shape, chip, record)
    if any_of(is_base):
        yield from _only_where(is_base, _base_checks(shape, record))
    if any_of(is_split):
        yield from _only_where(is_split, _split_checks(shape, record))


def _only_where(applies: Numbers, checks: Iterator[Check]) -> Iterator[Check]:
    if all_of(applies):
        return checks
    return (Check(each.name, each.used * applies, each.limit, each.message) for each in checks)


def _buffer_checks(shape: Shape, chip: Chip, record: Knowledge) -> Iterator[Check]:
    row_bytes = record.baseK * shape.width
    a_bytes, b_bytes = record.baseM * row_bytes, record.baseN * row_bytes
    sum_bytes = record.baseM * record.baseN * ACCUMULATOR_BYTES
    l1_bytes = record.depthA1 * a_bytes + record.depthB1 * b_bytes + shape.bias * BIAS_BYTES
    yield Check("L0A", a_bytes * record.dbL0A, chip.l0a_bytes, NEEDS, is_buffer=True)
    yield Check("L0B", b_bytes * record.dbL0B, chip.l0b_bytes, NEEDS, is_buffer=True)
    yield Check("L0C", sum_bytes * record.dbL0C, chip.l0c_bytes, NEEDS, is_buffer=True)
    yield Check("L1", l1_bytes, chip.l1_bytes, NEEDS, is_buffer=True)
    if shape.bias:
        table_bytes = record.baseN * ACCUMULATOR_BYTES
        yield Check("bias_table", table_bytes, BIAS_BYTES, NEEDS, is_buffer=True)


def _base_checks(shape: Shape, record: Knowledge) -> Iterator[Check]:
    is_other = (record.singleCoreM != record.baseM) | (record.singleCoreN != record.baseN)
    message = "the kernel computes one block a task, so singleCoreM and singleCoreN must equal it"
    yield Check("task", is_other, 0, message)
    yield Check("task_k", record.singleCoreK != shape.k, 0, f"singleCoreK must be k, {shape.k}")
    is_several = (record.stepM != 1) | (record.stepN != 1)
    yield Check("task_steps", is_several, 0, "stepM and stepN must be 1")
    step_a, step_b = record.stepKa, record.stepKb
    is_odd_a = (record.depthA1 != step_a) & (record.depthA1 != 2 * step_a)
    is_odd_b = (record.depthB1 != step_b) & (record.depthB1 != 2 * step_b)
    yield Check("depth", is_odd_a | is_odd_b, 0, "each depth must be its K step, or twice that")
    uneven = maximum(step_a, step_b) % minimum(step_a, step_b)
    yield Check("steps", uneven, 0, "one of stepKa and stepKb must divide the other")
    for axis, size, base, count, block in (
        ("M", shape.m, record.baseM, record.l2MTileCnt, record.l2MTileBlock),
        ("N", shape.n, record.baseN, record.l2NTileCnt, record.l2NTileBlock),
    ):
        overruns = (count - 1) * block >= ceil_div(size, base)
        yield Check("l2_tiles", overruns, 0, f"the last L2 tile starts past the end of {axis}")


def _split_checks(shape: Shape, record: Knowledge) -> Iterator[Check]:
    yield Check("split_cores", record.usedCoreNum < 2, 0, "on one core, kernel 3 sums wrongly")
    message = "{used} cores, but K has only {limit} slices"
    yield Check("slices", record.usedCoreNum, ceil_div(shape.k, slice_k(shape)), message)
    yield Check("weight_format", shape.fractal_b, 0, "kernel 3 takes no FRACTAL_NZ weights")
    yield Check("split_n", shape.n % FRACTAL, 0, "kernel 3 is safe only if n is a multiple of 16")
    holds_a, holds_b = (_has_layout(shape, record, each) for each in (HOLDS_A, HOLDS_B))
    message = "kernel 3 is safe only in the vendor's two layouts; leave out their fields"
    yield Check("layout", (holds_a | holds_b) == 0, 0, message)
    message = "with iterateOrder 0 a task spans m, which must then be a multiple of 16"
    yield Check("split_m", holds_b * (shape.m % FRACTAL), 0, message)


def _has_layout(shape: Shape, record: Knowledge, layout: SplitLayout) -> Numbers:
    """The long side may also be the whole axis, as in every run on record."""
    wanted = in_shared_layout(shape, record, layout)._replace(dbL0A=2, dbL0B=2, dbL0C=record.dbL0C)
    long, whole = ("singleCoreN", shape.n) if layout == HOLDS_A else ("singleCoreM", shape.m)
    matches: Numbers = True
    for name, value, needed in zip(Knowledge._fields, record, wanted, strict=True):
        if name == long:
            matches = matches & ((value == needed) | (value == whole))
        elif value is not needed and name != "tilingEnable":
            matches = matches & (value == needed)
    return matches
