"""The parameters that a search varies and a pin names, and the 23 fields that follow from them."""

from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter, le
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Numbers, any_of, ceil_div, clamp, maximum, where
from tilefwk.base.errors import InputError
from tilefwk.kinds.matmul.tiles import LARGEST_FIELD, Tiles
from tilefwk.kinds.matmul.v3.default_split import (
    HELD_SIDE,
    HOLDS_A,
    HOLDS_B,
    long_side,
    slice_k,
)
from tilefwk.kinds.matmul.v3.knowledge import (
    BASE,
    NARROW_OUTPUT,
    Knowledge,
    Shape,
    splits_k_over_cores,
)
from tilefwk.kinds.pinning import plain_name
from tilefwk.space import Candidates, columns_of, from_columns


class Choice(NamedTuple):
    """One tiling, or a column of values for each parameter. It starts with those of `Tiles`."""

    cores: Numbers
    base_m: Numbers
    base_n: Numbers
    base_k: Numbers
    step_ka: Numbers
    step_kb: Numbers
    l1_buffers: Numbers
    l0_buffers: Numbers
    l0c_buffers: Numbers
    l2_passes: Numbers  # the most L2 tiles along M
    split_k: Numbers = 1  # follows from the kernel: the cores that share K out
    l2_n_passes: Numbers = 1
    tiling_enable: Numbers = BASE
    iterate_order: Numbers = 0  # where the cores share K out: 1 holds A in L1, and 0 holds B
    l2_iterate_order: Numbers = 0
    # At 0, each of these follows from those above. Only the default and a pin set them.
    single_core_m: Numbers = 0
    single_core_n: Numbers = 0
    single_core_k: Numbers = 0
    depth_a1: Numbers = 0
    depth_b1: Numbers = 0
    step_m: Numbers = 0
    step_n: Numbers = 0
    db_l0b: Numbers = 0
    l2_m_tile_block: Numbers = 0
    l2_n_tile_block: Numbers = 0

    @classmethod
    def of(cls, candidates: Candidates) -> "Choice":
        return cls(*columns_of(candidates))

    def as_candidates(self) -> Candidates:
        return from_columns(self)


FIRST_OPTIONAL = Choice._fields.index("single_core_m")
OPTIONAL = {
    own: name
    for own in Choice._fields[FIRST_OPTIONAL:]
    for name in Knowledge._fields
    if plain_name(own) == plain_name(name)
}
"""The bank's name for each parameter that may be left to follow from the others."""
_optional_fields = attrgetter(*OPTIONAL.values())
_BY_SPELLING = {plain_name(name): name for name in Choice._fields} | {
    "dbl0a": "l0_buffers",
    "dbl0c": "l0c_buffers",
    "l2mtilecnt": "l2_passes",
    "l2ntilecnt": "l2_n_passes",
}
_WORD = 2**31 - 1
_WHOLE_WORDS = (
    "l2_passes",
    "l2_n_passes",
    "l2_m_tile_block",
    "l2_n_tile_block",
    *list(OPTIONAL)[:3],
)
LEAST = Choice(*[1] * len(Tiles._fields))
MOST = Choice(*(_WORD if name in _WHOLE_WORDS else LARGEST_FIELD for name in Choice._fields))


def knowledge_of(shape: Shape, choice: Choice) -> Knowledge:
    """Needs values from `LEAST` to `MOST`."""
    task: tuple[Numbers, ...] = choice.base_m, choice.base_n, shape.k
    holds_a = holds_b = splits = splits_k_over_cores(choice.tiling_enable)
    if any_of(splits):
        holds_a, holds_b = (
            splits & (choice.iterate_order != 0),
            splits & (choice.iterate_order == 0),
        )
        rows = where(holds_a, HELD_SIDE, long_side(shape, HOLDS_B))
        columns = where(holds_a, long_side(shape, HOLDS_A), HELD_SIDE)
        split_task: tuple[Numbers, ...] = rows, columns, slice_k(shape)
        task = tuple(where(splits, *pair) for pair in zip(split_task, task, strict=True))
    step_m, step_n = 1 + 2 * holds_a, 1 + 2 * holds_b
    has_tiles = (choice.tiling_enable < NARROW_OUTPUT) | splits
    count_m, block_m = _l2_axis(shape.m, choice.base_m, choice.l2_passes, choice.l2_m_tile_block)
    count_n, block_n = _l2_axis(shape.n, choice.base_n, choice.l2_n_passes, choice.l2_n_tile_block)
    return Knowledge(
        usedCoreNum=choice.cores,
        singleCoreM=_unless_set(choice.single_core_m, task[0]),
        singleCoreN=_unless_set(choice.single_core_n, task[1]),
        singleCoreK=_unless_set(choice.single_core_k, task[2]),
        baseM=choice.base_m,
        baseN=choice.base_n,
        baseK=choice.base_k,
        depthA1=_unless_set(choice.depth_a1, choice.step_ka * maximum(choice.l1_buffers, step_m)),
        depthB1=_unless_set(choice.depth_b1, choice.step_kb * maximum(choice.l1_buffers, step_n)),
        stepM=_unless_set(choice.step_m, step_m),
        stepN=_unless_set(choice.step_n, step_n),
        iterateOrder=choice.iterate_order,
        stepKa=choice.step_ka,
        stepKb=choice.step_kb,
        dbL0A=choice.l0_buffers,
        dbL0B=_unless_set(choice.db_l0b, choice.l0_buffers),
        dbL0C=choice.l0c_buffers,
        l2MTileCnt=count_m,
        l2NTileCnt=count_n,
        l2MTileBlock=block_m * has_tiles,
        l2NTileBlock=block_n * has_tiles,
        l2IterateOrder=choice.l2_iterate_order,
        tilingEnable=choice.tiling_enable,
    )


@lru_cache(maxsize=64)  # a launch asks for it several times
def one_knowledge(shape: Shape, choice: Choice) -> Knowledge:
    return Knowledge._make(map(int, knowledge_of(shape, choice)))


def choice_of(shape: Shape, record: Knowledge) -> Choice:
    """The plainest choice that gives this record. Bears any words."""
    kernel = record.tilingEnable
    is_single = record.depthA1 == record.stepKa and record.depthB1 == record.stepKb
    plain = Choice(
        cores=record.usedCoreNum,
        base_m=record.baseM,
        base_n=record.baseN,
        base_k=record.baseK,
        step_ka=record.stepKa,
        step_kb=record.stepKb,
        l1_buffers=1 if is_single else 2,
        l0_buffers=record.dbL0A,
        l0c_buffers=record.dbL0C,
        l2_passes=record.l2MTileCnt,
        split_k=record.usedCoreNum if splits_k_over_cores(kernel) else 1,
        l2_n_passes=record.l2NTileCnt,
        tiling_enable=kernel,
        iterate_order=record.iterateOrder,
        l2_iterate_order=record.l2IterateOrder,
    )
    nearest = plain if is_in_range(plain) else Choice._make(map(clamp, plain, LEAST, MOST))
    if (follows := one_knowledge(shape, nearest)) == record:
        return plain
    if (follows.l2MTileCnt, follows.l2NTileCnt) != (record.l2MTileCnt, record.l2NTileCnt):
        follows = follows._replace(l2MTileBlock=0, l2NTileBlock=0)
    pairs = zip(_optional_fields(record), _optional_fields(follows), strict=True)
    return Choice(*plain[:FIRST_OPTIONAL], *(own * (own != usual) for own, usual in pairs))


def own_names(fields: Mapping[str, int | str]) -> dict[str, int | str]:
    """A pin's fields under our names, where it has the bank's."""
    named = {_BY_SPELLING.get(plain_name(name), name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise InputError("a parameter is given twice, under two names", "remove one", "tiling")
    return named


def is_in_range(choice: Choice) -> bool:
    return all(map(le, LEAST, choice)) and all(map(le, choice, MOST))


def _unless_set(given: Numbers, follows: Numbers) -> Numbers:
    return where(given, given, follows) if isinstance(given, np.ndarray) else given or follows


def _l2_axis(size: int, base: Numbers, passes: Numbers, block: Numbers) -> tuple[Numbers, Numbers]:
    """The count of tiles, and the tasks along each."""
    tasks = ceil_div(size, base)
    even = ceil_div(tasks, passes)
    given_count = (block > 0) * passes if any_of(block) else 0
    return _unless_set(given_count, ceil_div(tasks, even)), _unless_set(block, even)
