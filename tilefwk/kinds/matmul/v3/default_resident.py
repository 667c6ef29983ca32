"""The vendor's rule for products with an operand small enough to stay in L1."""

from tilefwk.base.arithmetic import ceil_div, round_down, round_up
from tilefwk.kinds.matmul.record import CONVERTED_ON_THE_FLY
from tilefwk.kinds.matmul.v3.default_block import BLOCK_ELEMENTS
from tilefwk.kinds.matmul.v3.default_split import is_tiny
from tilefwk.kinds.matmul.v3.knowledge import (
    A_RESIDENT,
    B_RESIDENT,
    NARROW_NZ_OUTPUT,
    NARROW_OUTPUT,
    Knowledge,
    Shape,
)

_L1_BYTES = 524032


def resident_tiling(shape: Shape, base: Knowledge) -> Knowledge:
    """Return the tiling that keeps an operand in L1.

    Where no case applies, the kernel is still the base one.
    """
    cases = (_narrow_output, _resident_a, _resident_b, _resident_half_of_b)
    return next(filter(None, (case(shape, base) for case in cases)), base)


def _narrow_output(shape: Shape, base: Knowledge) -> Knowledge | None:
    n, k, width = shape.n, shape.k, shape.width
    line = 256 // width
    is_narrow = n < 256 and k <= 256 and n % line and line % n and max(n, k) >= 32 // width
    suits_a = shape.is_fp32 or (not shape.trans_a and (shape.is_aligned(k) or k < 128))
    if not (is_narrow and suits_a and shape.m >= 512 * shape.cores):
        return None
    columns = round_up(n, 16)
    rows = round_down(min(BLOCK_ELEMENTS // columns, 767 // width), 128)
    depth = round_down(BLOCK_ELEMENTS // (width * max(rows, columns)), 16)
    steps = ceil_div(k, depth)
    held = min(steps, (_L1_BYTES // width - steps * columns * depth) // (rows * depth))
    is_plain_a = not (shape.trans_a or shape.conversions.a)
    writes_nz = shape.is_fp32 and k % 8 == 0 and n <= 192 and is_plain_a
    return base._replace(
        singleCoreM=rows,
        singleCoreN=columns,
        baseM=rows,
        baseN=columns,
        baseK=depth,
        depthA1=min(held, 8),
        depthB1=steps,
        stepKa=4 if held >= 8 else held,
        stepKb=steps,
        tilingEnable=NARROW_NZ_OUTPUT if writes_nz else NARROW_OUTPUT,
    )


def _resident_a(shape: Shape, base: Knowledge) -> Knowledge | None:
    m, n, k = shape.m, shape.n, shape.k
    is_flat = shape.is_fp32 and shape.transposes == "NT" and m <= 16 < n <= 16 * shape.cores
    fits = k >= 4096 and k % 128 == 0 and 64 * k <= _L1_BYTES - 32768 - 64 * shape.bias
    if not (is_flat and fits) or (m >= 8 and is_tiny(shape)):
        return None
    return base._replace(
        singleCoreM=m,
        singleCoreN=16,
        baseM=16,
        baseN=16,
        baseK=256,
        depthA1=ceil_div(k, 256),
        depthB1=2,
        stepKa=ceil_div(k, 256),
        stepKb=1,
        dbL0C=2,
        l2MTileBlock=1,
        l2NTileBlock=ceil_div(n, 16),
        l2IterateOrder=1,
        tilingEnable=A_RESIDENT,
    )


def _resident_b(shape: Shape, base: Knowledge) -> Knowledge | None:
    m, n, k, width = shape.m, shape.n, shape.k, shape.width
    outer, inner = shape.a_axes
    loads_whole = n in CONVERTED_ON_THE_FLY and not shape.conversions.b
    loads_whole = loads_whole and (not shape.trans_b or k * width in CONVERTED_ON_THE_FLY)
    has_thin_a = shape.is_fp32 and outer >= 72368 and 2 <= inner <= 8
    has_thin_a = has_thin_a and 4 * k * n < _L1_BYTES // 2 - 4 * base.baseN * shape.bias
    if not (m > 16 * max(k, n) and k <= 256 and (loads_whole or has_thin_a)):
        return None
    columns = round_up(min(n, base.baseN), 16 if shape.trans_b else 32 // width)
    across, steps = ceil_div(n, columns), ceil_div(k, base.baseK)
    tiling = base._replace(
        baseN=columns,
        depthA1=2 * steps,
        depthB1=steps * across,
        stepN=across,
        stepKa=steps,
        stepKb=steps,
    )

    def fits(rows: int) -> bool:
        elements = (2 * rows + across * columns) * steps * base.baseK + shape.bias * columns
        return bool(elements * width <= _L1_BYTES)

    if not fits(16):
        return tiling  # the vendor gives the case up, but leaves these fields changed
    rows = base.baseM
    while not fits(rows):
        rows //= 2
    return _down_the_rows(shape, tiling, 2 * rows)._replace(
        singleCoreN=n, baseM=rows, dbL0C=1 + (rows * columns <= BLOCK_ELEMENTS // 2)
    )


def _resident_half_of_b(shape: Shape, base: Knowledge) -> Knowledge | None:
    m = shape.m
    is_listed = not (shape.is_fp32 or shape.bias) and shape.transposes == "NT"
    is_listed = is_listed and shape.n == shape.k == 512 and 30848 <= m <= 98048
    if not (is_listed and 1 <= ceil_div(m, 128) % 12 <= 6):
        return None
    steps = ceil_div(shape.k, base.baseK)
    return _down_the_rows(shape, base, round_up(ceil_div(m, 12), 128))._replace(
        singleCoreN=256,
        baseM=128,
        baseN=256,
        depthA1=2 * steps,
        depthB1=steps,
        stepKa=steps,
        stepKb=steps,
    )


def _down_the_rows(shape: Shape, tiling: Knowledge, task_rows: int) -> Knowledge:
    return tiling._replace(
        singleCoreM=task_rows,
        l2MTileBlock=ceil_div(shape.m, task_rows),
        l2NTileBlock=1,
        l2IterateOrder=1,
        tilingEnable=B_RESIDENT,
    )
