"""The vendor's cost model: a kernel takes as long as its busiest pipe. It only ranks tilings."""

from dataclasses import dataclass
from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, ceil_div, maximum
from tilefwk.base.dtypes import dtype_bits
from tilefwk.kinds.vector.att import figures, transfer_cost
from tilefwk.kinds.vector.att.cases import Case
from tilefwk.kinds.vector.att.problem import SolverProblem, Transfer
from tilefwk.kinds.vector.att.transfer_cost import BLOCK_BYTES, V1_LARGE_LOAD_BYTES, Copy, Traffic
from tilefwk.kinds.vector.att.vector_cost import vector_work


@dataclass(slots=True)
class TileCost:
    """All that follows from the tile sizes, so that trying block counts is cheap."""

    kernel_head: float
    load_head: Traffic  # with the loads that a core makes only once
    loads: Traffic
    store_head: float
    stores: Traffic
    vector_head: Numbers
    vector: Numbers

    def cycles(self, tiles_per_core: Numbers, blocks: Numbers) -> Numbers:
        load = self.load_head.cycles(blocks) + tiles_per_core * self.loads.cycles(blocks)
        store = self.store_head + tiles_per_core * self.stores.cycles(blocks)
        vector = self.vector_head + tiles_per_core * self.vector
        return self.kernel_head + maximum(maximum(load, store), vector)


class _Stream(NamedTuple):
    """Equal transfers of one case."""

    number: int
    spans_rows: bool
    spans_cols: bool
    pitch: int
    element_bytes: float
    in_loop: bool  # repeated for each piece of a reduced axis that stays on the core
    same_in_every_tile: bool

    def copy(self, tile_rows: Numbers, tile_cols: Numbers) -> Copy:
        _, spans_rows, spans_cols, pitch, element_bytes, _, _ = self
        rows = tile_rows if spans_rows else 1
        length = tile_cols if spans_cols else 1
        gap = (rows > 1) * (pitch - length)
        # Rows are padded to whole blocks in the UB, so only whole blocks are contiguous there.
        dense = (gap == 0) & ((length == 1) | (length * element_bytes % BLOCK_BYTES == 0))
        merged = 1 + dense * (rows - 1)
        return rows // merged, length * merged, gap, element_bytes


class CaseCost:
    """Prices tiles of one case. Sizes may be numbers or arrays."""

    def __init__(self, problem: SolverProblem, case: Case, v2: bool) -> None:
        self._problem, self._v2 = problem, v2
        self._looped_axis = None if case.spreads else problem.reduced_axis
        self._loads = self._streams(problem.loads, case)
        self._stores = self._streams(problem.stores, case)
        self._vector = [
            (work, self._in_loop(work.spans_rows, work.spans_cols))
            for work in vector_work(problem, v2)
        ]

    def of_tile(self, tile_rows: Numbers, tile_cols: Numbers, *, ceilings: bool) -> TileCost:
        """AxesReorder prices without `ceilings`: a part of a loop trip costs that part."""
        trips = self._trips(tile_rows, tile_cols, ceilings)
        if self._v2:
            rates = figures.V2_SMALL_LOAD, figures.V2_LARGE_LOAD
            add_load, add_store = transfer_cost.add_v2_load, transfer_cost.add_v2_store
            stores = Traffic(figures.V2_STORE, figures.V2_STORE)
        else:
            rates = figures.V1_SMALL_LOAD, figures.V1_LARGE_LOAD
            add_load, add_store = transfer_cost.add_v1_load, transfer_cost.add_v1_store
            stores = Traffic(figures.V1_STORE, figures.V1_STORE)
        head, loads = Traffic(*rates), Traffic(*rates)

        large: Numbers = False
        for stream in self._loads:
            rows, length, _, element_bytes = copy = stream.copy(tile_rows, tile_cols)
            calls = stream.number * (trips if stream.in_loop else 1)
            add_load(head if stream.same_in_every_tile else loads, copy, calls)
            row_bytes = length * element_bytes
            large |= row_bytes >= 256 if self._v2 else rows * row_bytes >= V1_LARGE_LOAD_BYTES
        for stream in self._stores:
            calls = stream.number * (trips if stream.in_loop else 1)
            add_store(stores, stream.copy(tile_rows, tile_cols), calls)
        vector = 0
        for work, in_loop in self._vector:
            vector += work.cycles(tile_rows, tile_cols) * (trips if in_loop else 1)

        has_loads = bool(self._loads)
        if self._v2:
            load_head = 775.0 + large * (1174.3 - 775.0)
            head.fixed += has_loads * load_head
            vector_head = bool(self._vector) * load_head  # V2 has no figure of its own for this
            return TileCost(0.0, head, loads, 571.0, stores, vector_head, vector)
        head.fixed += has_loads * (882.09 + large * (1575.03 - 882.09))
        head.per_block += has_loads * (15.89 + large * (32.72 - 15.89))
        return TileCost(300.0, head, loads, 497.36, stores, 37.37, vector)

    def _trips(self, tile_rows: Numbers, tile_cols: Numbers, ceilings: bool) -> Numbers:
        if self._looped_axis is None:
            return 1
        on_rows = self._looped_axis == "rows"
        length, size = (
            (self._problem.rows, tile_rows) if on_rows else (self._problem.cols, tile_cols)
        )
        return ceil_div(length, size) if ceilings else length / size

    def _in_loop(self, spans_rows: bool, spans_cols: bool) -> bool:
        axis = self._looped_axis
        return spans_rows if axis == "rows" else axis == "cols" and spans_cols

    def _streams(self, transfers: tuple[Transfer, ...], case: Case) -> list[_Stream]:
        problem = self._problem
        rows_vary = case.fixed_rows != problem.rows or problem.batch > 1
        cols_vary = case.fixed_cols != problem.cols
        return [
            _Stream(
                transfers.count(transfer),
                transfer.spans_rows,
                transfer.spans_cols,
                max(transfer.row_pitch or 1, problem.cols if transfer.spans_cols else 1),
                dtype_bits(transfer.dtype) / 8,
                self._in_loop(transfer.spans_rows, transfer.spans_cols),
                not ((transfer.spans_rows and rows_vary) or (transfer.spans_cols and cols_vary)),
            )
            for transfer in dict.fromkeys(transfers)
        ]
