"""The tiling that the stock MatMulV3 works out when no bank has the shape."""

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.kinds.matmul.record import LONGEST_ROW
from tilefwk.kinds.matmul.v3.default_block import BLOCK_ELEMENTS, base_tiling
from tilefwk.kinds.matmul.v3.default_resident import resident_tiling
from tilefwk.kinds.matmul.v3.default_split import own_split, shared_split
from tilefwk.kinds.matmul.v3.knowledge import (
    A_RESIDENT,
    BASE,
    NARROW_NZ_OUTPUT,
    NARROW_OUTPUT,
    Conversions,
    Knowledge,
    Shape,
    splits_k_over_cores,
)

_L2_SHARE_OF_A_TILE = 100 / 192


def vendor_tiling(shape: Shape) -> Knowledge:
    """Return the vendor's default tiling.

    For an incremental shape it leaves out the one step whose code is closed.
    """
    tiling = base_tiling(shape)
    if not shape.fractal_b:
        tiling = resident_tiling(shape, tiling)
    if tiling.tilingEnable == BASE:
        tile = _l2_tile(shape, tiling)
        tiling = _with_l2_tiles(shape, tiling, tile)
        if not shape.fractal_b:
            split = own_split(shape, tiling, has_l2_tiles=tile is not None)
            tiling = split or shared_split(shape, tiling) or tiling
    if shape.bias:
        tiling = tiling._replace(baseN=min(tiling.baseN, 256))
        if tiling.tilingEnable in (BASE, A_RESIDENT):
            tiling = tiling._replace(singleCoreN=tiling.baseN)
    return _with_shorter_loads(tiling) if _prefers_shorter_loads(shape, tiling) else tiling


def default_conversions(shape: Shape, kernel: int) -> Conversions:
    """The rule cancels some conversions for the kernel that it chose. A bank's record does not."""
    a, b = shape.conversions
    if kernel in (NARROW_OUTPUT, NARROW_NZ_OUTPUT):
        return Conversions(a and shape.is_fp32, False)
    if splits_k_over_cores(kernel):
        direct = range(384 // shape.width, LONGEST_ROW + 1)
        return Conversions(a and shape.a_axes[1] not in direct, b and shape.b_axes[1] not in direct)
    return Conversions(a, b)


def _l2_tile(shape: Shape, tiling: Knowledge) -> tuple[int, int] | None:
    """Return the L2 tile's blocks along M and N; None where the vendor's search finds none."""
    cores, cap_bytes = shape.cores, shape.l2_bytes * _L2_SHARE_OF_A_TILE

    def fits(a: int, b: int) -> bool:
        return ((a + b) * shape.k + a * b) * shape.width <= cap_bytes

    if fits(shape.m, shape.n):
        return ceil_div(shape.m, tiling.baseM), ceil_div(shape.n, tiling.baseN)

    def sides(size: int, block: int, most_sharers: int) -> list[tuple[int, int]]:
        """Each with the cores that would read one block of the last tile at the same time."""
        found = []
        lengths = range(cores, cores // most_sharers - 1, -1)  # in blocks
        for tiles in dict.fromkeys([size // (block * blocks) or 1 for blocks in lengths]):
            side = round_up(ceil_div(size, tiles), block)
            last_blocks = ceil_div((size - 1) % side + 1, block)
            if last_blocks * most_sharers >= cores:
                found.append((side, ceil_div(cores, last_blocks)))
        return found

    along_m, along_n = (shape.m, tiling.baseM), (shape.n, tiling.baseN)
    n_is_major = tiling.baseN >= tiling.baseM
    major, minor = (along_n, along_m) if n_is_major else (along_m, along_n)
    most, most_if_inner = (6, 3) if cores == 24 else (5, 4)
    minor_is_inner = shape.trans_a if n_is_major else not shape.trans_b
    minor_sides = sides(*minor, most_if_inner if minor_is_inner else most)
    tile, least = None, (cores, cores)
    for a, a_sharers in sides(*major, most):
        for b, b_sharers in minor_sides:
            if a_sharers <= least[0] and b_sharers <= least[1] and fits(a, b):
                tile, least = (a // major[1], b // minor[1]), (a_sharers, b_sharers)
    return (tile[1], tile[0]) if tile and n_is_major else tile


def _with_l2_tiles(shape: Shape, tiling: Knowledge, tile: tuple[int, int] | None) -> Knowledge:
    down, across = ceil_div(shape.m, tiling.baseM), ceil_div(shape.n, tiling.baseN)
    one_wave = min(4, down), min(shape.cores // 4, across)
    rows, columns = tile or ((down, across) if shape.fractal_b else one_wave)
    return tiling._replace(
        l2MTileCnt=ceil_div(down, rows),
        l2NTileCnt=ceil_div(across, columns),
        l2MTileBlock=rows,
        l2NTileBlock=columns,
    )


def _prefers_shorter_loads(shape: Shape, tiling: Knowledge) -> bool:
    m, n, k = shape.m, shape.n, shape.k
    is_usual = tiling.baseM * tiling.baseN == BLOCK_ELEMENTS and tiling.baseK == 64
    is_plain = tiling.tilingEnable == BASE and not (shape.is_fp32 or any(shape.conversions))
    is_large = m * n > 786_432 and m % 16384 > 0 and n % 16384 > 0
    if not (shape.cores == 24 and is_usual and is_plain and is_large):
        return False
    middle = range(1280, 5121)
    return (
        (m % 256 == n % 256 == k % 256 == 0 and min(m, n) >= 768 and k.bit_count() > 1)
        or (10368 <= m <= 18000 and n in middle and k in middle)
        or (13788 <= k <= 19304 and m in middle and n in middle)
        or (320_000 <= m <= 380_000 and 960 <= n <= 3500 and 1280 <= k <= 3328)
    )


def _with_shorter_loads(tiling: Knowledge) -> Knowledge:
    if tiling.stepKa == 8:
        tiling = tiling._replace(stepKa=4, depthA1=tiling.depthA1 // 2)
    if tiling.stepKb == 8:
        tiling = tiling._replace(stepKb=4, depthB1=tiling.depthB1 // 2)
    return tiling
