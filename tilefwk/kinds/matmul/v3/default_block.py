"""The first steps of the vendor's rule: the block in L0, and how many of them L1 holds.

The figures here and in the other `default` modules are those of CANN 8.5.0.
"""

from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div, round_down, round_up
from tilefwk.kinds.matmul.v3.knowledge import BASE, Knowledge, Shape

BLOCK_ELEMENTS = 32768  # of L0C; also the bytes of one of two buffers in L0A or L0B
_HALF_L1_BYTES = 262144
_L1_BYTES_BESIDE_BIAS = 523264


class Block(NamedTuple):
    m: int
    n: int
    k: int


def base_tiling(shape: Shape) -> Knowledge:
    block = _starting_block(shape)
    tasks = (round_up(shape.m, 128) // block.m) * (round_up(shape.n, 256) // block.n)
    if shape.m < 256 or shape.n < 256 or tasks < shape.cores:
        block = _within_l0c(shape, _small_block(shape, block))
    step_ka, step_kb = _steps(shape, block)
    rows = _balanced_rows(shape, block)
    return Knowledge(
        usedCoreNum=shape.cores,
        singleCoreM=rows,
        singleCoreN=block.n,
        singleCoreK=shape.k,
        baseM=rows,
        baseN=block.n,
        baseK=block.k,
        depthA1=2 * step_ka,
        depthB1=2 * step_kb,
        stepM=1,
        stepN=1,
        iterateOrder=0,
        stepKa=step_ka,
        stepKb=step_kb,
        dbL0A=2,
        dbL0B=2,
        dbL0C=1,
        l2MTileCnt=1,
        l2NTileCnt=1,
        l2MTileBlock=0,
        l2NTileBlock=0,
        l2IterateOrder=0,
        tilingEnable=BASE,
    )


def _starting_block(shape: Shape) -> Block:
    m, n, long = shape.m, shape.n, 128 * shape.cores
    if shape.trans_a == shape.trans_b or shape.fractal_b:
        is_tall = shape.transposes == "TT"
    elif m >= long and n >= long:
        tall_loads = ceil_div(m, 256) * n + ceil_div(n, 128) * m
        is_tall = tall_loads < ceil_div(m, 128) * n + ceil_div(n, 256) * m
    else:
        is_tall = m > n
    return Block(256, 128, 128 // shape.width) if is_tall else Block(128, 256, 128 // shape.width)


def _small_block(shape: Shape, start: Block) -> Block:
    """Choose the block of a product with too few blocks of the usual size to fill the cores."""
    m, n, width = shape.m, shape.n, shape.width
    odd_m, odd_n, odd_k = (not shape.is_aligned(size) for size in (m, n, shape.k))
    rows_shared = _share(shape, ceil_div(n, start.n), m, 128)
    columns_shared = _share(shape, ceil_div(m, start.m), n, 256)
    if shape.transposes == "NN":
        if odd_k:
            return _balance(shape) if odd_n else Block(rows_shared, 256, 128 // width)
        sizes = ((128, 256, 128), (128, 128, 256), (64, 512, 64))
        offers = [Block(_share(shape, ceil_div(n, b), m, a), b, c // width) for a, b, c in sizes]
        block = _pick(shape, offers)
        return _pair(shape, block._replace(k=128 // width), 128, 256) if odd_n else block
    if shape.transposes == "NT":
        if odd_k:
            return _balance(shape)
        sizes = ((64, 64, 512), (128, 128, 256), (128, 256, 128))
        return _pick(shape, [_pair(shape, Block(a, b, c // width), a, b) for a, b, c in sizes])
    if shape.transposes == "TN":
        if odd_m:
            return _balance(shape) if odd_n else start._replace(m=rows_shared)
        return start._replace(n=columns_shared) if odd_n else start
    block = start._replace(n=columns_shared)
    if odd_m:
        return _pair(shape, block, 128, 256) if odd_k else _balance(shape)
    return block


def _share(shape: Shape, other_blocks: int, size: int, most: int) -> int:
    """One axis shared among the cores that each block of the other axis has."""
    return min(most, round_up(max(size // max(shape.cores // other_blocks, 1), 1), 16))


def _pair(shape: Shape, block: Block, most_rows: int, most_columns: int) -> Block:
    down, across = ceil_div(shape.m, most_rows), ceil_div(shape.n, most_columns)
    rows, columns = block.m, block.n
    if down < across:
        columns = _share(shape, down, shape.n, most_columns)
    else:
        rows = _share(shape, across, shape.m, most_rows)
    return Block(round_up(min(shape.m, rows), 16), round_up(min(shape.n, columns), 16), block.k)


def _pick(shape: Shape, offers: list[Block]) -> Block:
    def loaded(block: Block) -> int:
        tasks = ceil_div(shape.m, block.m) * ceil_div(shape.n, block.n)
        return (block.m + block.n) * ceil_div(tasks, shape.cores)

    return min(offers, key=loaded)


def _balance(shape: Shape) -> Block:
    m, n, cores, width = shape.m, shape.n, shape.cores, shape.width
    if m >= 128:
        columns = min(256, round_up(ceil_div(n, max(cores // ceil_div(m, 128), 1)), 16))
        depth = min(128 // width, BLOCK_ELEMENTS // (width * columns))
        return Block(128, columns, round_down(depth, 16))
    rows = round_up(m, 16)
    columns = max(round_up(max(n // cores, 1), 16), 1024 if m < 64 else 128)
    columns = min(columns, round_down(BLOCK_ELEMENTS // rows, 16))
    if columns > 256 and (shape.bias or ceil_div(n, columns) % cores < ceil_div(n, 256) % cores):
        columns = 256
    depth = round_down(BLOCK_ELEMENTS // (width * max(rows, columns)), 16)
    return Block(rows, columns, depth) if depth else Block(128, 256, 128 // width)


def _within_l0c(shape: Shape, block: Block) -> Block:
    def is_middling(size: int) -> bool:
        return 128 < size < 256

    rows, columns = block.m, block.n
    if is_middling(shape.m) and columns > 128:
        columns = 128
    elif is_middling(shape.n) and rows > 128:
        rows = 128
    elif rows * columns > BLOCK_ELEMENTS:
        rows, columns = (128 if is_middling(size) else size for size in (rows, columns))
    return Block(min(rows, BLOCK_ELEMENTS // columns), columns, block.k)


def _steps(shape: Shape, block: Block) -> tuple[int, int]:
    row_bytes = block.k * shape.width
    depth_a, depth_b = (_HALF_L1_BYTES // (size * row_bytes) for size in (block.m, block.n))
    if shape.bias and (depth_a * block.m + depth_b * block.n) * row_bytes > _L1_BYTES_BESIDE_BIAS:
        depth_a, depth_b = (
            (depth_a // 2, depth_b) if block.m <= block.n else (depth_a, depth_b // 2)
        )

    def in_whole_lines(step: int) -> int:
        line_bytes = next((size for size in (512, 256) if step * row_bytes > size), 0)
        is_trimmed = step * block.k < shape.k and line_bytes and line_bytes % row_bytes == 0
        return round_down(step, line_bytes // row_bytes) if is_trimmed else step

    step_a, step_b = in_whole_lines(depth_a // 2), in_whole_lines(depth_b // 2)
    shorter = min(step_a, step_b)
    return round_down(step_a, shorter), round_down(step_b, shorter)


def _balanced_rows(shape: Shape, block: Block) -> int:
    """Return the block's rows.

    On 24 cores the usual block is made shorter, to fill the last wave.
    """
    is_usual = block.m * block.n == BLOCK_ELEMENTS and block.k * shape.width == 128
    if shape.cores != 24 or shape.trans_a or not is_usual:
        return block.m
    down, across = ceil_div(shape.m, block.m), ceil_div(shape.n, block.n)
    if down * across < 96:
        return round_up(ceil_div(shape.m, round_up(down * across, 24) // across), 16)
    return round_up(ceil_div(shape.m, down), 16) if 128 < shape.m <= 672 else block.m
