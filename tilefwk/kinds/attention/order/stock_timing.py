"""The time of the stock kernel for TND, whose cores take whole rows and end at different times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, ceil_div
from tilefwk.base.caching import cached_property
from tilefwk.kinds.attention import timing
from tilefwk.kinds.attention.order.dealing import COLUMN_KEYS, Dealer, Path, RowRuns
from tilefwk.kinds.attention.space import Shape
from tilefwk.kinds.attention.stages import (
    BARRIER_CYCLES,
    FORWARD_STAGES,
    MERGE_STAGES,
    Rates,
    block_cycles,
    part_cycles,
    rates_for,
)
from tilefwk.sim.constants import Constants
from tilefwk.sim.engine import simulate
from tilefwk.sim.memory import shared_memory_us
from tilefwk.sim.program import CoreWork, Phase, Program, Run

# The figures of a row, which add up over a core: its share of the memory's time; then the count
# and the four stages' cycles of its blocks that wait for the cube, and the same of the others.
_MEMORY, _CUBE_BOUND, _VECTOR_BOUND = 0, slice(1, 6), slice(6, 11)
# From those: a core's share of the memory's time, its busy and its hidden cycles, and its blocks.
_TOTALS = np.array(
    [
        [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1],
        [0, 0, 0, 1, 0, 1, 0, 1, 0, 1, 0],
        [0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0],
    ],
    float,
).T
_CLOSES = np.array([[[0]], [[1]]])  # of a row's whole blocks, and of its last


@dataclass(frozen=True, eq=False)
class DealtBatch:
    """A batch in one order, with its rows on their cores. It holds geometry, never times."""

    shape: Shape
    dealer: Dealer
    path: Path
    q_lens: Integers
    kv_lens: Integers

    @cached_property
    def runs(self) -> RowRuns:
        return self.dealer.runs(self.q_lens)

    @cached_property
    def rows(self) -> Floats:
        """Count the rows of each run on each core.

        Cut rows are shared evenly, a block at least to a core.
        """
        if self.path != "cut":
            return self.dealer.rows_per_core(self.runs, self.path)
        used = min(int(self._blocks @ self.runs.rows), self.dealer.cores)
        return np.asarray(np.outer(self.runs.rows / used, np.arange(self.dealer.cores) < used))

    @cached_property
    def keys(self) -> Integers:
        """Count the keys that a row of each run reads."""
        request, first_token, *_ = self.runs
        _, keys = self.dealer.key_span(first_token, self.q_lens[request], self.kv_lens[request])
        return np.asarray(keys)

    @cached_property
    def used_cores(self) -> int:
        return max(int(self.rows.any(axis=0).sum()), 1)

    @cached_property
    def _blocks(self) -> Integers:
        return ceil_div(self.keys, COLUMN_KEYS)

    @cached_property
    def _heights(self) -> Floats:
        runs = self.runs
        return np.asarray(runs.tokens * self.shape.op.q_heads / runs.rows)

    @cached_property
    def _traffic(self) -> tuple[int, int, Floats]:
        """The counts of `loads.loaded_keys`, and the share of each run's reads that are first."""
        request, per_head = self.runs.request, self.runs.rows // self.dealer.kv_heads
        loaded = np.bincount(request, self.keys * per_head, len(self.q_lens))
        touched = np.minimum(np.bincount(request, self.keys, len(self.q_lens)), self.kv_lens)
        return int(loaded.sum()), int(touched.sum()), (touched / np.maximum(loaded, 1))[request]

    def _rates(self, constants: Constants) -> tuple[float, ...]:
        """Return the fields of `Rates`, then what `figures` needs of the keys' reads."""
        shape, (loaded, touched, _) = self.shape, self._traffic
        op, rates = shape.op, rates_for(shape.op, shape.chip, constants)
        first_us = timing.memory_us(shape, touched, touched, self.used_cores, constants)
        again_us = timing.memory_us(shape, loaded, touched, self.used_cores, constants) - first_us
        key_bytes = 4 * op.head_dim * op.kv_heads * touched
        cold = timing.miss_share(shape.chip, key_bytes, constants) if op.l2 == "warm" else 1.0
        if is_strided := op.kv_heads > 1 and op.group > 1:
            first_us += (
                cold * min(key_bytes / shape.chip.l2_bytes, 1) * constants["strided_start_us"]
            )
        # One core waits longer for a key from HBM than for one that is in L2.
        rate = "strided_read_bytes_per_cycle" if is_strided else "core_read_bytes_per_cycle"
        slower = max(1 / constants[rate] - rates.load_cycles, 0.0)
        rates = rates._replace(
            score_cycles=constants["stock_softmax_cycles"],
            mask_cycles=constants["stock_mask_cycles"],
        )
        return *rates, first_us, again_us, cold, slower

    def figures(self, constant_sets: Sequence[Constants]) -> Floats:
        """Return the costs of one row of each run, under each set of constants."""
        op, keys, (loaded, touched, first) = self.shape.op, self.keys, self._traffic
        by_field = zip(*map(self._rates, constant_sets), strict=True)
        *fields, first_us, again_us, cold, slower = map(_column, by_field)
        key_us = first * first_us / max(touched, 1)
        key_us = key_us + (1 - first) * again_us / max(loaded - touched, 1)
        rates = Rates(*fields)
        rates = rates._replace(load_cycles=rates.load_cycles + first * cold * slower)
        # The axes are the count and the stages; whole and last blocks; the sets; and the runs.
        whole = np.maximum(self._blocks - 1, 0)
        widths = np.array([[0 * keys + COLUMN_KEYS], [keys - whole * COLUMN_KEYS]])
        crossed = _CLOSES * (op.is_masked & (self.runs.tokens > 1))
        each = np.ones((5, 2, len(constant_sets), len(keys)))
        each[1], each[2], each[3], each[4] = block_cycles(
            rates, self._heights, widths, crossed, _CLOSES
        )
        blocks = np.array([[whole], [keys > 0]]) * each
        waits_for_cube = each[1] + each[3] > each[2] + each[4]
        figures = np.empty((len(_TOTALS), len(constant_sets), len(keys)))
        figures[_MEMORY] = keys * key_us / op.kv_heads
        figures[_CUBE_BOUND] = (blocks * waits_for_cube).sum(axis=1)
        figures[_VECTOR_BOUND] = (blocks * ~waits_for_cube).sum(axis=1)
        return figures.transpose(1, 2, 0)

    def closed_form_us(self, constant_sets: Sequence[Constants]) -> Floats:
        """Time the call under each set of constants."""
        totals = self.rows.T @ (self.figures(constant_sets) @ _TOTALS)
        memory_us, busy, hidden, blocks = totals.transpose(2, 0, 1)
        core_us = (busy + hidden / np.maximum(blocks, 1)) / self.shape.chip.clock_mhz
        rests = (Program(*self._start(each), self._merge(each)) for each in constant_sets)
        rests_us = np.array([simulate(rest).time_us for rest in rests])
        return np.asarray(rests_us + shared_memory_us(core_us, memory_us))

    def program(self, constants: Constants) -> Program:
        cores = self.rows.T @ self.figures([constants])[0]
        work = [
            CoreWork([_mean_run(core[part]) for part in (_CUBE_BOUND, _VECTOR_BOUND)])
            for core in cores.tolist()
        ]
        shares_us = tuple(cores[:, _MEMORY].tolist())
        overlap = constants["overlap"]
        blocks = Phase("blocks", "MIX", FORWARD_STAGES, work, sum(shares_us), overlap, shares_us)
        return Program(*self._start(constants), (blocks, *self._merge(constants)))

    def _start(self, constants: Constants) -> tuple[float, float]:
        return self.shape.chip.clock_mhz, timing.launch_us(self.shape, self.used_cores, constants)

    def _merge(self, constants: Constants) -> tuple[Phase, ...]:
        """A vector core for each cut row, of which the longest has the most parts."""
        if self.path != "cut":
            return ()
        blocks, rows = self._blocks, self.runs.rows
        parts = ceil_div(int(blocks.max()) * self.used_cores, int(blocks @ rows))
        rates = rates_for(self.shape.op, self.shape.chip, constants)
        run = Run(parts + 1, part_cycles(rates, float(self._heights.max())))
        work = [CoreWork([run], min(int(rows.sum()), self.shape.chip.vector_cores), BARRIER_CYCLES)]
        return (Phase("merge", "AIV", MERGE_STAGES, work, 0.0, constants["overlap"]),)


def _column(values: Sequence[float]) -> Any:
    """Return a row for each set of constants, or one plain number where all agree."""
    return np.array(values)[:, None] if len(set(values)) > 1 else values[0]


def _mean_run(figures: Sequence[float]) -> Run:
    blocks, *cycles = figures
    steps = max(round(blocks), blocks > 0)
    return Run(steps, tuple([each / (steps or 1) for each in cycles]))
