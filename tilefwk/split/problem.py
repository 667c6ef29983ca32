"""What the splitter is asked: a batch of attention requests, and the tiles to cut it into."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tilefwk.base import limits
from tilefwk.base.arithmetic import Integers
from tilefwk.base.errors import InputError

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


@dataclass(slots=True)
class SplitProblem:
    """One length a request, never cumulative. Tokens are used as given, as the vendor does.

    Whoever reads the figures checks them: lengths and heads must fit a word, and tokens `FAR`.
    """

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

    word_list: list[int] = field(init=False, repr=False, compare=False)  # as `geometry` names them
    words: Integers = field(init=False, repr=False, compare=False)
    merged_queries: int = field(init=False, repr=False, compare=False)
    longest_keys: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        keys = [each + self.prefix for each in self.kv_lens] if self.prefix else self.kv_lens
        heads = len(self.q_lens), self.kv_heads, self.group_size
        mask = int(self.masked), self.sparse_mode, self.pre_token, self.next_token
        self.word_list = [*heads, *mask, int(self.is_s1g), *self.q_lens, *keys]
        self.words = np.fromiter(self.word_list, np.int64, len(self.word_list))
        self.merged_queries, self.longest_keys = sum(self.q_lens) * self.group_size, max(keys)

    @property
    def head_count(self) -> int:
        """Heads are numbered request * kv_heads + head; (head_count, 0, 0) ends the grid."""
        return len(self.q_lens) * self.kv_heads


class TileParams(NamedTuple):
    """The vendor's SplitParam. Each is at least 1."""

    m_base_size: int  # M: merged queries (tokens times group) in a row
    s2_base_size: int  # S: keys in a column
    gs1_base_size_of_fd: int = 8  # F: queries in a slice of the flash-decode merge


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
