"""The vendor's rule for a long K: each core splits its own, or the cores share it out."""

from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.kinds.matmul.record import LONGEST_ROW
from tilefwk.kinds.matmul.v3.knowledge import (
    CORES_SPLIT_K,
    CORES_SPLIT_K_NZ_OUTPUT,
    OWN_SPLIT_K,
    OWN_SPLIT_K_SLIM,
    OWN_SPLIT_K_THROUGH_L1,
    Knowledge,
    Shape,
)

SPLIT_BLOCK = 128
HELD_SIDE = 384  # of the operand that stays in L1 while the other streams past
_LONG_K = 27392


class SplitLayout(NamedTuple):
    step_m: int
    step_n: int
    step_k: int
    depth_a: int
    depth_b: int
    iterate_order: int


HOLDS_A, HOLDS_B = (
    SplitLayout(3, 1, 3, 9, 6, 1),
    SplitLayout(1, 3, 3, 6, 9, 0),
)  # the vendor's MK and NK
_TWO_BLOCKS, _ONE_BLOCK = SplitLayout(2, 1, 4, 8, 8, 1), SplitLayout(1, 1, 4, 8, 8, 1)


def is_tiny(shape: Shape) -> bool:
    return shape.is_fp32 and shape.m <= 64 and shape.n <= 64 and shape.k >= 6144


def slice_k(shape: Shape) -> int:
    """The length of K that one core sums at a time, where the cores share K out."""
    return 768 // shape.width


def long_side(shape: Shape, layout: SplitLayout) -> int:
    """A task's extent along the streamed operand: as much as keeps all cores' sums in L2."""
    held, streamed = (shape.m, shape.n) if layout == HOLDS_A else (shape.n, shape.m)
    held, slice_bytes = min(HELD_SIDE, held), slice_k(shape) * shape.width
    free_bytes = 7 * shape.l2_bytes // 10 // shape.cores - slice_bytes * held
    limit = max(free_bytes // (slice_bytes + 4 * held), 1)
    if streamed <= limit:
        return streamed
    return round_up(ceil_div(streamed, ceil_div(streamed, round_up(limit, 128))), 128)


def shared_split(shape: Shape, base: Knowledge) -> Knowledge | None:
    if not _wants_shared_split(shape):
        return None
    m, n, k, row_bytes = shape.m, shape.n, shape.k, shape.n * shape.width
    holds_b = m > n and m >= 128 and row_bytes % 32 == 0 and not (n == 16 and m >= 2048)
    holds_b = holds_b and (shape.is_aligned(m) or not (shape.is_aligned(n) or row_bytes <= 256))
    cores = ceil_div(k, slice_k(shape))
    if is_tiny(shape):
        cores = 8 + (k - 6144) // 1024 + ceil_div(m, 16) + ceil_div(n, 16)
    return in_shared_layout(shape, base, HOLDS_B if holds_b else HOLDS_A)._replace(
        usedCoreNum=min(shape.cores, cores),
        tilingEnable=CORES_SPLIT_K_NZ_OUTPUT if min(m, n) > 128 and n % 16 else CORES_SPLIT_K,
    )


def in_shared_layout(shape: Shape, base: Knowledge, layout: SplitLayout) -> Knowledge:
    long = long_side(shape, layout)
    rows, columns = (HELD_SIDE, long) if layout == HOLDS_A else (long, HELD_SIDE)
    tiling = _in_layout(shape, base, layout)
    return tiling._replace(singleCoreM=rows, singleCoreN=columns, tilingEnable=CORES_SPLIT_K)


def _wants_shared_split(shape: Shape) -> bool:
    m, n, k, cores = shape.m, shape.n, shape.k, shape.cores
    blocks = ceil_div(m, 128) * ceil_div(n, 128)
    reads_well = not shape.is_fp32 or all(
        shape.is_aligned(inner) for _, inner in (shape.a_axes, shape.b_axes)
    )
    fills_cores = min(m, n) > 384 and 10 * blocks > 8 * round_up(blocks, cores)
    return (
        (k >= 384 * cores and blocks < cores // 2 and shape.transposes != "NT")
        or is_tiny(shape)
        or (shape.transposes == "TN" and 1000 <= k <= 4608 and max(m, n) <= 256)
        or (k >= _LONG_K and not (fills_cores and reads_well and not shape.is_aligned(n)))
    )


def own_split(shape: Shape, base: Knowledge, *, has_l2_tiles: bool) -> Knowledge | None:
    m, n, k, cores = shape.m, shape.n, shape.k, shape.cores
    is_wide, is_tall = _is_listed(shape, m, n), _is_listed(shape, n, m)
    if not (is_wide or is_tall or _wants_own_split(shape, has_l2_tiles)):
        return None
    layout = HOLDS_A
    if not shape.bias and min(m, n) < 384:
        layout = _ONE_BLOCK
    elif not shape.bias and ceil_div(m, 384) * ceil_div(n, 3072) < cores:
        layout = _TWO_BLOCKS
    rows, columns, used = _own_task(shape, base, layout)

    is_slim = shape.is_fp32 and shape.transposes == "NT" and n <= 64 and m >= 1920
    is_slim = is_slim and _LONG_K <= k < LONGEST_ROW
    fill = m * n / (rows * columns * cores)
    is_poor = shape.is_aligned(n) and 896 <= n <= 2048 and (columns <= 640 or fill < 0.85)
    if (columns < 512 or fill < 0.7 or is_poor) and not (is_slim or is_wide or is_tall):
        return None
    if is_wide or (256 < rows <= 384 and (shape.is_aligned(n) or not shape.is_fp32)):
        layout, used = HOLDS_A, cores
    elif is_tall:
        layout, used = HOLDS_B, cores

    converts = any(shape.conversions)
    strides = (axes[0 if converts else 1] for axes in (shape.a_axes, shape.b_axes))
    kernel = OWN_SPLIT_K
    if (is_slim or is_tall) and not converts:
        kernel = OWN_SPLIT_K_SLIM
    elif not (shape.is_fp32 or shape.bias or n % 128 or is_wide) and max(strides) <= LONGEST_ROW:
        kernel = OWN_SPLIT_K_THROUGH_L1
    return _in_layout(shape, base, layout)._replace(
        usedCoreNum=used,
        singleCoreM=rows,
        singleCoreN=columns,
        l2IterateOrder=int(is_tall),
        tilingEnable=kernel,
    )


def _is_listed(shape: Shape, short: int, long: int) -> bool:
    """One family of shapes that the vendor treats by name."""
    sizes_match = shape.k == 1536 and short == 384 and long >= 49152 and long % 128 == 0
    return sizes_match and not shape.is_fp32 and short * long <= 0.65 * shape.l2_bytes / 4


def _wants_own_split(shape: Shape, has_l2_tiles: bool) -> bool:
    m, n, k, cores = shape.m, shape.n, shape.k, shape.cores
    is_large = min(m, k) >= 384 and n >= 1024 and m * k >= 737_280 and m * n >= 393_216 * cores
    is_gradient = shape.transposes == "TN" and shape.is_aligned(n) and k >= 11000
    is_gradient = is_gradient and min(m, n) >= 6144 and (m % 8192 == 0 or n % 8192 == 0)
    is_aliased = shape.transposes == "NT" and cores == 24 and k % 16384 == 0 and not shape.is_fp32
    is_aliased = is_aliased and min(m, n) >= 1280 and max(m, n) <= 8192 and not shape.conversions.b
    return k >= _LONG_K or (is_large and not has_l2_tiles) or is_gradient or is_aliased


def _own_task(shape: Shape, base: Knowledge, layout: SplitLayout) -> tuple[int, int, int]:
    """Rows, columns and cores."""
    m, n, cores = shape.m, shape.n, shape.cores
    row_unit, column_unit = (256 if shape.trans_a else 32) // shape.width, 256 // shape.width

    def cut(down: int, across: int) -> tuple[int, int, int]:
        rows = round_up(ceil_div(m, down), row_unit)
        columns = round_up(ceil_div(n, across), column_unit)
        return rows, columns, ceil_div(m, rows) * ceil_div(n, columns)

    task = base.singleCoreM, base.singleCoreN, base.usedCoreNum
    down, across = ceil_div(m, SPLIT_BLOCK * layout.step_m), _snap(ceil_div(n, 3072), cores)
    if down * across >= cores:
        down = max(cores // across, 1)
        rows, columns, count = cut(down, across)
        task = min(m, rows), columns, min(count, cores)
        if count >= cores:
            return task
    across, most, columns = max(cores // down, 1), 0, n
    while across <= cores and most < cores and columns >= 1024:
        across = _snap(across, cores)
        rows, columns, count = cut(cores // across, across)
        if count > most:
            task, most = (min(m, rows), min(n, columns), count), count
        across += 1
    return task


def _snap(count: int, cores: int) -> int:
    """The next divisor of the core count; beyond it, its nearest multiple."""
    if count > cores:
        return (count + (cores - 1) // 2) // cores * cores
    return next(divisor for divisor in range(count, cores + 1) if cores % divisor == 0)


def _in_layout(shape: Shape, base: Knowledge, layout: SplitLayout) -> Knowledge:
    depth = 256 // shape.width
    return base._replace(
        singleCoreK=layout.step_k * depth,
        baseM=SPLIT_BLOCK,
        baseN=SPLIT_BLOCK,
        baseK=depth,
        depthA1=layout.depth_a,
        depthB1=layout.depth_b,
        stepM=layout.step_m,
        stepN=layout.step_n,
        iterateOrder=layout.iterate_order,
        stepKa=layout.step_k,
        stepKb=layout.step_k,
        dbL0C=2,
    )
