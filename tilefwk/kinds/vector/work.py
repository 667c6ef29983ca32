"""What a plan asks of its busiest core and of memory, in counts that no constant changes."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Numbers, any_of, ceil_div, maximum, minimum, where
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.hardware.chip import ARCH_A2, Chip
from tilefwk.kinds.vector.constants import FACTOR_OF
from tilefwk.kinds.vector.kernel import VectorKernel
from tilefwk.kinds.vector.layout import (
    BLOCK_BYTES,
    BY_COL,
    BY_ROW,
    FULL,
    SCALAR,
    Extent,
    PlaneLayout,
    Stream,
    shared_layout,
)
from tilefwk.kinds.vector.plan import Plan, partial_bytes, strips
from tilefwk.kinds.vector.primitives import PRIMITIVES

_FP32_PER_REGISTER = 64


class Transfers:
    """The loads, or the stores, of one tile; the last four fields are for the whole kernel."""

    size_bytes: Numbers = 0.0
    segments: Numbers = 0.0
    unaligned_segments: Numbers = 0.0
    repacked_rows: Numbers = 0.0  # that move in one piece, and are taken apart in UB
    first_bytes: float = 0.0  # each byte once
    repeated_bytes: Numbers = 0.0
    bursts: Numbers = 0.0  # contiguous pieces
    straddling_bytes: Numbers = 0.0


class Arithmetic:
    """The vector work of one tile."""

    instructions: Numbers = 0.0
    element_cycles: Numbers = 0.0
    reduce_cycles: Numbers = 0.0
    wide_cycles: Numbers = 0.0
    reduced_rows: Numbers = 0.0
    broadcast_rows: Numbers = 0.0


class Work(NamedTuple):
    """Tiles are the busiest core's, at their mean size."""

    blocks: Numbers  # launched
    busy_blocks: Numbers
    waves: Numbers
    tiles: Numbers
    passes: Numbers
    buffers: Numbers
    loads: Transfers
    stores: Transfers
    arithmetic: dict[str, Arithmetic]  # by the name of the factor that applies, or ""
    partial_bytes: Numbers


class _Tile(NamedTuple):
    rows: Numbers
    cols: Numbers
    frequency: dict[Extent, Numbers]  # the share of tiles in which a value of each extent is new
    pieces: dict[object, tuple[Numbers, ...]]  # from `_pieces`; most streams lie alike in memory


def count_work(
    layout: PlaneLayout, chip: Chip, plan: Plan, block_dim: Numbers, repacks: bool
) -> Work:
    count, length = strips(layout, plan)
    total = count * length
    per_block = minimum(plan.tiles_per_block, total)
    busy = ceil_div(total, per_block)
    waves, tiles = 1, per_block
    if any_of(busy > chip.vector_cores):
        waves = ceil_div(busy, chip.vector_cores)
        last_block = (waves - 1) * chip.vector_cores
        tiles = (waves - 1) * per_block + minimum(per_block, total - last_block * per_block)
    tile = _mean_tile(layout, plan, per_block, length)
    repeats = layout.is_row_wise and length > 1
    tile_count = plan.rows * plan.cols / (tile.rows * tile.cols)
    return Work(
        block_dim,
        busy,
        waves,
        tiles,
        1 + repeats * (len(layout.kernel.passes) - 1),
        plan.buffers,
        _transfers(layout, layout.loads, chip, plan, tile, tile_count, repeats, repacks),
        _transfers(layout, layout.stores, chip, plan, tile, tile_count, repeats, repacks),
        _arithmetic(layout, chip, tile, repeats),
        partial_bytes(layout, plan, busy),
    )


def _mean_tile(layout: PlaneLayout, plan: Plan, per_block: Numbers, length: Numbers) -> _Tile:
    """Average the tiles of the first block, which has no more short tiles than any other."""
    sides = [(plan.rows, plan.tile_rows), (plan.cols, plan.tile_cols)]
    (outer_size, outer), (inner_size, inner) = sides[:: -1 if layout.reduced == "rows" else 1]
    whole_strips, rest = divmod(per_block, length)
    along = whole_strips * inner_size + rest * inner
    last_strip = where(rest > 0, rest * inner, inner_size)
    overhang = maximum((whole_strips + (rest > 0)) * outer - outer_size, 0)
    mean = (outer - overhang * (last_strip / along), along / per_block)
    once = 1 / per_block
    by_strip, along_strip = maximum(1 / length, once), where(length > 1, 1.0, once)
    if layout.reduced == "rows":
        mean, by_strip, along_strip = mean[::-1], along_strip, by_strip
    frequency = {
        FULL: 1.0,
        BY_ROW: by_strip,
        BY_COL: along_strip,
        SCALAR: once,
    }
    return _Tile(*mean, frequency, {})


def _transfers(
    layout: PlaneLayout,
    streams: tuple[Stream, ...],
    chip: Chip,
    plan: Plan,
    tile: _Tile,
    tile_count: Numbers,
    repeats: Numbers,
    repacks: bool,
) -> Transfers:
    total = Transfers()
    for stream in streams:
        times = tile.frequency[stream.extent]
        if stream.passes > 1:
            times = times * (1 + repeats * (stream.passes - 1))
        elements = (tile.rows if stream.extent.rows else 1) * (
            tile.cols if stream.extent.cols else 1
        )
        whole_bytes = layout.size_bytes(stream)
        size_bytes = times * elements * stream.element_bytes
        total.size_bytes += size_bytes
        total.first_bytes += whole_bytes
        total.repeated_bytes += maximum(size_bytes * tile_count - whole_bytes, 0)
        if stream.extent != FULL:
            total.segments += times
            continue
        form = stream.element_bits, layout.run(stream), layout.pitch(stream), stream.transposed
        if form not in tile.pieces:
            tile.pieces[form] = _pieces(*form, chip, plan, tile)
        segments, unaligned, burst_bytes, straddles = tile.pieces[form]
        if repacks and stream.sources:
            packed = (plan.tile_cols >= plan.cols) & (plan.tile_rows > 1) & (unaligned != 0)
            is_stretched = whole_bytes < plan.rows * plan.cols * stream.element_bytes
            total.repacked_rows += packed * segments * (is_stretched | (stream.sources > 1))
            segments = where(packed, stream.sources, segments)
            burst_bytes = where(packed, size_bytes / stream.sources, burst_bytes)
        total.segments += times * segments
        total.unaligned_segments += times * segments * unaligned
        total.bursts += whole_bytes / burst_bytes
        # A piece that starts inside a line costs up to one line more. The vendor's copy sample
        # puts a figure on that for pieces of four lines.
        shorter = minimum(4 * chip.gm_align_bytes / burst_bytes, 1)
        total.straddling_bytes += whole_bytes * straddles * shorter
    return total


def _pieces(
    bits: int,
    run: Numbers,
    pitch: int | None,
    transposed: bool,
    chip: Chip,
    plan: Plan,
    tile: _Tile,
) -> tuple[Numbers, ...]:
    """The DMA segments of a tile, if they are unaligned, and the same for pieces of memory."""
    element_bytes = bits / 8
    if transposed:
        unaligned = plan.tile_rows * bits % (8 * BLOCK_BYTES) != 0
        return tile.cols, unaligned, tile.rows * element_bytes, unaligned
    run = minimum(run, plan.cols)
    width = minimum(plan.tile_cols, run)
    whole = (plan.tile_cols >= plan.cols) & (run == plan.cols) & (pitch is None)
    # Every segment starts at a multiple of the lowest set bit of `starts`, in bits.
    one_run = (plan.rows == 1) & (run == plan.cols)
    starts = where(one_run, where(whole, 0, width), width | run | (pitch or 0)) * bits
    unaligned = starts % (8 * BLOCK_BYTES) != 0
    row_segments = maximum(tile.cols / run, 1)
    segments = where(whole & (unaligned == 0), 1, tile.rows * row_segments)
    burst_bytes = where(whole, tile.rows, 1 / row_segments) * tile.cols * element_bytes
    starts = where(whole, starts * plan.tile_rows, starts)
    line_bits = 8 * where(burst_bytes > chip.gm_align_bytes, chip.gm_align_bytes, BLOCK_BYTES)
    return segments, unaligned, burst_bytes, starts % line_bits != 0


def _arithmetic(
    layout: PlaneLayout, chip: Chip, tile: _Tile, repeats: Numbers
) -> dict[str, Arithmetic]:
    ceil = np.ceil if type(tile.cols) is np.ndarray else math.ceil
    padded_cols = ceil(tile.cols / layout.aligned_cols) * layout.aligned_cols
    result: dict[str, Arithmetic] = defaultdict(Arithmetic)
    for (factor, extent, passes), rates in _rates(layout.kernel, chip.npu_arch).items():
        times = tile.frequency[extent]
        if passes > 1:
            times = times * (1 + repeats * (passes - 1))
        rows = times * (tile.rows if extent.rows else 1)
        elements = rows * (padded_cols if extent.cols else 1)
        total = result[factor]
        total.instructions += times * rates.instructions
        # Most rates are zero, and `and` then spares the work on arrays.
        total.element_cycles += rates.element_cycles and elements * rates.element_cycles
        total.reduce_cycles += rates.reduce_cycles and elements * rates.reduce_cycles
        total.wide_cycles += rates.wide_cycles and elements * rates.wide_cycles
        total.reduced_rows += rates.reduced_rows and rows * rates.reduced_rows
        total.broadcast_rows += rates.broadcast_rows and rows * rates.broadcast_rows
    return result


@lru_cache(maxsize=4096)
def _rates(kernel: VectorKernel, npu_arch: int) -> dict[tuple[str, Extent, int], Arithmetic]:
    """The work per element or per row, summed over steps of one factor, extent and pass count."""
    layout = shared_layout(kernel)
    result: dict[tuple[str, Extent, int], Arithmetic] = defaultdict(Arithmetic)
    for index, step in enumerate(kernel.steps):
        if not step.is_instruction:
            continue
        primitive, operands = PRIMITIVES[step.primitive], [kernel.steps[i] for i in step.operands]
        extent = layout.extent(operands[0].shape if step.is_reduction else step.shape)
        passes = kernel.passes_through(index) if extent == FULL else 1
        rates = result[FACTOR_OF.get(step.op, ""), extent, passes]
        cycles = (
            primitive.a2_cycles if npu_arch == ARCH_A2 else primitive.slots_950 / _FP32_PER_REGISTER
        )
        bits = max(
            dtype_bits(each.dtype) for each in (step, *operands) if each.primitive != "constant"
        )
        rates.instructions += 1
        if bits == 64 and primitive.instruction not in ("Cast", "Copy", "Duplicate"):
            rates.wide_cycles += cycles
        elif step.is_reduction and step.primitive != "sum_across":
            rates.reduce_cycles += cycles
        else:  # only the simple instructions run twice as fast on 16 bits
            rates.element_cycles += cycles * (max(bits, 16) / 32 if primitive.slots_950 == 1 else 1)
        if extent == FULL and step.is_reduction:
            rates.reduced_rows += not layout.extent(step.shape).cols
        elif extent == FULL:
            rates.broadcast_rows += any(layout.extent(each.shape) == BY_ROW for each in operands)
    return result
