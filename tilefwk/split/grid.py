"""The grid of blocks that the kernel walks, as NumPy arrays with one entry a row."""

from dataclasses import dataclass

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div
from tilefwk.split import geometry
from tilefwk.split.problem import SplitProblem, TileParams, checked_row_count


@dataclass(frozen=True, eq=False)
class Grid:
    """The rows of request 0, then of request 1, and so on. A request's heads all share its rows.

    A row owns the columns [lo, hi); an empty row has lo = hi = 0. Of those, [clear_lo, clear_hi)
    lie wholly inside the band that the sparse mode and tokens allow, and its edge crosses the rest.
    """

    first_row: Integers  # per request, where its rows begin; one more entry holds the row count
    request: Integers
    row: Integers  # within the request
    height: Integers
    lo: Integers
    hi: Integers
    clear_lo: Integers
    clear_hi: Integers
    tail_width: Integers  # of column hi - 1; 0 in an empty row


def describe_grid(problem: SplitProblem, params: TileParams) -> Grid:
    checked_row_count(problem, params)
    m, s = params.m_base_size, params.s2_base_size
    header = problem.words[: geometry.LENGTHS].tolist()
    q_lens, key_counts = problem.words[geometry.LENGTHS :].reshape(2, -1)
    counts = ceil_div(q_lens * problem.group_size, m)
    first_row = np.concatenate(([0], counts.cumsum()))
    request = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(request)) - first_row[request]
    q, k = q_lens[request], key_counts[request]
    height, lo, hi = geometry.row_span(header, q, k, row, m, s)
    clear_lo, clear_hi = lo, hi
    if problem.masked:
        clear_lo, clear_hi = geometry.clear_span(header, q, k, row, m, s)
    tail_width = np.minimum(s, k - (hi - 1) * s) * (hi > lo)
    return Grid(first_row, request, row, height, lo, hi, clear_lo, clear_hi, tail_width)
