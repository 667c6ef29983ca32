"""The indexer's one template, for A2 and A3: how many cores, and which rows each takes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Mask, Numbers
from tilefwk.base.caching import cached_property
from tilefwk.base.hardware import ARCH_A2
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.indexer import execution, rows, stages, tiling_data
from tilefwk.kinds.indexer.cost import Cost
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.tiling_data import IndexerPlan
from tilefwk.kinds.protocols import Array, Draws, Executable, Modelled
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Program, Simulation
from tilefwk.space import (
    Candidates,
    Check,
    Parameter,
    TileAxis,
    Tiling,
    TilingSpace,
    as_candidates,
    columns_of,
)

POLICIES = ("even", "balanced")
EVEN, BALANCED = range(2)
ROW_COSTS = (0, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 8192)
MAX_ROW_COST = 2**20  # by then every row that has keys weighs the same
BALANCED_HEAD_DIM = 128  # the only one that the vendor's metadata operator takes


class IndexerTemplate(Modelled[IndexerGradOp], Executable[IndexerGradOp], TilingSpace):
    evaluation_budget = 1_000  # more than the whole grid

    def __init__(self, op: IndexerGradOp, target: Target, constants: Constants) -> None:
        super().__init__(op, target, constants)
        tiling_data.init_split(op, self.chip.vector_cores)  # raises for too many keys
        self._plans: dict[Tiling, IndexerPlan] = {}
        self._simulations: dict[LaunchRecord, Simulation] = {}

    def declines(self) -> str | None:
        if self.chip.npu_arch != ARCH_A2:
            return "the sparse indexer is modelled for A2 and A3 only; the 950 has another tiling"
        if self.chip.vector_cores_per_cube < stages.VECTORS_PER_CORE:
            return "the kernel needs two vector cores for each cube core"
        if self.chip.ub_bytes < self._ub_bytes:
            return f"the kernel needs {self._ub_bytes} bytes of UB"
        return None

    @property
    def _ub_bytes(self) -> int:
        return (159 if self.op.topk <= stages.RESIDENT_TOPK else 184) * 1024

    @cached_property
    def _sums(self) -> rows.RowSums:
        return rows.row_sums(self.op)

    # The space

    @cached_property
    def core_count(self) -> int:
        return min(self.op.query_rows, self.chip.cube_cores, rows.MAX_CORES)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return (
            Parameter("block_dim", tuple(range(1, self.core_count + 1))),
            Parameter("policy", (EVEN, BALANCED), POLICIES),
            Parameter("row_cost", ROW_COSTS),
        )

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        cores, policy, row_cost = columns_of(candidates)
        yield Check("min_cores", 1, cores, "block_dim is {limit}, but a kernel needs a core")
        message = "block_dim is {used}; rows, cube cores and the table of starts allow {limit}"
        yield Check("max_cores", cores, self.core_count, message)
        yield Check("policy", (policy != EVEN) & (policy != BALANCED), 0, "no such policy")
        is_wild = (row_cost < 0) | (row_cost > MAX_ROW_COST)
        yield Check("row_cost", is_wild, 0, f"row_cost must be from 0 to {MAX_ROW_COST}")
        message = "the even split takes no row_cost"
        yield Check("even_row_cost", (policy == EVEN) & (row_cost != 0), 0, message)
        is_odd = (policy == BALANCED) & (self.op.head_dim != BALANCED_HEAD_DIM)
        message = f"the balanced split needs head_dim {BALANCED_HEAD_DIM}"
        yield Check("balanced_head_dim", is_odd, 0, message)
        message = "the buffers take {used} bytes of {limit}"
        yield Check("ub", self._ub_bytes, self.chip.ub_bytes, message, is_buffer=True)

    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        """List both of the vendor's splits for each count of cores."""
        counts = np.minimum(core_limits, self.core_count).tolist()
        splits = self.reference_tilings().values()
        return as_candidates((cores, *split[1:]) for cores in counts for split in splits)

    @property
    def tile_axes(self) -> tuple[TileAxis, ...]:
        """The kernel's tiles are fixed, so `pruning` walks the row cost."""
        return (TileAxis(length=512, alignment=32),)

    def tiles_fit(self, tiles: Integers) -> Mask:
        return np.ones(len(tiles), np.bool_)

    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        splits = [(EVEN, 0), *((BALANCED, row_cost) for row_cost in tiles[:, 0].tolist())]
        counts = range(1, self.core_count + 1)
        return as_candidates((cores, *split) for split in splits for cores in counts)

    # The baseline

    @property
    def baseline(self) -> Baseline:
        return "vendor"

    @property
    def apply(self) -> Apply:
        return "rebuild"

    def default_tiling(self) -> Tiling:
        return self.core_count, EVEN, 0

    def reference_tilings(self) -> dict[str, Tiling]:
        tilings = {"even": self.default_tiling(), "balanced": self.complete({"policy": BALANCED})}
        return {name: tiling for name, tiling in tilings.items() if not self.violations(tiling)}

    def complete(self, given: Mapping[str, int]) -> Tiling:
        policy = given.get("policy", BALANCED if "row_cost" in given else EVEN)
        row_cost = rows.vendor_row_cost(self.op.topk) if policy == BALANCED else 0
        return given.get("block_dim", self.core_count), policy, given.get("row_cost", row_cost)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        cores, policy, row_cost = self.complete(given)
        return min(cores, self.core_count), policy, row_cost

    # Tiling bytes

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.op.call().tensors.values())

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self.inputs[at] for at in execution.OUTPUT_LIKE)

    def _plans_for(self, tilings: Sequence[Tiling]) -> list[IndexerPlan]:
        """Tilings with the same row cost share one pass over the rows."""
        missing = sorted(set(tilings) - self._plans.keys(), key=lambda tiling: tiling[1:])
        for (policy, row_cost), alike in groupby(missing, key=lambda tiling: tiling[1:]):
            loads = rows.row_loads(self._sums, row_cost) if policy == BALANCED else None
            for tiling in alike:
                cores = tiling[0]
                if loads is None:
                    self._plans[tiling] = IndexerPlan(
                        cores, rows.even_starts(self._sums.row_count, cores)
                    )
                else:
                    self._plans[tiling] = IndexerPlan(cores, rows.balanced_starts(loads, cores))
        return [self._plans[tiling] for tiling in tilings]

    def tiling_data(self, tiling: Tiling) -> bytes:
        return tiling_data.encode(self.op, self.chip.vector_cores, *self._plans_for([tiling]))

    def block_dim(self, tiling: Tiling) -> int:
        return tiling[0]

    def workspace_bytes(self, tiling: Tiling) -> int:
        return tiling_data.workspace_bytes(self.op, tiling[0])

    def tiling_key(self, tiling: Tiling) -> int:
        return tiling_data.tiling_key(self.op)

    def faults(self, launch: LaunchRecord) -> list[str]:
        if len(launch.tiling_data) != tiling_data.TILING_BYTES:
            return [f"the tiling data is not {tiling_data.TILING_BYTES} bytes long"]
        op, plan = self.op, tiling_data.decode(launch.tiling_data)
        if not 1 <= plan.cores <= self.core_count:
            return [f"the plan uses {plan.cores} cores, outside 1 to {self.core_count}"]
        edges = [0, *plan.starts, op.query_rows]
        holds = {
            "the tiling data describes another problem": launch.tiling_data
            == tiling_data.encode(op, self.chip.vector_cores, plan),
            "the block dim is not the plan's core count": launch.block_dim == plan.cores,
            "the tiling key selects another kernel": launch.tiling_key
            == tiling_data.tiling_key(op),
            "the workspace is too small": launch.workspace_bytes
            >= tiling_data.workspace_bytes(op, plan.cores),
            "the cores' rows overlap or lie outside": all(a <= b for a, b in pairwise(edges)),
            "rows with keys come before the first core": plan.starts[0] <= self._sums.first_busy,
            "rows go to a core that is not launched": edges[plan.cores + 1] == op.query_rows,
        }
        return [fault for fault, is_sound in holds.items() if not is_sound]

    # Time

    def _closed_form_us(self, tilings: Sequence[Tiling], constants: Constants) -> Floats:
        plans = self._plans_for(tilings)
        cores = np.array([plan.cores for plan in plans], np.int64).reshape(-1, 1, 1)
        starts = np.array([plan.starts for plan in plans], np.int64).reshape(-1, rows.MAX_CORES, 1)
        cost = Cost(self.op, self.chip, constants, self._sums, cores, starts[:, :1], starts)
        return cost.closed_form_us()

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        return self._closed_form_us(list(map(tuple, candidates.tolist())), constants)

    def times_under_us(self, tiling: Tiling, constant_sets: Sequence[Constants]) -> list[float]:
        """Time a tiling in one pass, with an array for each constant."""
        constants: dict[str, Numbers] = {
            name: np.array([[[each[name]]] for each in constant_sets]) for name in self.constants
        }
        return list(self._closed_form_us([tiling] * len(constant_sets), constants).tolist())

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        cores, starts = tiling_data.decode(launch.tiling_data)
        lanes = np.array(starts, np.int64).reshape(1, -1, 1)
        return Cost(self.op, self.chip, constants, self._sums, cores, starts[0], lanes).program()

    def simulate(self, launch: LaunchRecord) -> Simulation:
        """Simulate each launch once: the default, and often the winner, is a reference too."""
        if launch not in self._simulations:
            self._simulations[launch] = super().simulate(launch)
        return self._simulations[launch]

    def bound_us(self) -> float:
        return stages.roofline_us(self.op, self.chip, self._sums)

    # Execution

    def sample_inputs(self, random: Draws) -> list[Array]:
        return execution.sample_inputs(self.op, random)

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return execution.run_untiled(self.op, inputs)

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        return execution.run_tiled(self.op, tiling_data.decode(launch.tiling_data), inputs)
