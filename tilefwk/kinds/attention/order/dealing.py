"""How the stock kernel for TND on A2 and A3 deals its rows to the cube cores.

It goes by a request's position in the batch, whatever its length.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Numbers, ceil_div
from tilefwk.base.hardware import ARCH_A2, Chip
from tilefwk.kinds.attention.record import DECODE_TOKENS, AttentionOp
from tilefwk.kinds.batches import SparseMode

Path: TypeAlias = Literal["round-robin", "packed", "cut"]

ROW_QUERIES, COLUMN_KEYS = 128, 512  # compiled into the kernel
_PACKED_PAGE, _LEAST_CUT_KEYS, _MOST_HEAD_DIM = 128, 1024, 256
_MODES = (SparseMode.DEFAULT_MASK, SparseMode.RIGHT_DOWN_CAUSAL, SparseMode.BAND)


def has_stock_kernel(op: AttentionOp, chip: Chip) -> bool:
    """Whether FusedInferAttentionScore gives this op to that kernel, and not to the splitter."""
    is_plain = op.head_dim == op.head_dim_v <= _MOST_HEAD_DIM and op.sparse_mode in _MODES
    is_inference = op.layout == "TND" and not op.training and not op.prefix
    return chip.npu_arch == ARCH_A2 and is_plain and is_inference


class RowRuns(NamedTuple):
    """The requests' queries in runs of 128 tokens. Each run has a row for each set of heads."""

    request: Integers
    first_token: Integers
    tokens: Integers
    rows: Integers


class Dealer(NamedTuple):
    """All of a call that the dealing depends on, but for its lengths; and what sets its pace."""

    cores: int
    hbm_tbps: float
    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    sparse_mode: int
    window: tuple[int, int] | None  # the look-back and look-ahead, where the mask is a band

    @classmethod
    def of(cls, op: AttentionOp, chip: Chip) -> "Dealer":
        has_window = op.is_masked and op.sparse_mode != SparseMode.RIGHT_DOWN_CAUSAL
        window = op.tokens if has_window else None
        heads = op.kv_heads, op.group, op.head_dim
        return cls(chip.cube_cores, chip.hbm_tbps, *heads, op.page_size, op.sparse_mode, window)

    def path(self, q_lens: tuple[int, ...], longest_keys: int) -> Path:
        """The order of the requests never changes it."""
        if self.window or not self.page_size:
            return "round-robin"
        heads, cores = len(q_lens) * self.kv_heads, self.cores
        is_few = 5 * heads <= (4 if longest_keys >= COLUMN_KEYS * cores else 2) * cores
        if is_few and longest_keys >= _LEAST_CUT_KEYS:
            most_tokens = min(DECODE_TOKENS, ROW_QUERIES // self.group)
            if min(q_lens) >= 1 and max(q_lens) <= most_tokens:
                return "cut"
        is_plain = self.sparse_mode == SparseMode.DEFAULT_MASK and self.page_size == _PACKED_PAGE
        if is_plain and self.group <= ROW_QUERIES and cores <= len(q_lens) == q_lens.count(1):
            return "packed"
        return "round-robin"

    def row_heads(self, q: Numbers) -> Numbers:
        """The query heads in one row of a request of `q` tokens."""
        return np.clip(ROW_QUERIES // np.maximum(q, 1) // 2 * 2, 1, self.group)

    def runs(self, q_lens: Integers) -> RowRuns:
        counts = ceil_div(q_lens, ROW_QUERIES)
        request = np.arange(len(q_lens)).repeat(counts)
        first_token = ROW_QUERIES * (np.arange(len(request)) - (counts.cumsum() - counts)[request])
        q = q_lens[request]
        rows = self.kv_heads * ceil_div(self.group, self.row_heads(q))
        tokens = np.minimum(q - first_token, ROW_QUERIES)
        return RowRuns(request, first_token, tokens, np.asarray(rows))

    def key_span(self, first_token: Numbers, q: Numbers, k: Numbers) -> tuple[Numbers, Numbers]:
        """The first key that a row reads, and how many."""
        if not self.window:
            if self.sparse_mode == SparseMode.DEFAULT_MASK:
                return 0, k
            return 0, np.minimum(k, first_token + ROW_QUERIES + np.maximum(k - q, 0))
        own = first_token + (k - q) * (self.sparse_mode == SparseMode.BAND)
        first = np.maximum(own - self.window[0], 0)
        stop = np.minimum(own + np.minimum(q - first_token, ROW_QUERIES) + self.window[1], k)
        return first, np.maximum(stop - first, 0)

    def rows_per_core(self, runs: RowRuns, path: Path) -> Floats:
        """A line for each run, and a column for each core. A packed head counts as a row."""
        if path == "packed":
            return self._packed_rows(len(runs.rows))
        rounds, rest = np.divmod(runs.rows[:, None], self.cores)
        first_core = (runs.rows.cumsum() - runs.rows)[:, None]
        return np.asarray(
            rounds + ((np.arange(self.cores) - first_core) % self.cores < rest), float
        )

    def _packed_rows(self, requests: int) -> Floats:
        cores, task_heads = self.cores, min(self.kv_heads, ROW_QUERIES // self.group)
        tasks_each = ceil_div(self.kv_heads, task_heads)
        task = np.arange(requests * tasks_each)
        heads = np.minimum(task_heads, self.kv_heads - task % tasks_each * task_heads)
        left_over = len(task) % cores
        whole = len(task) - left_over * (left_over <= cores // 2)
        split = task[whole:].repeat(heads[whole:])  # into single heads, dealt from core 0
        rows = np.zeros((requests, cores))
        np.add.at(rows, (task[:whole] // tasks_each, task[:whole] % cores), heads[:whole])
        np.add.at(rows, (split // tasks_each, np.arange(len(split)) % cores), 1)
        return rows
