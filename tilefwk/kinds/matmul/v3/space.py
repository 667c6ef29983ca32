"""The tilings that searches try, and the completion of a partial pin."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from tilefwk.base.arithmetic import Integers, Numbers, ceil_div, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.default import choose, fill_buffers
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.space import BLOCK_LADDERS, MOST_POINTS, grid_values
from tilefwk.kinds.matmul.tiles import Tiles
from tilefwk.kinds.matmul.v3.choice import Choice
from tilefwk.kinds.matmul.v3.default_split import HOLDS_A, SPLIT_BLOCK, slice_k
from tilefwk.kinds.matmul.v3.knowledge import BASE, CORES_SPLIT_K, Shape, splits_k_over_cores
from tilefwk.kinds.matmul.v3.safety import BIAS_BYTES
from tilefwk.space import Candidates, Parameter

_L2_SHARES = (0.4, 0.2)  # of L2, for one operand's part of a tile


def grid(problem: GroupedProduct, chip: Chip, default: Choice) -> tuple[Parameter, ...]:
    """Return the grid of the base kernel.

    Kernel 3 has so few tilings that `split_choices` lists them all.
    """
    along_m = _tile_counts(problem, chip, problem.a_bytes)
    along_n = _tile_counts(problem, chip, problem.b_bytes)
    usual = default if default.tiling_enable == BASE else None
    for ladder in BLOCK_LADDERS:
        tiles = grid_values(problem, chip, ladder)._replace(l2_passes=along_m, split_k=(1,))
        axes = [{*own} for own in (*tiles, along_n)]
        for axis, value in zip(axes, usual or (), strict=False):
            axis.add(value)
        if prod(map(len, axes)) <= MOST_POINTS:
            break
    axes += [{0}] * (len(default) - len(axes))
    return tuple(
        Parameter(name, tuple(sorted(axis)))
        for name, axis in zip(Choice._fields, axes, strict=True)
    )


def split_choices(shape: Shape) -> Candidates:
    """List both layouts on every count of cores."""
    cores, orders = np.repeat(np.arange(2, shape.cores + 1), 2), np.tile([0, 1], shape.cores - 1)
    return _split_choice(shape, cores)._replace(iterate_order=orders).as_candidates()


def choices_for_cores(
    problem: GroupedProduct, chip: Chip, default: Choice, core_limits: Integers
) -> Candidates:
    """The default's block, and that block with one side shared evenly in the fewest waves."""
    most_sums = chip.l0c_bytes // ACCUMULATOR_BYTES

    def shared(size: int, other_size: int, other: int) -> Integers:
        lines, longest = ceil_div(other_size, other), min(most_sums // other, 512) // 16 * 16
        waves = ceil_div(ceil_div(size, longest) * lines, core_limits)
        return round_up(ceil_div(size, waves * core_limits // lines), FRACTAL)

    rows = round_up(min(default.base_m, problem.rows), FRACTAL)
    columns = round_up(min(default.base_n, problem.n), FRACTAL)
    same = np.ones_like(core_limits)
    return base_choices(
        problem,
        chip,
        base_m=np.concatenate([rows * same, shared(problem.rows, problem.n, columns), rows * same]),
        base_n=np.concatenate(
            [columns * same, columns * same, shared(problem.n, problem.rows, rows)]
        ),
        cores=np.tile(core_limits, 3),
    )


def base_choices(problem: GroupedProduct, chip: Chip, **given: Numbers) -> Candidates:
    """Whole tilings of the base kernel around these blocks."""
    along_m = _tile_counts(problem, chip, problem.a_bytes)[1:] or (1,)
    along_n = _tile_counts(problem, chip, problem.b_bytes)[1:] or (1,)
    tiles = fill_buffers(problem, _beside_bias(problem, chip), given | {"l2_passes": along_m[0]})
    return Choice(*tiles, l2_n_passes=along_n[0]).as_candidates()


def completed(
    problem: GroupedProduct, chip: Chip, shape: Shape, given: Mapping[str, int]
) -> Choice:
    """The given parameters, and for the others what suits them."""
    held = [order for order, name in enumerate(("step_n", "step_m")) if given.get(name, 1) > 1]
    if splits_k_over_cores(given.get("tiling_enable", BASE)):
        cores = min(shape.cores, ceil_div(shape.k, slice_k(shape)))
        start = _split_choice(shape, cores)._replace(iterate_order=held[0] if held else 1)
        return with_given(shape, start, given)
    steps = {
        step: given[depth] // (2 - given[depth] % 2)
        for depth, step in (("depth_a1", "step_ka"), ("depth_b1", "step_kb"))
        if depth in given
    }
    tasks = {"base_m": "single_core_m", "base_n": "single_core_n"}
    blocks = {base: given[task] for base, task in tasks.items() if task in given}
    own = {name: value for name, value in given.items() if name in Tiles._fields}
    tiles = choose(problem, _beside_bias(problem, chip), steps | blocks | own | {"split_k": 1})
    along_n = _tile_counts(problem, chip, problem.b_bytes)[1:] or (1,)
    return with_given(shape, Choice(*tiles)._replace(l2_n_passes=along_n[0]), given)


def with_given(shape: Shape, start: Choice, given: Mapping[str, int]) -> Choice:
    """An L2 tile's side alone brings the count that covers its axis."""
    choice = start._replace(**given)
    for count, block, size, base in (
        ("l2_passes", choice.l2_m_tile_block, shape.m, choice.base_m),
        ("l2_n_passes", choice.l2_n_tile_block, shape.n, choice.base_n),
    ):
        if block and count not in given:
            choice = choice._replace(**{count: ceil_div(size, block * max(base, 1))})
    if splits_k_over_cores(choice.tiling_enable):
        return choice._replace(split_k=choice.cores)
    return choice._replace(split_k=given.get("split_k", 1))


def _split_choice(shape: Shape, cores: Numbers) -> Choice:
    block, step = (SPLIT_BLOCK, SPLIT_BLOCK, 256 // shape.width), HOLDS_A.step_k
    return Choice(cores, *block, step, step, 2, 2, 2, 1, cores, tiling_enable=CORES_SPLIT_K)


def _tile_counts(problem: GroupedProduct, chip: Chip, operand_bytes: float) -> tuple[int, ...]:
    """One tile along an axis, then the counts that leave an operand's part in L2."""
    counts = (ceil_div(int(operand_bytes), int(chip.l2_bytes * share)) for share in _L2_SHARES)
    fits = problem.a_bytes + problem.b_bytes <= chip.l2_bytes * _L2_SHARES[0]
    return (1,) if fits else (1, *(min(count, 2**15) for count in counts))


def _beside_bias(problem: GroupedProduct, chip: Chip) -> Chip:
    """A record leaves 1 KiB of L1 to a bias, however narrow its block."""
    return replace(chip, l1_bytes=chip.l1_bytes - BIAS_BYTES) if problem.op.bias else chip
