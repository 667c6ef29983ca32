"""AxesReorder, the default algorithm: fill the UB axis by axis, then trade tile size for cores."""

from collections.abc import Iterator, Sequence
from math import ceil, floor
from typing import NamedTuple

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.dtypes import dtype_bits, dtype_bytes
from tilefwk.kinds.vector.att.figures import TRADE_OFF_INSTRUCTIONS
from tilefwk.kinds.vector.att.model import CaseModel, Point, Sweep, Tile

_BLOCK_BITS = 256
_V2_MIN_TRANSFER_BYTES = 128


class TradeOff(NamedTuple):
    """Shrink tiles until a share of the cores is busy, but not below a share of the UB."""

    ub_share: float
    core_share: float
    keeps_transfers_long: bool = False


_ALL_CORES = TradeOff(0.0, 1.0)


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
        tiles_per_core = ceil_div(model.tile_count(tile), cores)
    else:
        point = _guided_blocks(model, choose_tile(model, cores, None), cores)
        if config.att_accuracy_level:
            point = _climb_cores(model, point)
        tile, tiles_per_core = point.tile, point.tiles_per_core
    if config.att_accuracy_level:
        tile = balanced(model, tile, tiles_per_core)
    return model.smooth_point(tile, tiles_per_core)


def choose_tile(model: CaseModel, cores: int, trade_off: TradeOff | None) -> Tile:
    tile = model.smallest
    for variable in model.variables:
        sweep = model.sweep(tile, variable)
        size = sweep.largest_within(model.ub_limit)
        if trade_off and variable.affects_cores:
            size = _traded(sweep, size, cores, trade_off)
        tile = _aligned_tile(sweep, size)
    return tile


def choose_tiles(
    model: CaseModel, core_limits: Sequence[int], trade_offs: Sequence[TradeOff]
) -> Iterator[tuple[Tile, int]]:
    """`choose_tile` for each trade-off and limit, with that limit. Most need no trade at all."""
    tile, busy, untraded = model.smallest, list(core_limits), []
    for variable in model.variables:
        sweep = model.sweep(tile, variable)
        size = sweep.largest_within(model.ub_limit)
        if variable.affects_cores:
            untraded.append((sweep, size))
            count = sweep.tile_count(size)
            busy = list(map(min, busy, [_block_dim(count, cores) for cores in core_limits]))
        tile = _aligned_tile(sweep, size)
    for trade_off in trade_offs:
        may_shrink = any(_lowest(sweep, trade_off) < size for sweep, size in untraded)
        for cores, blocks in zip(core_limits, busy, strict=True):
            trades = may_shrink and blocks < floor(trade_off.core_share * cores)
            yield choose_tile(model, cores, trade_off) if trades else tile, cores


def _aligned_tile(sweep: Sweep, size: int) -> Tile:
    """Return the tile of this size, which a long innermost axis rounds down to whole blocks."""
    if sweep.variable.innermost:
        bits = sweep.model.element_bits
        size_bytes = size * bits / 8
        if size_bytes > (512 if size == sweep.variable.length else 64):
            size -= size % (_BLOCK_BITS // bits)
    return sweep.at(size)


def _block_dim(tile_count: int, cores: int) -> int:
    """Count the cores in use when each takes as few tiles as `cores` allows."""
    return ceil_div(tile_count, ceil_div(tile_count, cores))


def _traded(sweep: Sweep, largest: int, cores: int, trade_off: TradeOff) -> int:
    target = floor(trade_off.core_share * cores)
    count = sweep.tile_count(largest)
    tiles_per_core = ceil_div(count, cores)
    if ceil_div(count, tiles_per_core) >= target:
        return largest
    lowest = _lowest(sweep, trade_off)
    if lowest >= largest:
        return largest
    size = max(sweep.largest_giving((target - 1) * tiles_per_core + 1), lowest - 1)
    if size == 0:
        return 1
    busy = _block_dim(sweep.tile_count(size), cores)
    busy_above = _block_dim(sweep.tile_count(size + 1), cores)
    return size if busy > busy_above else size + 1


def _lowest(sweep: Sweep, trade_off: TradeOff) -> int:
    """Return the smallest size that the trade-off lets a variable shrink to."""
    lowest = sweep.largest_within(ceil(trade_off.ub_share * sweep.model.ub_limit)) + 1
    if trade_off.keeps_transfers_long:
        return max(lowest, _shortest_long_transfer(sweep))
    return lowest


def _shortest_long_transfer(sweep: Sweep) -> int:
    """The smallest size at which each transfer along this variable's axis is long enough."""
    problem, on_rows = sweep.model.problem, sweep.variable.cut == "rows"
    bits_per_step = [
        dtype_bits(transfer.dtype)
        * (sweep.tile[on_rows] if transfer.spans_rows and transfer.spans_cols else 1)
        for transfer in (*problem.loads, *problem.stores)
        if (transfer.spans_rows if on_rows else transfer.spans_cols)
    ]
    return ceil_div(8 * _V2_MIN_TRANSFER_BYTES, min(bits_per_step)) if bits_per_step else 1


def _guided_blocks(model: CaseModel, tile: Tile, cores: int) -> Point:
    """Bisect the tiles per core, moving down only where the cost does not rise."""
    count, cycles = model.tile_count(tile), model.smooth_cycles(tile)
    fewest = ceil_div(count, cores)
    low, high = 1, count
    while low < high:
        middle = (low + high) // 2
        if middle >= fewest and cycles[high] >= cycles[middle] <= cycles[middle + 1]:
            high = middle
        else:
            low = middle + 1
    return model.smooth_point(tile, high)


def _climb_cores(model: CaseModel, start: Point) -> Point:
    """Try fewer cores while that is cheaper; if the first try fails, more."""
    for direction in (-1, 1):
        best, cores = (
            start,
            ceil(model.smooth_cycles(start.tile).smooth_count / start.tiles_per_core),
        )
        while True:
            stride = 1 if cores <= 4 else 2 if cores < 16 else 4
            following = min(max(cores + direction * stride, 1), model.core_count)
            if following == cores:
                break
            cores = following
            probe = _guided_blocks(model, choose_tile(model, cores, _ALL_CORES), cores)
            if probe.cycles >= best.cycles:
                break
            best = probe
        if best is not start:
            return best
    return start


def balanced(model: CaseModel, tile: Tile, tiles_per_core: int) -> Tile:
    """Even out the last core's share: the smallest tile that keeps the block dim."""
    for variable in model.variables:
        if variable.affects_cores:
            capacity = round_up(model.tile_count(tile), tiles_per_core)
            size = model.sweep(tile, variable).largest_giving(capacity + 1) + 1
            if variable.innermost:
                size = round_up(size, _BLOCK_BITS // model.element_bits)
            return model.resized(tile, variable, min(size, model.size(tile, variable)))
    return tile
