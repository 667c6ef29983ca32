"""Which columns a row owns. These functions also compile, as helpers of `loops.py`."""

from typing import Any, NamedTuple, TypeAlias

from tilefwk.base.arithmetic import Numbers

Words: TypeAlias = Any
"""Integers: a list in Python, an int64 array when compiled."""

# A problem's words. The query lengths follow, then the key lengths with their prefix.
BATCH, HEADS, GROUP, MASKED, MODE, PRE_TOKEN, NEXT_TOKEN, IS_S1G, LENGTHS = range(9)

FAR = 2**40  # further than any key lies from any query


class Stretch(NamedTuple):
    """Equal rows that follow each other in a request. Loops hold them as plain tuples.

    Each owns the columns [lo, hi). Of those, [clear_lo, clear_hi) lie wholly inside the mask's
    band, whose edge crosses the rest. Where a row sees no key, all from `lo` on is 0.
    """

    request: int
    first_row: int
    rows: int
    height: int
    lo: int
    hi: int
    clear_lo: int
    clear_hi: int
    tail_width: int  # of column hi - 1


def smaller(one: Numbers, other: Numbers) -> Numbers:
    return one + (other - one) * (other < one)


def reach(problem: Words, q: int, k: int) -> tuple[int, int]:
    """How far a query token sees back and ahead, counted from the key of the same index."""
    if not problem[MASKED]:
        return FAR, FAR
    if problem[MODE] == 3 or problem[MODE] == 9:  # right-down causal, tree
        return problem[PRE_TOKEN], k - q
    if problem[MODE] == 4:  # band
        return problem[PRE_TOKEN] + q - k, problem[NEXT_TOKEN] + k - q
    return problem[PRE_TOKEN], problem[NEXT_TOKEN]


def row_span(
    problem: Words, q: int, k: int, row: int, m: int, s: int
) -> tuple[int, int, int, int, int, int]:
    """Return the fields of a row's `Stretch`, from its height on."""
    group, first = problem[GROUP], row * m
    height = m if first + m < q * group else q * group - first
    last = first + height - 1
    if problem[IS_S1G]:
        first_token, last_token = first // group, last // group
    elif first // q == last // q:
        first_token, last_token = first % q, last % q
    else:  # a row that spans two query heads ends at q, not q - 1: the kernel walks it so
        first_token, last_token = 0, q
    back, ahead = reach(problem, q, k)
    first_key = first_token - back if first_token > back else 0
    last_key = last_token + ahead if last_token + ahead < k else k - 1
    if first_key > last_key:
        return height, 0, 0, 0, 0, 0
    lo, hi = first_key // s, last_key // s + 1
    clear_lo, clear_hi = lo, hi
    if last_token > back:
        clear_lo = min(max(-((back - min(last_token, q - 1)) // s), lo), hi)
    if first_token + ahead + 1 < k:
        clear_hi = max((first_token + ahead + 1) // s, clear_lo)
    return height, lo, hi, clear_lo, clear_hi, s if hi * s < k else k - (hi - 1) * s


def list_stretches(problem: Words, m: int, s: int) -> list[Words]:
    """List the rows of request 0, then of request 1, and so on. A request's heads share them."""
    batch, stretches = problem[BATCH], []
    for request in range(batch):
        q, k = problem[LENGTHS + request], problem[LENGTHS + batch + request]
        if q == 0:
            continue
        count, first, span = (q * problem[GROUP] + m - 1) // m, 0, row_span(problem, q, k, 0, m, s)
        for row in range(1, count):
            following = row_span(problem, q, k, row, m, s)
            if following != span:
                stretches.append((request, first, row - first) + span)  # noqa: RUF005  # for numba
                first, span = row, following
        stretches.append((request, first, count - first) + span)  # noqa: RUF005
    return stretches


def block_weight(height: int, width: int) -> int:
    """The vendor's balancing weight. It has no unit and is never a time."""
    return 6 * ((height + 15) // 16) + 10 * ((width + 63) // 64)
