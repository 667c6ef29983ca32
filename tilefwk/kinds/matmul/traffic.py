"""What a tiling asks of the memory that all cores share: first reads, rereads and writes."""

from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, maximum, minimum, where
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL_ROW_BYTES, GroupedProduct
from tilefwk.kinds.matmul.tiles import TaskLayout, Tiles
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import hbm_us, l2_hit_share, l2_us


class Traffic(NamedTuple):
    time_us: Numbers
    a_miss_share: Numbers  # of the loads of A, those that HBM serves
    b_miss_share: Numbers


def product_traffic(
    problem: GroupedProduct,
    chip: Chip,
    layout: TaskLayout,
    missed: tuple[Numbers, Numbers],
    constants: Constants,
) -> Traffic:
    """`missed` is the bytes of A and of B that the order of tasks leaves to HBM."""
    op, k = problem.op, problem.k
    a_loaded = layout.column_blocks * (problem.total_rows * k * problem.element_bytes)
    b_loaded = layout.row_blocks * (problem.n * k * problem.weight_bytes)
    a_loaded = problem.a_bytes if problem.resident[0] else a_loaded
    b_loaded = problem.b_bytes if problem.resident[1] else b_loaded
    a_missed, b_missed = minimum(missed[0], a_loaded), minimum(missed[1], b_loaded)

    a_weight, b_weight = (
        constants["odd_pitch_factor"] if pitch % FRACTAL_ROW_BYTES else 1.0
        for pitch in problem.pitch_bytes
    )

    written = where(layout.slices > 1, partial_bytes(problem, layout), problem.output_bytes)
    evicted = _evicted_bytes(chip, written, constants)
    column_bytes = problem.groups * problem.n * ACCUMULATOR_BYTES * (op.scaled + op.bias)
    from_hbm = a_missed * a_weight + b_missed * b_weight + evicted
    from_l2 = (a_loaded - a_missed) * a_weight + (b_loaded - b_missed) * b_weight
    from_l2 = from_l2 + written - evicted + column_bytes
    # The vector cores share no buffer with the cube: what they convert is written and read again.
    if problem.widens_weights:
        from_l2 = from_l2 + 2 * b_loaded * problem.element_bytes / problem.weight_bytes
    if problem.scales_on_vector:
        from_l2 = from_l2 + 2 * problem.total_rows * problem.n * ACCUMULATOR_BYTES
    time_us = shared_us(chip, from_hbm, from_l2, constants)
    return Traffic(time_us, a_missed / a_loaded, b_missed / b_loaded)


def partial_bytes(problem: GroupedProduct, layout: TaskLayout) -> Numbers:
    """The sums that all slices of K leave in the workspace."""
    return layout.slices * (problem.total_rows * problem.n * ACCUMULATOR_BYTES)


def merge_traffic_us(
    problem: GroupedProduct, chip: Chip, layout: TaskLayout, constants: Constants
) -> Numbers:
    moved = partial_bytes(problem, layout) + problem.output_bytes
    evicted = _evicted_bytes(chip, moved, constants)
    return shared_us(chip, evicted, moved - evicted, constants)


def missed_bytes(
    problem: GroupedProduct, chip: Chip, tiles: Tiles, layout: TaskLayout, constants: Constants
) -> tuple[Numbers, Numbers]:
    """The bytes of A and of B that come from HBM.

    A band is walked down its rows, then along N. Its part of A is reread for each column of
    blocks, and all of B for each band. Tasks of one wave share what they fetch.
    """
    n, k = problem.n, problem.k
    band_rows = minimum(layout.band_blocks * tiles.base_m, problem.rows)
    band_bytes = band_rows * (k * problem.element_bytes)
    column_bytes = k * problem.weight_bytes + band_rows * problem.out_bytes
    wave_columns = maximum(layout.cores / (layout.band_blocks * layout.slices), 1)
    between_columns = miss_share(
        chip, band_bytes + minimum(wave_columns * tiles.base_n, n) * column_bytes, constants
    )
    between_bands = miss_share(chip, band_bytes + n * column_bytes, constants)
    a_sweeps = maximum(layout.column_blocks / wave_columns, 1)
    b_sweeps = maximum(layout.bands * minimum(layout.column_blocks / wave_columns, 1), 1)

    first = first_miss_share(problem, chip, constants)
    a_sweep = problem.total_rows * k * problem.element_bytes
    b_sweep = problem.groups * n * k * problem.weight_bytes
    a_again = (a_sweep - problem.a_bytes) * between_bands + a_sweep * (
        a_sweeps - 1
    ) * between_columns
    b_again = (b_sweep * b_sweeps - problem.b_bytes) * between_bands
    return problem.a_bytes * first + a_again, problem.b_bytes * first + b_again


def miss_share(chip: Chip, distance_bytes: Numbers, constants: Constants) -> Numbers:
    return 1 - l2_hit_share(chip, distance_bytes, constants["l2_usable"])


def first_miss_share(
    problem: GroupedProduct, chip: Chip, constants: Constants, just_written: bool = False
) -> Numbers:
    if problem.op.l2 == "cold" and not just_written:
        return 1.0
    return miss_share(chip, problem.a_bytes + problem.b_bytes + problem.output_bytes, constants)


def _evicted_bytes(chip: Chip, written_bytes: Numbers, constants: Constants) -> Numbers:
    return maximum(written_bytes - chip.l2_bytes * constants["l2_for_output"], 0)


def shared_us(chip: Chip, hbm_bytes: Numbers, l2_bytes: Numbers, constants: Constants) -> Numbers:
    from_hbm_us = hbm_us(chip, hbm_bytes, constants["hbm_efficiency"])
    return from_hbm_us + l2_us(chip, l2_bytes) / constants["l2_efficiency"]
