"""What the splitter is asked: a batch of attention requests, and the tiles to cut it into."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from tilefwk.base import limits
from tilefwk.base.arithmetic import Integers
from tilefwk.base.errors import InputError
from tilefwk.split import geometry

UNLIMITED_TOKENS = 2**31 - 1  # the vendor's "no limit" for pre_token and next_token
MAX_WORD = 2**32 - 1  # lengths and end points are uint32 in the tiling data
MAX_TOTAL_COST = 2**60  # leaves int64 room for sums of a few loads


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int, or an InputError that names the field."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{value!r:.40} is not a whole number", "write an integer", name)
    number = int(value)
    if not low <= number <= high:
        raise InputError(f"{value!s:.40} is out of range", f"use {low} to {high}", name)
    return number


def _lengths(name: str, values: Any) -> tuple[int, ...]:
    lengths = tuple(values)
    if not 1 <= len(lengths) <= limits.MAX_BATCH:
        raise InputError(f"{len(lengths)} requests", f"give 1 to {limits.MAX_BATCH}", name)
    if set(map(type, lengths)) == {int} and min(lengths) >= 0 and max(lengths) <= MAX_WORD:
        return lengths
    return tuple(whole_number(f"{name}[{at}]", one, 0, MAX_WORD) for at, one in enumerate(lengths))


@dataclass(frozen=True, slots=True)
class SplitProblem:
    """One length a request, never cumulative. Tokens are used as given, as the vendor does."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]  # without the prefix
    kv_heads: int = 1
    group_size: int = 1  # query heads to a KV head
    masked: bool = False
    sparse_mode: int = 0
    pre_token: int = UNLIMITED_TOKENS
    next_token: int = UNLIMITED_TOKENS
    prefix: int = 0  # keys that come before every request's own
    is_s1g: bool = True  # rows run through a token's heads first (BSND, TND), not a head's tokens

    words: Integers = field(init=False, repr=False, compare=False)
    merged_queries: int = field(init=False, repr=False, compare=False)
    longest_keys: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        q_lens, kv_lens = _lengths("q_lens", self.q_lens), _lengths("kv_lens", self.kv_lens)
        batch = len(q_lens)
        if len(kv_lens) != batch:
            problem = f"{len(kv_lens)} lengths for {batch} requests"
            raise InputError(problem, "give one for each of q_lens", "kv_lens")
        prefix = whole_number("prefix", self.prefix, 0, MAX_WORD - max(kv_lens))
        group = whole_number("group_size", self.group_size, 1, 2**16)
        header = (
            batch,
            whole_number("kv_heads", self.kv_heads, 1, MAX_WORD // batch),
            group,
            bool(self.masked),
            whole_number("sparse_mode", self.sparse_mode, -(2**31), 2**31 - 1),
            _tokens("pre_token", self.pre_token),
            _tokens("next_token", self.next_token),
            bool(self.is_s1g),
        )
        words = np.array(header + q_lens + kv_lens, np.int64)
        if prefix:
            words[geometry.LENGTHS + batch :] += prefix
        assign = object.__setattr__
        assign(self, "q_lens", q_lens)
        assign(self, "kv_lens", kv_lens)
        assign(self, "words", words)
        assign(self, "merged_queries", sum(q_lens) * group)
        assign(self, "longest_keys", max(kv_lens) + prefix)

    @property
    def head_count(self) -> int:
        """Heads are numbered request * kv_heads + head; (head_count, 0, 0) ends the grid."""
        return len(self.q_lens) * self.kv_heads


def _tokens(name: str, value: Any) -> int:
    return max(-geometry.FAR, min(whole_number(name, value, -(2**63), 2**63 - 1), geometry.FAR))


@dataclass(frozen=True, slots=True)
class TileParams:
    """The vendor's SplitParam."""

    m_base_size: int  # M: merged queries (tokens times group) in a row
    s2_base_size: int  # S: keys in a column
    gs1_base_size_of_fd: int = 8  # F: queries in a slice of the flash-decode merge

    def __post_init__(self) -> None:
        for name, high in (
            ("m_base_size", limits.MAX_SPLIT_ROW_HEIGHT),
            ("s2_base_size", MAX_WORD),
            ("gs1_base_size_of_fd", MAX_WORD),
        ):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1, high))


def checked_row_count(problem: SplitProblem, params: TileParams) -> int:
    """Bound the number of rows, and refuse a grid too large for memory or for int64."""
    m, s = params.m_base_size, params.s2_base_size
    full_rows = problem.merged_queries // m
    if full_rows > limits.MAX_SPLIT_ROWS:
        problem_text = f"{full_rows} rows of queries, over the limit of {limits.MAX_SPLIT_ROWS}"
        raise InputError(problem_text, "use taller rows or fewer queries", "m_base_size")
    rows = full_rows + len(problem.q_lens)
    blocks = rows * problem.kv_heads * (problem.longest_keys // s + 1)
    if blocks * (m + s + 16) > MAX_TOTAL_COST:  # the factor bounds a block's weight
        raise InputError(f"about {blocks} blocks are too many", "use larger tiles", "s2_base_size")
    return rows
