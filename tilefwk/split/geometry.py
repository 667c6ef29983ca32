"""Which columns a row owns.

No branch depends on a length or a row, so these take NumPy arrays of them, and also compile.
"""

from typing import Any, TypeAlias

from tilefwk.base.arithmetic import Numbers

Words: TypeAlias = Any
"""Integers: a list in Python, an int64 array when compiled."""

# A problem's words. The query lengths follow, then the key lengths with their prefix.
BATCH, HEADS, GROUP, MASKED, MODE, PRE_TOKEN, NEXT_TOKEN, IS_S1G, LENGTHS = range(9)

FAR = 2**40  # further than any key lies from any query


def smaller(one: Numbers, other: Numbers) -> Numbers:
    return one + (other - one) * (other < one)


def row_tokens(problem: Words, q: Numbers, row: Numbers, m: int) -> tuple[Any, Any, Any]:
    """A row's height, and its first and last query token."""
    group = problem[GROUP]
    first = row * m
    height = smaller(m, q * group - first)
    last = first + height - 1
    if problem[IS_S1G]:
        return height, first // group, last // group
    # A row that spans two query heads ends at q, not q - 1: the kernel walks it so.
    one_head = first // q == last // q
    return height, first % q * one_head, q + (last % q - q) * one_head


def reach(problem: Words, q: Numbers, k: Numbers) -> tuple[Any, Any]:
    """How far a query token sees back and ahead, counted from the key of the same index."""
    if not problem[MASKED]:
        return FAR, FAR
    if problem[MODE] == 3 or problem[MODE] == 9:  # right-down causal, tree
        return problem[PRE_TOKEN], k - q
    if problem[MODE] == 4:  # band
        return problem[PRE_TOKEN] + q - k, problem[NEXT_TOKEN] + k - q
    return problem[PRE_TOKEN], problem[NEXT_TOKEN]


def row_span(
    problem: Words, q: Numbers, k: Numbers, row: Numbers, m: int, s: int
) -> tuple[Any, Any, Any]:
    """A row's height and its columns [lo, hi); (0, 0) where it sees no key."""
    height, first_token, last_token = row_tokens(problem, q, row, m)
    back, ahead = reach(problem, q, k)
    first_key = (first_token - back) * (first_token > back)
    last_key = smaller(last_token + ahead, k - 1)
    owns = first_key <= last_key
    return height, first_key // s * owns, (last_key // s + 1) * owns


def clear_span(
    problem: Words, q: Numbers, k: Numbers, row: Numbers, m: int, s: int
) -> tuple[Any, Any]:
    """The columns of a row that the mask's edge does not cross."""
    _, lo, hi = row_span(problem, q, k, row, m, s)
    _, first_token, last_token = row_tokens(problem, q, row, m)
    back, ahead = reach(problem, q, k)
    clear_lo = smaller(-smaller((back - smaller(last_token, q - 1)) // s, -lo), hi)
    seen_until = first_token + ahead + 1
    clear_hi = -smaller(-(seen_until // s), -clear_lo)
    return clear_lo, clear_hi + (hi - clear_hi) * (seen_until >= k)


def block_weight(height: Numbers, width: Numbers) -> Numbers:
    """The vendor's balancing weight. It has no unit and is never a time."""
    return 6 * ((height + 15) // 16) + 10 * ((width + 63) // 64)
