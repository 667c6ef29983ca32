"""The splitter's sequential loops: one source, run on lists by Python or on arrays by numba.

`runner.py` chooses the form. The attention cost model has loops of its own that build on these.

Blocks are never listed. Laid end to end in (head, row, column) order they cover an axis of cost,
and `locate` finds the block at any offset from running sums over the rows of one head.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Numbers
from tilefwk.split.geometry import (
    BATCH,
    GROUP,
    HEADS,
    LENGTHS,
    Words,
    block_weight,
    list_stretches,
    reach,
    row_span,
    smaller,
)

# A row's words. BEFORE is the cost of all earlier rows, for one head of each request.
LO, HI, CLEAR_LO, CLEAR_HI, PLAIN, CROSSED, TAIL, EXTRA, BEFORE = range(9)
ROW_WORDS = 9
NO_BLOCKS = (0, 0, 0, 0, 0, 0, 0, 0)  # an empty row's words up to EXTRA
# A plan's words. Arrays of `width` words each follow, the two per-vector ones last.
USED_CORES, MAX_COST, TASKS, USED_VECTORS, ARRAYS = range(5)
END_HEAD, END_ROW, END_COLUMN, START_PART, TASK_HEAD, TASK_ROW, PARTS, SLICES, LAST_SLICE = range(9)
VECTOR_ENDS = 9
# The words of a merge's cost on one vector: once, for each part of a slice, for each of its rows.
MERGE_ONCE, MERGE_PART, MERGE_ROW = range(3)

TIMED_PRECISION = 4096  # on block times, bisection stops within this fraction of the mean load
SMALL_MERGE = 128  # a merge under this fraction of the load is not worth trying to avoid
VENDOR = 0  # as `max_parts`: the vendor's sweep instead of the best partition


def zeros(count: int) -> Words:
    return [0] * count


def zeros_compiled(count):  # type: ignore[no-untyped-def]  # numba compares the two signatures
    return lambda count: np.zeros(count, np.int64)


# The axis of cost.


def first_rows(problem: Words, m: int) -> Words:
    """Return where each request's rows begin among all rows, and then their count."""
    first = zeros(problem[BATCH] + 1)
    for request in range(problem[BATCH]):
        first[request + 1] = (
            first[request] + (problem[LENGTHS + request] * problem[GROUP] + m - 1) // m
        )
    return first


def set_rows(rows: Words, first: int, count: int, words: Words, cost: int) -> None:
    """Give equal rows their words up to EXTRA, and add each one's cost to the running sum."""
    lo, hi, clear_lo, clear_hi, plain, crossed, tail, extra = words  # a slice compiles slowly
    for at in range(first * ROW_WORDS, (first + count) * ROW_WORDS, ROW_WORDS):
        rows[at + LO], rows[at + HI] = lo, hi
        rows[at + CLEAR_LO], rows[at + CLEAR_HI] = clear_lo, clear_hi
        rows[at + PLAIN], rows[at + CROSSED] = plain, crossed
        rows[at + TAIL], rows[at + EXTRA] = tail, extra
        rows[at + ROW_WORDS + BEFORE] = rows[at + BEFORE] + cost


def weigh_rows(problem: Words, first: Words, m: int, s: int) -> Words:
    """Every row's words under the vendor's weight, and one more row that holds the sum."""
    rows = zeros((first[problem[BATCH]] + 1) * ROW_WORDS)
    for request, row, count, height, lo, hi, _, _, width in list_stretches(problem, m, s):
        words, cost = NO_BLOCKS, 0
        if hi > lo:
            plain, tail = block_weight(height, s), block_weight(height, width)
            words, cost = (lo, hi, lo, hi - 1, plain, plain, tail, 0), (hi - lo - 1) * plain + tail
        set_rows(rows, first[request] + row, count, words, cost)
    return rows


def locate(
    problem: Words, first: Words, rows: Words, offset: int
) -> tuple[int, int, int, int, int, int]:
    """The block that covers `offset`: head, row, column, its start and cost, its row's words."""
    heads = problem[HEADS]
    request, beyond = 0, problem[BATCH]
    while beyond - request > 1:
        middle = (request + beyond) >> 1
        if heads * rows[first[middle] * ROW_WORDS + BEFORE] <= offset:
            request = middle
        else:
            beyond = middle
    row, beyond = first[request], first[request + 1]
    base = rows[row * ROW_WORDS + BEFORE]
    head_cost = rows[beyond * ROW_WORDS + BEFORE] - base
    head, rest = divmod(offset - heads * base, head_cost)
    rest += base
    while beyond - row > 1:
        middle = (row + beyond) >> 1
        if rows[middle * ROW_WORDS + BEFORE] <= rest:
            row = middle
        else:
            beyond = middle
    at = row * ROW_WORDS
    lo, extra = rows[at + LO], rows[at + EXTRA]  # the extra goes with the row's first block
    column, cost = rows[at + HI] - 1, rows[at + TAIL]
    start = rows[at + ROW_WORDS + BEFORE] - cost
    if rest < start and column > lo:  # ahead of the tail lie crossed, plain and crossed blocks
        column, cost, start = lo, rows[at + CROSSED], rows[at + BEFORE] + extra
        within = rest if rest > start else start
        plain_start = start + (rows[at + CLEAR_LO] - lo) * cost
        plain_end = plain_start + (rows[at + CLEAR_HI] - rows[at + CLEAR_LO]) * rows[at + PLAIN]
        if within >= plain_end:
            column, start = rows[at + CLEAR_HI], plain_end
        elif within >= plain_start:
            column, cost, start = rows[at + CLEAR_LO], rows[at + PLAIN], plain_start
        passed = (within - start) // cost if cost else 0
        column, start = column + passed, start + passed * cost
    if column == lo:
        start, cost = start - extra, cost + extra
    return request * heads + head, row - first[request], column, offset - rest + start, cost, at


def total_cost(problem: Words, first: Words, rows: Words) -> Numbers:
    return problem[HEADS] * rows[first[problem[BATCH]] * ROW_WORDS + BEFORE]


def set_end(plan: Words, width: int, core: int, head: int, row: int, column: int) -> None:
    plan[ARRAYS + END_HEAD * width + core] = head
    plan[ARRAYS + END_ROW * width + core] = row
    plan[ARRAYS + END_COLUMN * width + core] = column
    plan[USED_CORES] = core + 1


# The vendor's policy.


def deal(
    problem: Words, first: Words, rows: Words, cores: int, limit: int, plan: Words, width: int
) -> bool:
    """Let each core take its share of what is left; give up once a load passes `limit`."""
    heads, total = problem[HEADS], total_cost(problem, first, rows)
    all_heads = problem[BATCH] * heads
    taken = core = plan[MAX_COST] = 0
    while taken < total:
        share = (total - taken) // (cores - core)
        if share > limit:
            return False
        head, row, column, until = all_heads, 0, 0, total
        if taken + share < total:
            head, row, column, until, cost, at = locate(problem, first, rows, taken + share)
            rounds_up = until - taken + cost // 2 <= share
            if until == taken and not rounds_up:  # a forced take steps once and skips nothing
                until, column = until + cost, column + 1
                if column == rows[at + HI]:
                    row += 1
                    if first[head // heads] + row == first[head // heads + 1]:
                        head, row = head + 1, 0
                    index, column = first[head // heads] + row, 0
                    if head < all_heads and index < first[head // heads + 1]:
                        column = rows[index * ROW_WORDS + LO]
            elif rounds_up and until + cost == total:
                head, row, column, until = all_heads, 0, 0, total
            elif rounds_up and column + 1 < rows[at + HI]:
                until, column = until + cost, column + 1
            elif rounds_up:
                head, row, column, until, cost, at = locate(problem, first, rows, until + cost)
                head_start = rows[first[head // heads] * ROW_WORDS + BEFORE]
                if row > 0 and column == rows[at + LO] and rows[at + BEFORE] == head_start:
                    row = column = 0  # a core over its share leaves a head's empty first rows
        if until - taken > limit:
            return False
        set_end(plan, width, core, head, row, column)
        if until - taken > plan[MAX_COST]:
            plan[MAX_COST] = until - taken
        taken, core = until, core + 1
    return True


def sweep_cores(problem: Words, first: Words, rows: Words, cores: int, ratio: int) -> Words:
    """Return the best plan of core counts from about the root of the block count.

    Ties go to the fewest. The most cores are dealt first, which lets most other tries end early.
    """
    blocks = 0
    for at in range(0, first[problem[BATCH]] * ROW_WORDS, ROW_WORDS):
        blocks += problem[HEADS] * (rows[at + HI] - rows[at + LO])
    most = fewest = min(cores, blocks)
    while fewest * (fewest - 1) > blocks:
        fewest -= 1
    best, trial = empty_plan(cores, ratio), empty_plan(cores, ratio)
    total = total_cost(problem, first, rows)
    deal(problem, first, rows, most, total, best, cores)
    limit = best[MAX_COST]
    for count in range(max(fewest, total // limit), most):
        if deal(problem, first, rows, count, limit, trial, cores):
            best, trial, limit = trial, best, trial[MAX_COST] - 1
    return best


# The best contiguous partition.


def row_offset(problem: Words, first: Words, rows: Words, head: int, at: int) -> Numbers:
    """Return where the row whose words begin at `at` starts in this head."""
    request = head // problem[HEADS]
    base = rows[first[request] * ROW_WORDS + BEFORE]
    head_cost = rows[first[request + 1] * ROW_WORDS + BEFORE] - base
    head_start = problem[HEADS] * base + head % problem[HEADS] * head_cost
    return head_start + rows[at + BEFORE] - base


def fill(
    problem: Words, first: Words, rows: Words, cores: int, limit: int, max_parts: int, plan: Words
) -> Numbers:
    """Give each core all that fits under `limit`, and return the heaviest load.

    If the cores do not suffice, return the next higher limit under which they might.
    """
    total = next_limit = total_cost(problem, first, rows)
    taken = core = heaviest = 0
    entry = 0  # a row's extra, paid again by a core that starts at a cut
    cutter, cutter_start, cutter_heaviest = 0, 0, 0  # the state at the open row's first cut
    while entry < limit:
        start = taken - entry
        if total - start <= limit:
            set_end(plan, cores, core, problem[BATCH] * problem[HEADS], 0, 0)
            plan[MAX_COST] = max(heaviest, total - start)
            return plan[MAX_COST]
        share = (total - start - 1) // (cores - core) + 1
        if share > limit:
            return min(next_limit, share)
        head, row, column, until, cost, at = locate(problem, first, rows, start + limit)
        if until + cost - start < next_limit:
            next_limit = until + cost - start
        if until == taken:
            return next_limit
        if column > rows[at + LO]:
            row_start = row_offset(problem, first, rows, head, at)
            if row_start >= taken:
                cutter, cutter_start, cutter_heaviest = core, start, heaviest
            if core - cutter + 2 > max_parts:  # go back, and start the row on a fresh core
                if row_start == cutter_start:
                    return next_limit
                core, start, heaviest = cutter, cutter_start, cutter_heaviest
                column, until = rows[at + LO], row_start
        set_end(plan, cores, core, head, row, column)
        if until - start > heaviest:
            heaviest = until - start
        entry = rows[at + EXTRA] if column > rows[at + LO] else 0
        taken, core = until, core + 1
    return limit + 1


def balance(
    problem: Words, first: Words, rows: Words, cores: int, max_parts: int, slack: int, plan: Words
) -> None:
    """Bisect for the lowest limit that `fill` meets, to within `slack`."""
    high = total_cost(problem, first, rows)
    low = next_limit = (high + cores - 1) // cores
    stride = low // 32 + 1  # the answer is seldom far above the mean, so look there first
    while high - low > slack:
        limit = min((low + high) // 2, low + stride)
        if limit >= next_limit:
            load = fill(problem, first, rows, cores, limit, max_parts, plan)
            if load <= limit:
                high = load
                continue
            next_limit = load
        low, stride = limit + 1, min(stride * 4, high)  # else int64 wraps in a long bisection
    fill(problem, first, rows, cores, high, max_parts, plan)


# Flash decode.


def record_cuts(problem: Words, m: int, s: int, f: int, plan: Words, width: int) -> None:
    """One reduction task for each row that an end point cuts."""
    batch, tasks = problem[BATCH], 0
    for core in range(plan[USED_CORES] - 1):
        head = plan[ARRAYS + END_HEAD * width + core]
        row = plan[ARRAYS + END_ROW * width + core]
        column = plan[ARRAYS + END_COLUMN * width + core]
        if column == 0:
            continue
        at = LENGTHS + head // problem[HEADS]
        height, lo, _, _, _, _ = row_span(problem, problem[at], problem[at + batch], row, m, s)
        if column == lo:
            continue
        task = ARRAYS + tasks - 1
        if (
            tasks == 0
            or plan[task + TASK_HEAD * width] != head
            or plan[task + TASK_ROW * width] != row
        ):
            task, tasks = task + 1, tasks + 1
            plan[task + TASK_HEAD * width], plan[task + TASK_ROW * width] = head, row
            plan[task + PARTS * width] = 1
            plan[task + SLICES * width] = (height + f - 1) // f
            plan[task + LAST_SLICE * width] = (height - 1) % f + 1
        plan[ARRAYS + START_PART * width + core + 1] = plan[task + PARTS * width]
        plan[task + PARTS * width] += 1
    plan[TASKS] = tasks


def share_reductions(ratio: int, plan: Words, width: int) -> None:
    """Spread the tasks' slices over the vector cores; a slice weighs its task's parts."""
    weight = units = 0
    for task in range(ARRAYS, ARRAYS + plan[TASKS]):
        weight += plan[task + PARTS * width] * plan[task + SLICES * width]
        units += plan[task + SLICES * width]
    if units == 0:
        return
    left, load, vector = min(units, plan[USED_CORES] * ratio), 0, 0
    task_ends = ARRAYS + VECTOR_ENDS * width
    slice_ends = task_ends + width * ratio
    last_task = last_slice = 0
    for task in range(plan[TASKS]):
        parts, slices = plan[ARRAYS + PARTS * width + task], plan[ARRAYS + SLICES * width + task]
        piece = 0
        while piece < slices:
            # A vector takes each slice of which half fits in its share of what is left.
            taken = (2 * weight // left - 2 * load + parts) // (2 * parts)
            if taken < 1:
                plan[task_ends + vector], plan[slice_ends + vector] = last_task, last_slice
                weight, left, load, vector = weight - load, left - 1, 0, vector + 1
                taken = (2 * weight // left + parts) // (2 * parts) or 1
            if taken > slices - piece:
                taken = slices - piece
            load, piece = load + taken * parts, piece + taken
            last_task, last_slice = task, piece - 1
    plan[task_ends + vector], plan[slice_ends + vector] = last_task, last_slice
    plan[USED_VECTORS] = vector + 1


def empty_plan(width: int, ratio: int) -> Words:
    return zeros(ARRAYS + width * (VECTOR_ENDS + 2 * ratio))


def merge_shares(
    parts: Words, slices: Words, last_heights: Words, task_ends: Words, slice_ends: Words, f: int
) -> list[tuple[int, int]]:
    """List the parts that each vector of the merge adds, and the queries in them."""
    shares, task, piece = [], 0, 0
    for vector in range(len(task_ends)):
        last_task, beyond = task_ends[vector], slice_ends[vector] + 1
        added = missing_queries = 0
        while task < last_task or (task == last_task and piece < beyond):
            until = beyond if task == last_task else slices[task]
            added, piece = added + parts[task] * (until - piece), until
            if until == slices[task]:
                missing_queries += parts[task] * (f - last_heights[task])
                task, piece = task + 1, 0
        shares.append((added, added * f - missing_queries))
    return shares


def merge_cost(plan: Words, width: int, ratio: int, f: int, merge: Words) -> int:
    """What the merge costs its busiest vector."""
    if plan[TASKS] == 0:
        return 0
    parts, slices = plan[ARRAYS + PARTS * width :], plan[ARRAYS + SLICES * width :]
    last_heights, ends = plan[ARRAYS + LAST_SLICE * width :], plan[ARRAYS + VECTOR_ENDS * width :]
    task_ends, slice_ends, busiest = ends[: plan[USED_VECTORS]], ends[width * ratio :], 0
    for added, queries in merge_shares(parts, slices, last_heights, task_ends, slice_ends, f):
        busiest = max(busiest, added * merge[MERGE_PART] + queries * merge[MERGE_ROW])
    return int(merge[MERGE_ONCE] + busiest)


def make_plan(
    problem: Words,
    rows: Words,
    merge: Words,
    m: int,
    s: int,
    f: int,
    cores: int,
    ratio: int,
    max_parts: int,
) -> Words:
    """A plan's words. Without `rows`, blocks cost the vendor's weight.

    With them, it is the best of the partitions with ever fewer parts to a row, merge included.
    """
    batch, first, slack = problem[BATCH], first_rows(problem, m), 0
    if len(rows) == 0:
        rows = weigh_rows(problem, first, m, s)
    else:
        slack = total_cost(problem, first, rows) // (cores * TIMED_PRECISION)
    best, best_cost = zeros(0), 0
    while True:
        plan = empty_plan(cores, ratio)
        if total_cost(problem, first, rows) == 0:
            plan[USED_CORES], plan[ARRAYS] = 1, batch * problem[HEADS]
            for at in range(LENGTHS, LENGTHS + batch):
                if max_parts == VENDOR and problem[at] > 0 and problem[at + batch] > 0:
                    plan[ARRAYS] = 0  # where the mask hides all, the vendor ends at the start
        elif max_parts == VENDOR:
            plan = sweep_cores(problem, first, rows, cores, ratio)
        else:
            balance(problem, first, rows, cores, max_parts, slack, plan)
        record_cuts(problem, m, s, f, plan, cores)
        share_reductions(ratio, plan, cores)
        merging = merge_cost(plan, cores, ratio, f, merge) if len(merge) else 0
        if len(best) == 0 or plan[MAX_COST] + merging <= best_cost:
            best, best_cost = plan, plan[MAX_COST] + merging
        if merging <= plan[MAX_COST] // SMALL_MERGE or plan[MAX_COST] > best_cost:
            return best
        parts = ARRAYS + PARTS * cores
        max_parts = (max(plan[parts : parts + plan[TASKS]]) + 1) // 2


HELPERS: tuple[Callable[..., Any], ...] = (
    *(smaller, reach, row_span, list_stretches, block_weight, first_rows, set_rows, weigh_rows),
    *(locate, total_cost, set_end, deal, sweep_cores, row_offset, fill, balance, record_cuts),
    *(share_reductions, empty_plan, merge_shares, merge_cost),
)
