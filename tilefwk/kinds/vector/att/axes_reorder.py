"""AxesReorder, the default algorithm: fill the UB axis by axis, then trade tile size for cores."""

from collections.abc import Iterator, Sequence
from math import ceil, floor
from typing import NamedTuple

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.dtypes import dtype_bits, dtype_bytes
from tilefwk.kinds.vector.att.figures import TRADE_OFF_INSTRUCTIONS
from tilefwk.kinds.vector.att.model import CaseModel, Point, Tile, Variable

_BLOCK_BITS = 256
_V2_MIN_TRANSFER_BYTES = 128


class TradeOff(NamedTuple):
    """Shrink tiles until a share of the cores is busy, but not below a share of the UB."""

    ub_share: float
    core_share: float
    keeps_transfers_long: bool = False


def trade_off_for(model: CaseModel, config: AutoFuseConfig) -> TradeOff | None:
    """The user's thresholds count only with their switch on; the vendor has some of its own."""
    problem = model.problem
    if config.att_enable_multicore_ub_tradeoff:
        return TradeOff(config.att_ub_threshold / 100, config.att_corenum_threshold / 100)
    if model.v2 and model.case.spreads:
        stored_bytes = dtype_bytes(problem.stores[0].dtype, problem.reduced_elements)
        return TradeOff(0.1, min(1.0, stored_bytes / _V2_MIN_TRANSFER_BYTES), True)
    if model.v2:
        return TradeOff(0.01, 1.0, True)
    if any(instruction.name in TRADE_OFF_INSTRUCTIONS for instruction in problem.instructions):
        return TradeOff(0.1, 0.4)
    return None


def axes_reorder(model: CaseModel, config: AutoFuseConfig) -> Point:
    cores, trade_off = model.core_count, trade_off_for(model, config)
    if trade_off:
        tile = choose_tile(model, cores, trade_off)
        return model.smooth_point(*finish(model, tile, cores, config.att_accuracy_level))
    point = _guided_blocks(model, choose_tile(model, cores, None), cores)
    if config.att_accuracy_level == 0:
        return point
    point = _climb_cores(model, point)
    tile = _balanced(model, point.tile, point.tiles_per_core)
    return model.smooth_point(tile, point.tiles_per_core)


def choose_tile(model: CaseModel, cores: int, trade_off: TradeOff | None) -> Tile:
    tile = model.smallest
    for variable in model.variables:
        size = model.largest_within(tile, variable, model.ub_limit)
        if trade_off and variable.affects_cores:
            size = _traded(model, tile, variable, size, cores, trade_off)
        tile = _resized(model, tile, variable, size)
    return tile


def choose_tiles(
    model: CaseModel, core_limits: Sequence[int], trade_offs: Sequence[TradeOff]
) -> Iterator[tuple[Tile, int]]:
    """`choose_tile` for each trade-off and limit, with that limit. Most need no trade at all."""
    tile, counts, untraded = model.smallest, [], []
    for variable in model.variables:
        size = model.largest_within(tile, variable, model.ub_limit)
        if variable.affects_cores:
            untraded.append((tile, variable, size))
            counts.append(model.tile_count(model.resized(tile, variable, size)))
        tile = _resized(model, tile, variable, size)
    busy = {
        cores: min([ceil_div(count, ceil_div(count, cores)) for count in counts], default=cores)
        for cores in core_limits
    }
    for trade_off in trade_offs:
        may_shrink = any(_lowest(model, at, axis, trade_off) < size for at, axis, size in untraded)
        for cores in core_limits:
            trades = may_shrink and busy[cores] < floor(trade_off.core_share * cores)
            yield choose_tile(model, cores, trade_off) if trades else tile, cores


def _resized(model: CaseModel, tile: Tile, variable: Variable, size: int) -> Tile:
    if variable.innermost:
        size = _soft_aligned(size, variable.length, model.element_bits)
    return model.resized(tile, variable, size)


def finish(model: CaseModel, tile: Tile, cores: int, accuracy_level: int) -> tuple[Tile, int]:
    """The final tile, and the tiles per core, when the trade-off is on."""
    tiles_per_core = ceil_div(model.tile_count(tile), cores)
    return _balanced(model, tile, tiles_per_core) if accuracy_level else tile, tiles_per_core


def _traded(
    model: CaseModel, tile: Tile, variable: Variable, largest: int, cores: int, trade_off: TradeOff
) -> int:
    target = floor(trade_off.core_share * cores)
    count = model.tile_count(model.resized(tile, variable, largest))
    tiles_per_core = ceil_div(count, cores)
    if ceil_div(count, tiles_per_core) >= target:
        return largest
    lowest = _lowest(model, tile, variable, trade_off)
    if lowest >= largest:
        return largest
    size = max(model.largest_giving(tile, variable, (target - 1) * tiles_per_core + 1), lowest - 1)
    if size == 0:
        return 1
    busy = model.block_dim(model.resized(tile, variable, size), cores)
    busy_above = model.block_dim(model.resized(tile, variable, size + 1), cores)
    return size if busy > busy_above else size + 1


def _lowest(model: CaseModel, tile: Tile, variable: Variable, trade_off: TradeOff) -> int:
    """Return the smallest size that the trade-off lets a variable shrink to."""
    lowest = model.largest_within(tile, variable, ceil(trade_off.ub_share * model.ub_limit)) + 1
    if trade_off.keeps_transfers_long:
        return max(lowest, _shortest_long_transfer(model, tile, variable))
    return lowest


def _shortest_long_transfer(model: CaseModel, tile: Tile, variable: Variable) -> int:
    """The smallest size at which each transfer along this variable's axis is long enough."""
    on_rows = variable.cut == "rows"
    bits_per_step = [
        dtype_bits(transfer.dtype)
        * (tile[on_rows] if transfer.spans_rows and transfer.spans_cols else 1)
        for transfer in (*model.problem.loads, *model.problem.stores)
        if (transfer.spans_rows if on_rows else transfer.spans_cols)
    ]
    return ceil_div(8 * _V2_MIN_TRANSFER_BYTES, min(bits_per_step)) if bits_per_step else 1


def _soft_aligned(size: int, length: int, element_bits: int) -> int:
    size_bytes = size * element_bits / 8
    if size_bytes <= 64 or (size == length and size_bytes <= 512):
        return size
    return size - size % (_BLOCK_BITS // element_bits)


def _guided_blocks(model: CaseModel, tile: Tile, cores: int) -> Point:
    """Bisect the tiles per core, moving down only where the cost does not rise."""
    count, smooth_count = model.tile_count(tile), model.smooth_count(tile)
    cycles = model.smooth_cost(tile).cycles
    fewest = ceil_div(count, cores)
    low, high = 1, count
    at_high = cycles(high, smooth_count / high)
    while low < high:
        middle = (low + high) // 2
        if middle >= fewest:
            at_middle = cycles(middle, smooth_count / middle)
            if at_middle <= min(at_high, cycles(middle + 1, smooth_count / (middle + 1))):
                high, at_high = middle, at_middle
                continue
        low = middle + 1
    return model.smooth_point(tile, high)


def _climb_cores(model: CaseModel, start: Point) -> Point:
    """Try fewer cores while that is cheaper; if the first try fails, more."""
    for direction in (-1, 1):
        best, cores = start, ceil(model.smooth_count(start.tile) / start.tiles_per_core)
        while True:
            stride = 1 if cores <= 4 else 2 if cores < 16 else 4
            following = min(max(cores + direction * stride, 1), model.core_count)
            if following == cores:
                break
            cores = following
            probe = _guided_blocks(model, choose_tile(model, cores, TradeOff(0.0, 1.0)), cores)
            if probe.cycles >= best.cycles:
                break
            best = probe
        if best is not start:
            return best
    return start


def _balanced(model: CaseModel, tile: Tile, tiles_per_core: int) -> Tile:
    """Even out the last core's share: the smallest tile that keeps the block dim."""
    for variable in model.variables:
        if variable.affects_cores:
            capacity = round_up(model.tile_count(tile), tiles_per_core)
            size = model.largest_giving(tile, variable, capacity + 1) + 1
            if variable.innermost:
                size = round_up(size, _BLOCK_BITS // model.element_bits)
            return model.resized(tile, variable, min(size, model.size(tile, variable)))
    return tile
