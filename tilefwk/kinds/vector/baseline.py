"""The default tiling: the vendor's solver for AutoFuse's kernels, else a rule of ours."""

from collections.abc import Mapping
from functools import lru_cache

from tilefwk.base.arithmetic import ceil_div, round_down, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.vector import att
from tilefwk.kinds.vector.buffers import most_fitting, ub_use
from tilefwk.kinds.vector.kernel import VectorKernel
from tilefwk.kinds.vector.layout import PlaneLayout, Stream, shared_layout
from tilefwk.kinds.vector.plan import deal, plane, strips
from tilefwk.kinds.vector.primitives import PRIMITIVES
from tilefwk.space import Tiling

_LONG_ROW_BLOCKS = 16  # 512 bytes, from where a row moves at nearly the full rate
_STOCK_ELEMENTS_PER_CORE = 1024  # as the block counts of small kernels in real profiles show


def ub_limit(chip: Chip) -> int:
    return chip.ub_bytes - att.RESERVED_UB_BYTES


def vendor_solves(layout: PlaneLayout, chip: Chip) -> bool:
    """Say no for a concat within rows, and for a row-wise kernel whose reduced axis does not fit.

    The vendor keeps a concat's axis whole by rules that are not published, and never makes two
    passes. Solving either as a plain case would give a weaker baseline than the real one.
    """
    if layout.rows > 1 and any(stream.sources > 1 for stream in layout.loads):
        return False
    smallest = (1, 1)
    if layout.is_row_wise:
        narrow = min(layout.cols, layout.aligned_cols)
        smallest = (1, layout.cols) if layout.reduced == "cols" else (layout.rows, narrow)
    return bool(ub_use(layout.kernel)(*smallest) <= ub_limit(chip))


def vendor_problem(layout: PlaneLayout) -> att.SolverProblem:
    def transfer(stream: Stream) -> att.Transfer:
        return att.Transfer(stream.dtype, *stream.extent, layout.pitch(stream))

    return att.SolverProblem(
        layout.rows,
        layout.cols,
        tuple(map(transfer, layout.loads)),
        tuple(map(transfer, layout.stores)),
        _instructions(layout.kernel),
        ub_use(layout.kernel),
        reduced_axis=layout.reduced,
        may_spread=layout.may_spread,
        stays_whole=layout.is_row_wise,
        transposed=any(stream.transposed for stream in layout.loads),
    )


def solved_tiling(solution: att.Solution) -> Tiling:
    spread = int(solution.spreads_reduction)
    return solution.block_dim, solution.tile_rows, solution.tile_cols, 2, spread


def stock_cores(layout: PlaneLayout, chip: Chip) -> int:
    """The cores that a stock operator starts. One that needs whole rows has a row for each."""
    cores = min(ceil_div(layout.rows * layout.cols, _STOCK_ELEMENTS_PER_CORE), chip.vector_cores)
    keeps_rows = layout.is_row_wise and layout.reduced == "cols"
    return max(min(cores, layout.rows) if keeps_rows else cores, 1)


def stock_tiling(layout: PlaneLayout, chip: Chip) -> Tiling:
    """The stand-in for a stock operator, whose own rule is not published."""
    use, cores, aligned = ub_use(layout.kernel), stock_cores(layout, chip), layout.aligned_cols
    rows, cols = max(layout.rows, 1), max(layout.cols, 1)
    tile_rows = 0
    if any(stream.transposed for stream in layout.loads):  # its reads run along the rows
        tile_rows = min(rows, _LONG_ROW_BLOCKS * aligned // 2)
    elif layout.is_row_wise and layout.reduced == "rows":  # one pass beats two
        tile_rows = rows
    if not tile_rows or use(tile_rows, min(aligned, cols), 2) > ub_limit(chip):
        return ruled_tiling(layout, chip, {}, cores)
    across = max(cores // ceil_div(rows, tile_rows), 1)
    widest = ruled_tiling(layout, chip, {"tile_rows": tile_rows}, 1)[2]
    tile_cols = min(round_up(ceil_div(cols, across), aligned), widest)
    return ruled_tiling(layout, chip, {"tile_rows": tile_rows, "tile_cols": tile_cols}, cores)


def ruled_tiling(
    layout: PlaneLayout, chip: Chip, given: Mapping[str, int], cores: int = 0
) -> Tiling:
    """Fill in what is not given: work for every core, long rows, even tiles as large as fit."""
    use, limit, aligned = ub_use(layout.kernel), ub_limit(chip), layout.aligned_cols
    cores = max(
        given.get("block_dim", cores or chip.vector_cores), 1
    )  # or more, which run in waves
    rows, cols = plane(layout, given.get("tile_rows", 1))
    wanted_rows, wanted_cols = ceil_div(rows, cores), cols
    if layout.reduced == "rows":
        wanted_rows = rows
        wanted_cols = min(
            round_up(ceil_div(cols, cores), aligned), _LONG_ROW_BLOCKS * aligned, cols
        )
    elif rows < cores and not layout.is_row_wise:
        wanted_cols = min(round_up(ceil_div(cols, cores // rows), aligned), cols)
    least = given.get("tile_rows", 1), given.get("tile_cols", 1)
    if layout.is_row_wise and layout.reduced == "cols" and use(1, cols, 1) <= limit:
        least = least[0], given.get("tile_cols", cols)  # one buffer beats a second pass
    buffers = given.get("buffers", 2 if use(*least) <= limit else 1)

    def largest(wanted: int, unit: int, is_rows: bool) -> int:
        most = most_fitting(use, is_rows, tile_cols if is_rows else least[0], limit, buffers)
        if wanted <= most:
            return wanted
        most = round_down(most, unit)
        return round_up(ceil_div(wanted, ceil_div(wanted, most)), unit) if most else 1

    tile_cols = given["tile_cols"] if "tile_cols" in given else largest(wanted_cols, aligned, False)
    tile_rows = given["tile_rows"] if "tile_rows" in given else largest(wanted_rows, 1, True)
    plan = deal(layout, 1, max(tile_rows, 1), max(tile_cols, 1), buffers, 0)
    count, length = strips(layout, plan)
    starved = layout.may_spread and length > 1 and count < given.get("block_dim", cores // 2)
    spread = given.get("spread", int(starved))
    units = count if layout.reduced and not spread else count * length
    block_dim = given.get("block_dim", ceil_div(units, ceil_div(units, cores)))
    return block_dim, tile_rows, tile_cols, buffers, spread


@lru_cache(maxsize=4096)
def _instructions(kernel: VectorKernel) -> tuple[att.Instruction, ...]:
    layout, instructions = shared_layout(kernel), []
    for step in kernel.steps:
        if step.is_instruction:
            name, operand = PRIMITIVES[step.primitive].instruction, kernel.steps[step.operands[-1]]
            extent = layout.extent(operand.shape if step.is_reduction else step.shape)
            dtypes = (operand.dtype, step.dtype) if name == "Cast" else (step.dtype, None)
            instructions.append(att.Instruction(name, dtypes[0], *extent, dtypes[1]))
    return tuple(instructions)
