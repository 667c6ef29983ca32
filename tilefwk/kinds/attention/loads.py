"""The closed form of a core's time: its blocks' periods, plus filling and draining the pipeline.

These loops are written like the splitter's, on whose axis of cost they work: one source, which
Python runs on lists and numba on arrays. Times are whole ticks, so both forms agree.
"""

from tilefwk.kinds.attention.stages import (
    BARRIER_CYCLES,
    Rates,
    block_cycles,
    cube_cycles,
    part_cycles,
)
from tilefwk.split import Loop, loops
from tilefwk.split.geometry import BATCH, HEADS, LENGTHS, Words, list_stretches
from tilefwk.split.loops import CLEAR_HI, CLEAR_LO, CROSSED, EXTRA, LO, PLAIN, ROW_WORDS

TICKS = 16  # to a cycle: fine enough for a fit's derivatives, and int64 still holds years
Cycles = tuple[float, float, float, float]


def period(cycles: Cycles) -> float:
    return max(cycles[0] + cycles[2], cycles[1] + cycles[3])


def fill(cycles: Cycles) -> float:
    """What a run of two or more such blocks takes beyond their periods."""
    c1, v1, c2, v2 = cycles
    if c1 + c2 > v1 + v2:
        return max(v1 - c1, 0.0) + max(v1 - c2, 0.0) + v2
    return c1 + max(c2 - v1, 0.0) + max(c2 - v2, 0.0)


def _weigh_rows(
    problem: Words, m: int, s: int, prefix: int, rates: Rates
) -> tuple[Words, Words, Words, int, int]:
    """The splitter's rows with block times, and two fill times a row: in a run, and alone.

    Then the merge's words, and the two counts of `loaded_keys`.
    """
    batch, first = problem[BATCH], loops.first_rows(problem, m)
    rows, fills = loops.zeros((first[batch] + 1) * ROW_WORDS), loops.zeros(2 * first[batch])
    stretches, last_height, last_tail = list_stretches(problem, m, s), 0, (0, 0, False)
    plain = crossed = closing = (0.0, 0.0, 0.0, 0.0)
    plain_ticks = crossed_ticks = tail_ticks = extra = 0
    for request, row, count, height, lo, hi, clear_lo, clear_hi, width in stretches:
        index = first[request] + row
        if hi == lo:
            loops.set_rows(rows, index, count, loops.NO_BLOCKS, 0)
            continue
        if height != last_height and hi - lo > 1:
            plain = block_cycles(rates, float(height), float(s), 0.0, 0.0)
            crossed = block_cycles(rates, float(height), float(s), 1.0, 0.0)
            plain_ticks, crossed_ticks = int(period(plain) * TICKS), int(period(crossed) * TICKS)
            last_height = height
        is_crossed = not clear_lo < hi == clear_hi
        if (height, width, is_crossed) != last_tail:
            tail = period(block_cycles(rates, float(height), float(width), 1.0 * is_crossed, 0.0))
            closing = block_cycles(rates, float(height), float(width), 1.0 * is_crossed, 1.0)
            tail_ticks, extra = int(tail * TICKS), int((period(closing) - tail) * TICKS)
            last_tail = height, width, is_crossed
        clear_lo, clear_hi = min(clear_lo, hi - 1), min(clear_hi, hi - 1)
        words = lo, hi, clear_lo, clear_hi, plain_ticks, crossed_ticks, tail_ticks, extra
        loops.set_rows(rows, index, count, words, cost_before(words, 0, hi - 1) + tail_ticks)
        body = closing if hi - lo == 1 else plain if clear_hi > clear_lo else crossed
        in_a_run = int((fill(body) * (hi - lo - 1) + fill(closing)) / (hi - lo) * TICKS)
        alone = int(min(body[0] + body[2], body[1] + body[3]) * TICKS)
        for at in range(2 * index, 2 * (index + count), 2):
            fills[at], fills[at + 1] = in_a_run, alone
    loaded, own = loaded_keys(problem, stretches, s, prefix)
    return rows, fills, merge_words(rates), loaded, own


def loaded_keys(problem: Words, stretches: list[Words], s: int, prefix: int) -> tuple[int, int]:
    """Count the keys loaded for one head of each request, and the own ones among them."""
    batch = problem[BATCH]
    keys, loaded, own = loops.zeros(batch), 0, 0
    for request, _, count, _, lo, hi, _, _, width in stretches:
        if hi > lo:
            keys[request] += count * ((hi - lo - 1) * s + width)
    for request in range(batch):
        count, most = keys[request], problem[LENGTHS + batch + request] - prefix
        loaded, own = loaded + count, own + (count if count < most else most)
    return loaded, own


def merge_words(rates: Rates) -> Words:
    """Loads bound the merge. Its last step, taken to be of four queries, writes the result."""
    merge = loops.zeros(0 if rates.backward else 3)
    if not rates.backward:
        empty, single = part_cycles(rates, 0.0)[0], part_cycles(rates, 1.0)[0]
        load, weigh = part_cycles(rates, 4.0)
        merge[loops.MERGE_ONCE] = int((BARRIER_CYCLES + load + weigh) * TICKS)
        merge[loops.MERGE_PART] = int(empty * TICKS)
        merge[loops.MERGE_ROW] = int((single - empty) * TICKS)
    return merge


def cost_before(rows: Words, at: int, column: int) -> int:
    """What a core pays for a row's blocks ahead of `column`, the row's extra included."""
    clear = max(min(column, rows[at + CLEAR_HI]) - rows[at + CLEAR_LO], 0)
    blocks = clear * rows[at + PLAIN] + (column - rows[at + LO] - clear) * rows[at + CROSSED]
    return int(blocks + rows[at + EXTRA])


def _time_plan(
    problem: Words,
    rows: Words,
    fills: Words,
    merge: Words,
    plan: Words,
    m: int,
    f: int,
    width: int,
    ratio: int,
) -> tuple[int, int]:
    """The slowest core's time, and the merge's, for the words of a plan for `width` cores."""
    first, heads = loops.first_rows(problem, m), problem[HEADS]
    slowest = start = entry = 0
    for end in range(loops.ARRAYS, loops.ARRAYS + plan[loops.USED_CORES]):
        head, row = plan[end + loops.END_HEAD * width], plan[end + loops.END_ROW * width]
        column = plan[end + loops.END_COLUMN * width]
        until, next_entry = loops.total_cost(problem, first, rows), 0
        if head < heads * problem[BATCH]:
            at = (first[head // heads] + row) * ROW_WORDS
            until = loops.row_offset(problem, first, rows, head, at)
            if column > rows[at + LO]:
                until, next_entry = until + cost_before(rows, at, column), rows[at + EXTRA]
        if until > start:
            _, _, _, _, cost, opening = loops.locate(problem, first, rows, start)
            ending = loops.locate(problem, first, rows, until - 1)[5]
            alone = 1 if start + cost == until else 0
            both = fills[opening // ROW_WORDS * 2 + alone] + fills[ending // ROW_WORDS * 2 + alone]
            slowest = max(slowest, until - start + entry + both // 2)
        start, entry = until, next_entry
    return slowest, loops.merge_cost(plan, width, ratio, f, merge) if len(merge) else 0


_HELPERS = (
    *(cube_cycles, block_cycles, period, fill, loaded_keys),
    *(cost_before, part_cycles, merge_words),
)
weigh_rows, time_plan = Loop(_weigh_rows, _HELPERS), Loop(_time_plan, _HELPERS)
