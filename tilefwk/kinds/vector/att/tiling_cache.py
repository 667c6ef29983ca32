"""`autofuse_enable_tiling_cache`: the first twenty shapes of each op stay for good, per thread.

The vendor's key is the shape alone. Ours holds all that a solution depends on.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from threading import local

from tilefwk.kinds.vector.att.problem import Solution

SLOTS = 20  # the vendor's table has 24, and refuses inserts once it is 80% full


class _Tables(local):
    def __init__(self) -> None:
        self.by_op: defaultdict[str, dict[Hashable, Solution]] = defaultdict(dict)


_tables = _Tables()


def cached(op_name: str, key: Hashable, solve: Callable[[], Solution]) -> Solution:
    table = _tables.by_op[op_name]
    solution = table.get(key) or solve()
    if len(table) < SLOTS:
        table[key] = solution
    return solution
