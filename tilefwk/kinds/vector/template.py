"""The one tiling template of vector kernels."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce

import numpy as np

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.arithmetic import Floats, Integers, Mask, Numbers, ceil_div, clamp, where
from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.limits import MAX_BLOCKS
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.languages import TileSetting
from tilefwk.kinds.protocols import (
    Array,
    AutofuseTiled,
    Draws,
    Executable,
    PyptoForm,
    TritonForm,
    sample,
)
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.kinds.vector import att, cost, execution, grid, languages
from tilefwk.kinds.vector.baseline import (
    ruled_tiling,
    solved_tiling,
    stock_tiling,
    ub_limit,
    vendor_problem,
    vendor_solves,
)
from tilefwk.kinds.vector.buffers import ub_use
from tilefwk.kinds.vector.layout import PlaneLayout, lay_out
from tilefwk.kinds.vector.plan import STRUCT, Plan, deal, partial_bytes, plane, strips
from tilefwk.kinds.vector.record import VectorOp
from tilefwk.kinds.vector.work import Work, count_work
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Program
from tilefwk.space import (
    Candidates,
    Check,
    Parameter,
    TileAxis,
    Tiling,
    TilingSpace,
    as_candidates,
    as_tiling,
    columns_of,
)

_MOVING_PASSES = frozenset({"concat", "slice", "split", "transpose"})  # named as their forms
_LABELS = dict.fromkeys(grid.NAMES, ())
_LARGEST_SIDE = 2**24  # of a tile: far past any UB, and its bytes still fit in int64


class VectorTemplate(
    AutofuseTiled[VectorOp],
    Executable[VectorOp],
    PyptoForm[VectorOp],
    TritonForm[VectorOp],
    TilingSpace,
):
    def __init__(self, op: VectorOp, target: Target, constants: Constants) -> None:
        super().__init__(op, target, constants)
        self._miniature = op.miniature()
        self.layout = lay_out(self._miniature)
        self.ub_use = ub_use(self.layout.kernel)
        if (needed := self.ub_use(1, 1, 1)) > ub_limit(self.chip):
            problem = f"one element needs {needed:,} bytes of UB, of {ub_limit(self.chip):,}"
            raise InputError(problem, "split the op into smaller ones")

    # The baseline

    @cached_property
    def _problem(self) -> att.SolverProblem | None:
        return vendor_problem(self.layout) if vendor_solves(self.layout, self.chip) else None

    @property
    def baseline(self) -> Baseline:
        is_solved = self.op.autofuse and vendor_solves(self.layout, self.chip)
        return "vendor" if is_solved else "stand-in"

    @property
    def apply(self) -> Apply:
        return "flags" if self.op.autofuse else "own-kernel"

    @property
    def follows_thresholds(self) -> bool:
        return self.config.autofuse_att_algorithm == "AxesReorder" and self._problem is not None

    @property
    def fusion_passes(self) -> frozenset[str]:
        definitions = [node.call().definition for node in self.op.nodes or [self.op]]
        forms = {each.form for each in definitions if each.lowers or self.op.autofuse}
        reduces = bool(forms and self.layout.reduced)
        return _MOVING_PASSES.intersection(forms).union(["reduce"] * reduces)

    def compiled_op(self) -> VectorOp:
        return self.op.model_copy(update={"autofuse": True})

    def default_tiling(self) -> Tiling:
        return self._default

    @cached_property
    def _default(self) -> Tiling:
        return self.default_tiling_under(self.config)

    def default_tiling_under(self, config: AutoFuseConfig) -> Tiling:
        if not self.op.autofuse and not self._forced_cases:
            return stock_tiling(self.layout, self.chip)
        if self._problem is None:
            return ruled_tiling(self.layout, self.chip, {})
        from tilefwk.kinds.vector.att.solver import solve

        return solved_tiling(solve(self._problem, self.chip, config, self.op.name))

    def complete(self, given: Mapping[str, int]) -> Tiling:
        """The default's tiles where only their use is given, else the rule's."""
        if not given.keys() & {"block_dim", "tile_rows", "tile_cols"}:
            given = {**dict(zip(grid.NAMES, self._default, strict=True)), **given}
        spreads = {case.spreads for case in self._forced_cases}
        if len(spreads) == 1:
            given = {"spread": int(spreads.pop()), **given}
        return ruled_tiling(self.layout, self.chip, given)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        most = {
            "tile_rows": max(self.layout.rows, 1),
            "tile_cols": max(self.layout.cols, 1),
            "spread": int(self.layout.may_spread),
        }
        return self.complete({name: min(n, most.get(name, n)) for name, n in given.items()})

    # The space

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return grid.parameters(self.layout, self.chip)

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        return _LABELS

    @cached_property
    def _forced_cases(self) -> tuple[att.Case, ...]:
        if (
            not self.op.hashed_settings(self.config)
            or self._problem is None
            or self.layout.is_empty
        ):
            return ()
        return att.forced_cases(self._problem, self.config, self.op.name)

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        block_dim, tile_rows, tile_cols, buffers, spread = columns = columns_of(candidates)
        for name, values in zip(grid.NAMES[:4], columns, strict=False):
            yield Check(name, 1, values, "it is {limit}, and must be at least 1")
        yield Check("block_dim", block_dim, MAX_BLOCKS, "{used:,} blocks, of at most {limit:,}")
        yield Check("buffers", buffers, 2, "it is {used}; a queue has one buffer or two")
        most = "it is 0 or 1" if self.layout.may_spread else "only a plain reduction can be spread"
        yield Check("spread", where(spread < 0, 2, spread), int(self.layout.may_spread), most)
        sizes = (
            clamp(tile_rows, 1, _LARGEST_SIDE),
            clamp(tile_cols, 1, _LARGEST_SIDE),
            clamp(buffers, 1, 2),
        )
        message = "needs {used:,} bytes of the {limit:,} that the reserve leaves"
        used, limit = self.ub_use(*sizes), ub_limit(self.chip)
        if len(candidates) == 1 and used > limit:
            message += f": {self.ub_use.itemised(*sizes)}"
        yield Check("ub", used, limit, message, is_buffer=True)
        if self._forced_cases:
            admitted = (
                case.admits(tile_rows, tile_cols) & (spread == case.spreads)
                for case in self._forced_cases
            )
            outside = np.logical_not(reduce(np.logical_or, admitted))
            yield Check("forced_case", outside, 0, "it is not of the case that the flags force")

    @property
    def core_count(self) -> int:
        return self.chip.vector_cores

    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        limits = core_limits.tolist()
        if self._problem is None:
            return as_candidates(
                ruled_tiling(self.layout, self.chip, {"block_dim": n}) for n in limits
            )
        from tilefwk.kinds.vector.att.solver import core_select

        solutions = core_select(self._problem, self.chip, self.config, limits, self.op.name)
        return as_candidates(map(solved_tiling, solutions))

    @property
    def tile_axes(self) -> tuple[TileAxis, ...]:
        return TileAxis(max(self.layout.rows, 1), 1), TileAxis(max(self.layout.cols, 1), 1)

    def tiles_fit(self, tiles: Integers) -> Mask:
        rows, cols = np.minimum(tiles, _LARGEST_SIDE).T
        return np.asarray(self.ub_use(rows, cols, self._default[3]) <= ub_limit(self.chip))

    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        """Take the most even of the vendor's five choices for a block dim: the others end later."""
        layout, found = self.layout, []
        count, length = strips(layout, deal(layout, 1, tiles[:, 0], tiles[:, 1], 1, 0))
        for spread in range(1 + layout.may_spread):
            units = count if layout.reduced and not spread else count * length
            index, per_block, block_dim = att.block_choices(units, self.core_count)
            even = per_block == ceil_div(units[index], block_dim)
            if spread:
                even &= length[index] > 1
            rest = np.broadcast_to([self._default[3], spread], (even.sum(), 2))
            found.append(np.column_stack([block_dim[even], tiles[index[even]], rest]))
        return np.concatenate(found)

    # Tiling bytes

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._miniature.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._miniature.outputs

    def tiling_data(self, tiling: Tiling) -> bytes:
        return STRUCT.pack(*deal(self.layout, *tiling))

    def block_dim(self, tiling: Tiling) -> int:
        return tiling[0]

    def workspace_bytes(self, tiling: Tiling) -> int:
        return int(partial_bytes(self.layout, deal(self.layout, *tiling), tiling[0]))

    def tiling_key(self, tiling: Tiling) -> int:
        """The kernel's variant: 10 for a spread reduction, plus 1 for a single buffer."""
        return 10 * tiling[4] + (tiling[3] == 1)

    def faults(self, launch: LaunchRecord) -> list[str]:
        if len(launch.tiling_data) != STRUCT.size:
            return [f"the tiling data has {len(launch.tiling_data)} bytes, not {STRUCT.size}"]
        plan = _decode(launch)
        tiling = (min(launch.block_dim, MAX_BLOCKS + 1), *plan[3:])
        if violations := self.violations(tiling):
            return list(map(str, violations))
        if (plan.rows, plan.cols) != plane(self.layout, plan.tile_rows):
            return [f"it is for {plan.rows} x {plan.cols} elements, which this op does not have"]
        count, length = strips(self.layout, plan)
        dealt = launch.block_dim * plan.tiles_per_block
        cuts_strips = self.layout.reduced and not plan.spread and plan.tiles_per_block % length
        workspace_bytes = partial_bytes(self.layout, plan, tiling[0])
        found = {
            f"the blocks take {dealt} of {count * length} tiles": dealt < count * length,
            "a block is given more tiles than there are": plan.tiles_per_block > count * length,
            "blocks share a reduction that nothing merges": cuts_strips,
            "the workspace is too small": launch.workspace_bytes < workspace_bytes,
            "the tiling key is another variant's": launch.tiling_key != self.tiling_key(tiling),
        }
        return [fault for fault, present in found.items() if present]

    # Exports

    def struct_fields(self, launch: LaunchRecord) -> dict[str, int]:
        return dict(zip(Plan._fields, STRUCT.unpack(launch.tiling_data), strict=True))

    def pypto_setting(self, tiling: Tiling) -> TileSetting:
        return languages.for_pypto(self.layout, self.chip, tiling)

    def triton_setting(self, tiling: Tiling) -> TileSetting:
        return languages.for_triton(self.layout, self.chip, tiling)

    # Time

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        if self.layout.is_empty:
            return np.asarray(cost.launch_cost_us(self.op, self.chip, candidates[:, 0], constants))
        if len(candidates) == 1:
            work = _work_of_one(self.layout, self.chip, as_tiling(candidates[0]), self._repacks)
        else:
            block_dim, *others = columns_of(candidates)
            plan = deal(self.layout, block_dim, *others)
            work = count_work(self.layout, self.chip, plan, block_dim, self._repacks)
        return np.full(len(candidates), self._closed_form_us(work, constants))

    def times_under_us(self, tiling: Tiling, constant_sets: Sequence[Constants]) -> list[float]:
        if self.layout.is_empty:
            return super().times_under_us(tiling, constant_sets)
        work = _work_of_one(self.layout, self.chip, tiling, self._repacks)
        return [float(self._closed_form_us(work, constants)) for constants in constant_sets]

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        if self.layout.is_empty:
            launch_us = cost.launch_cost_us(self.op, self.chip, launch.block_dim, constants)
            return Program(self.chip.clock_mhz, float(launch_us), ())
        plan = _decode(launch)
        work = count_work(self.layout, self.chip, plan, launch.block_dim, self._repacks)
        count, length = strips(self.layout, plan)
        costs = self._costs(work, constants)
        return cost.as_program(self.chip, work, costs, plan.tiles_per_block, count * length)

    def bound_us(self) -> float:
        return cost.roofline_us(self.layout, self.chip, self.op.l2 == "warm")

    @property
    def _repacks(self) -> bool:
        """Stock broadcasts and concats move short rows in one piece, and rearrange them in UB."""
        is_plain = self.layout.reduced is None and not self.layout.kernel.is_library_row_op
        return is_plain and not self.op.autofuse

    def _closed_form_us(self, work: Work, constants: Constants) -> Numbers:
        return cost.closed_form_us(self.chip, work, self._costs(work, constants))

    def _costs(self, work: Work, constants: Constants) -> cost.Costs:
        return cost.stage_costs(self.op, self.layout, self.chip, work, constants)

    # Execution

    def sample_inputs(self, random: Draws) -> list[Array]:
        return [sample(tensor, random) for tensor in self.inputs]

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return execution.run_untiled(self.op.kernel(), inputs)

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        kernel, plan = self.op.kernel(), _decode(launch)
        return execution.run_tiled(kernel, self.layout, plan, launch.block_dim, inputs)


@lru_cache(maxsize=4096)  # a fit times the same tilings under many sets of constants
def _work_of_one(layout: PlaneLayout, chip: Chip, tiling: Tiling, repacks: bool) -> Work:
    return count_work(layout, chip, deal(layout, *tiling), tiling[0], repacks)


def _decode(launch: LaunchRecord) -> Plan:
    return Plan(*STRUCT.unpack(launch.tiling_data))
