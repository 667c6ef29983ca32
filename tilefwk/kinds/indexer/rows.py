"""The rows of a call, one for each query token, and the two ways to share them among cores."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rules import CAUSAL
from tilefwk.split import Loop

MAX_CORES = 25  # entries in the tiling data's table of starts
KEY_TILE = 128  # keys in one cube tile

Starts = tuple[int, ...]
"""The first row of each of the 25 cores; an unused core starts at the row count."""


def visible_keys(op: IndexerGradOp) -> Integers:
    """Count the keys that the mask leaves to each row."""
    q_lens, kv_lens = np.array(op.each(op.q_lens)), np.array(op.each(op.kv_lens))
    if op.sparse_mode != CAUSAL:
        return kv_lens.repeat(q_lens)
    # A request's last query sees all its tokens; each one before it sees one fewer.
    tokens = kv_lens * op.cmp_ratio + op.each(op.cmp_residual)
    seen: Integers = (tokens - q_lens.cumsum()).repeat(q_lens) + np.arange(1, op.query_rows + 1)
    return np.maximum(seen // op.cmp_ratio, 0)


class RowSums(NamedTuple):
    """Running sums: entry x covers the rows before x. Every cost is linear in these."""

    busy: Integers  # rows that select any key
    keys: Integers
    tiles: Integers

    @property
    def row_count(self) -> int:
        return len(self.busy) - 1

    @property
    def first_busy(self) -> int:
        return int(self.busy.searchsorted(1)) - 1


def row_sums(op: IndexerGradOp) -> RowSums:
    keys = np.concatenate(([0], np.minimum(visible_keys(op), op.topk)))
    return RowSums((keys > 0).cumsum(), keys.cumsum(), ceil_div(keys, KEY_TILE).cumsum())


def vendor_row_cost(topk: int) -> int:
    """What the vendor's balancing charges a row on top of its keys, counted in keys."""
    return min(256, topk, max(64, topk // 4))


def even_starts(rows: int, cores: int) -> Starts:
    used = range(0, rows, ceil_div(rows, cores))
    return (*used, *[rows] * (MAX_CORES - len(used)))


def row_loads(sums: RowSums, row_cost: int) -> Integers:
    """The running load that `balanced_starts` shares out."""
    return sums.keys + row_cost * sums.busy


def balanced_starts(running_load: Integers, cores: int) -> Starts:
    """The split of the vendor's metadata operator: the least heaviest load, then even shares."""
    load = running_load.data  # Python bisects a memoryview quickest
    return tuple(_balance(cores, load, cores))


def _balanced_starts(load: memoryview, cores: int) -> list[int]:
    rows = len(load) - 1
    starts = [rows] * MAX_CORES
    start = starts[0] = bisect_left(load, 1, 0, rows + 1) - 1  # leading idle rows go to no core
    cores = min(cores, rows - start)
    if cores:
        cap = _least_cap(load, cores)
        earliest = _cuts_from_the_end(load, cores, cap)
        for later in range(cores - 1, 0, -1):
            low = max(start + 1, earliest[later])
            high = min(rows - later, bisect_left(load, load[start] + cap + 1, start, rows + 1) - 1)
            target = load[start] + ceil_div(load[rows] - load[start], later + 1)
            cut = bisect_left(load, target, low, high)
            steps_back = cut > low and target - load[cut - 1] <= abs(load[cut] - target)
            start = starts[cores - later] = cut - steps_back
    return starts


def _cuts_from_the_end(load: memoryview, pieces: int, cap: int) -> list[int]:
    """Entry m is the first row from which the rest fits in m pieces."""
    cut = len(load) - 1
    cuts = [cut]
    for _ in range(pieces):
        cut = bisect_left(load, load[cut] - cap, 0, cut)
        cuts.append(cut)
    return cuts


def _least_cap(load: memoryview, pieces: int) -> int:
    """Bisects, and moves each bound on to a load that some piece really has."""
    high = load[len(load) - 1]
    low, span = ceil_div(high, pieces), 256
    while low < high:  # the answer lies within one row's load of the mean
        cuts = _cuts_from_the_end(load, pieces, min(low + span, (low + high) // 2))
        if cuts[-1] == 0:
            high = max([load[cuts[at]] - load[cuts[at + 1]] for at in range(pieces)])
        else:
            low = min([load[cuts[at]] - load[cuts[at + 1] - 1] for at in range(pieces)])
            span *= 4
    return high


_balance = Loop(_balanced_starts, (ceil_div, _cuts_from_the_end, _least_cap))
