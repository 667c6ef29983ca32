"""A slow block-by-block splitter to hold the real one against, and problems to try them on."""

from itertools import accumulate, pairwise
from math import ceil, inf
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

from tilefwk.split import UNLIMITED_TOKENS, SplitProblem, Stretch, TileParams, describe_grid, loops


@st.composite
def small_cases(draw):
    """(problem, params, cores), with few enough blocks to list."""
    batch = draw(st.integers(1, 4))
    tokens = st.one_of(st.just(UNLIMITED_TOKENS), st.integers(-60, 300))

    def lengths(values):
        return tuple(draw(st.lists(values, min_size=batch, max_size=batch)))

    problem = SplitProblem(
        q_lens=lengths(st.sampled_from([1, 2, 17, 0, 33, 40])),
        kv_lens=lengths(st.sampled_from([400, 1, 0, 5, 30, 64, 129, 257])),
        kv_heads=draw(st.integers(1, 3)),
        group_size=draw(st.integers(1, 3)),
        masked=draw(st.booleans()),
        sparse_mode=draw(st.sampled_from([3, 4, 0, 1, 2, 9])),
        pre_token=draw(tokens),
        next_token=draw(tokens),
        prefix=draw(st.sampled_from([0, 0, 19])),
        is_s1g=draw(st.booleans()),
    )
    params = TileParams(
        draw(st.sampled_from([24, 32, 50, 512])),
        draw(st.sampled_from([64, 100, 256, 512])),
        draw(st.sampled_from([8, 1, 5])),
    )
    return problem, params, draw(st.sampled_from([5, 1, 2, 3, 8, 24]))


def band(problem, request):
    """(queries, keys, look-back, look-ahead)."""
    q, k = problem.q_lens[request], problem.kv_lens[request] + problem.prefix
    if not problem.masked:
        return q, k, inf, inf
    if problem.sparse_mode in (3, 9):
        return q, k, problem.pre_token, k - q
    shift = k - q if problem.sparse_mode == 4 else 0
    return q, k, problem.pre_token - shift, problem.next_token + shift


def rows_of(problem, params, request):
    """Each row's (tokens, owned columns)."""
    q, k, back, ahead = band(problem, request)
    m, s, group = params.m_base_size, params.s2_base_size, problem.group_size
    rows = []
    for start in range(0, q * group, m):
        merged = range(start, min(start + m, q * group))
        tokens = [index // group if problem.is_s1g else index % q for index in merged]
        first, last = min(tokens), max(tokens)
        if not problem.is_s1g and merged[0] // q != merged[-1] // q:
            first, last = 0, q
        columns = {key // s for key in range(k) if first - back <= key <= last + ahead}
        rows.append((tokens, sorted(columns)))
    return rows


def weighed_blocks(problem, params):
    """The vendor's weight of every (head, row, column), in order."""
    blocks, s = {}, params.s2_base_size
    for request in range(len(problem.q_lens)):
        keys, rows = band(problem, request)[1], rows_of(problem, params, request)
        for head in range(request * problem.kv_heads, (request + 1) * problem.kv_heads):
            for row, (tokens, columns) in enumerate(rows):
                for column in columns:
                    width = min(s, keys - column * s)
                    blocks[head, row, column] = 6 * ceil(len(tokens) / 16) + 10 * ceil(width / 64)
    return blocks


def vendor_loads(costs, cores):
    """The load of each core in the best plan of the vendor's sweep."""
    most = min(cores, len(costs))
    fewest = max(count for count in range(1, most + 1) if count * (count - 1) <= len(costs))
    return min((_deal(costs, count) for count in range(fewest, most + 1)), key=max)


def _deal(costs, cores):
    left, loads = list(costs), []
    while left:
        limit, load = sum(left) // (cores - len(loads)), 0
        while left and load + left[0] / 2 <= limit:
            load += left.pop(0)
        loads.append(load or left.pop(0))
    return loads


def least_max_load(costs, cores):
    sums = [0, *accumulate(costs)]
    best = sums
    for _ in range(cores - 1):
        best = [
            min(max(best[cut], sums[end] - sums[cut]) for cut in range(end + 1))
            for end in range(len(sums))
        ]
    return best[-1]


def blocks_by_core(blocks, ends):
    spans = pairwise([(0, 0, 0), *ends])
    return [[block for block in blocks if start <= block < end] for start, end in spans]


def row_arrays(problem, params):
    """The fields of `describe_grid` with an entry for each row, and where each request's begin."""
    stretches = np.array(describe_grid(problem, params), np.int64).reshape(-1, len(Stretch._fields))
    rows = Stretch(*stretches.repeat(Stretch(*stretches.T).rows, axis=0).T)
    row = np.array([first + at for _, first, count, *_ in stretches for at in range(count)], int)
    first_row = rows.request.searchsorted(np.arange(len(problem.q_lens) + 1))
    return SimpleNamespace(**rows._asdict() | {"row": row, "first_row": first_row})


def timed_rows(grid, plain, crossed, tail, extra=0):
    """The rows of a BlockTimes. Each time is a number, or an array with one for each row."""
    owns = grid.hi > grid.lo
    last = grid.hi - owns
    clear_lo, clear_hi = np.minimum(grid.clear_lo, last), np.minimum(grid.clear_hi, last)
    plain, crossed, tail, extra = (owns * ticks for ticks in (plain, crossed, tail, extra))
    rows = np.zeros((len(grid.row) + 1, loops.ROW_WORDS), np.int64)
    rows.T[: loops.BEFORE, :-1] = grid.lo, grid.hi, clear_lo, clear_hi, plain, crossed, tail, extra
    clear = clear_hi - clear_lo
    totals = clear * plain + (last - grid.lo - clear) * crossed + tail + extra
    rows[1:, loops.BEFORE] = totals.cumsum()
    return rows.ravel()
