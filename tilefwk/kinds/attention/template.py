"""What the three attention templates share: one space, one splitter and one launch record."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Mask, ceil_div, clamp, round_up
from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.attention import loads, tiling_data, timing
from tilefwk.kinds.attention.defaults import default_settings, is_vendor_rule
from tilefwk.kinds.attention.planner import Planner
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.attention.space import (
    MAX_FD_SLICE,
    TIMED,
    VENDOR,
    KernelBuffers,
    Settings,
    Shape,
)
from tilefwk.kinds.attention.stages import rates_for
from tilefwk.kinds.attention.tiling_data import NO_TASKS, AttentionPlan
from tilefwk.kinds.batches import SparseMode
from tilefwk.kinds.protocols import Executable, Modelled
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.pipeline import Stage
from tilefwk.sim.program import CoreWork, Phase
from tilefwk.space import (
    Candidates,
    Check,
    Parameter,
    TileAxis,
    Tiling,
    TilingSpace,
    Violation,
    as_candidates,
    columns_of,
)
from tilefwk.split import POLICIES, describe_grid, end_point_faults, flash_decode_records

_HEIGHTS = (16, 32, 64, 96, 128, 192, 256, 384, 512)
_WIDTHS = (128, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_SEARCHED_ROWS = 2**16  # lower rows than this allows are not searched: they never win there
_FEW_CANDIDATES = 8  # up to here, plain Python checks them sooner than NumPy
_HEADS_A_CORE = 4  # with fewer, the best partition may lose to the vendor's by a percent
_ROWS_PER_SEARCH = 4_000_000
_LEAST_EVALUATIONS, _MOST_EVALUATIONS = 24, 400


class AttentionTemplate(Modelled[AttentionOp], Executable[AttentionOp], TilingSpace):
    kernel: ClassVar[KernelBuffers]
    names: ClassVar[tuple[str, ...]] = Settings._fields
    _last_blocks: tuple[object, list[CoreWork], tuple[int, int]] | None = None

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.op, self.chip, self.kernel)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.shape, self.constants)

    def declines(self) -> str | None:
        if self.shape.allows(self._default):
            return None
        return f"it is too large ({'; '.join(self._broken(self._default))})"

    def _broken(self, settings: Settings) -> list[str]:
        return [_worded(each) for each in self.shape.checks(settings) if each.used > each.limit]

    # The baseline

    @property
    def baseline(self) -> Baseline:
        return "vendor" if is_vendor_rule(self.shape) and not self.op.operator else "stand-in"

    @property
    def apply(self) -> Apply:
        return "own-kernel" if self.op.operator else "rebuild"

    @cached_property
    def _default(self) -> Settings:
        return default_settings(self.shape, self.shape.cores)

    def default_tiling(self) -> Tiling:
        return self._tiling(self._default)

    def _tiling(self, settings: Settings) -> Tiling:
        return settings[: len(self.names)]

    def complete(self, given: Mapping[str, int]) -> Tiling:
        shape = self.shape
        chosen = self._default._replace(**given)
        if "s2_base_size" not in given:
            width = shape.fitted_width(chosen.s2_base_size, chosen.m_base_size)
            chosen = chosen._replace(s2_base_size=width)
        elif "m_base_size" not in given:
            height = shape.fitted_height(chosen.m_base_size, chosen.s2_base_size)
            chosen = chosen._replace(m_base_size=height)
        return self._tiling(chosen)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        return self._tiling(self._adapted(given))

    def _adapted(self, given: Mapping[str, int]) -> Settings:
        """Tiles carry over. Cores, a policy or a slice that won on other lengths did so by luck."""
        shape, height, width = self.shape, given.get("m_base_size"), given.get("s2_base_size")
        if height is None or width is None:
            height, width = self.complete(given)[:2]
        # Tiles beyond the op's sizes all give one plan, which a lookup then times only once.
        op = self.op
        height = min(height, round_up(shape.s1 * op.group or 1, 16))
        width = min(width, round_up(shape.s2 + op.prefix, op.page_size or 128))
        return Settings(height, width, shape.cores, TIMED, self._default.fd_slice)

    def sure_offer(self, given: Mapping[str, int]) -> Tiling | None:
        """Carry over a gain that came from dealing blocks by their times to well-filled cores."""
        shape, op = self.shape, self.op
        if given.get("policy") != TIMED or given.get("cores") != shape.cores:
            return None
        settings = self._adapted(given)
        is_filled = op.batch * op.kv_heads >= _HEADS_A_CORE * shape.cores
        has_room = settings.cores * settings.fd_slice <= shape.merge_rows  # for any merge
        return self._tiling(settings) if is_filled and has_room and shape.allows(settings) else None

    # The space

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        shape, default = self.shape, self._default
        queries, keys = shape.s1 * self.op.group, shape.problem.longest_keys
        lowest = min(shape.problem.merged_queries // _SEARCHED_ROWS, default.m_base_size)
        heights = _ladder(_HEIGHTS, queries, shape.kernel.max_height, 16)
        widths = _ladder(_WIDTHS, keys, shape.fitted_width(_WIDTHS[-1]), 128)
        values = Settings(
            {height for height in heights if height >= lowest},
            {shape.fitted_width(width) for width in widths},
            range(1, shape.cores + 1),
            range(len(POLICIES)),
            (2, 4, MAX_FD_SLICE),
        )
        return tuple(
            Parameter(name, tuple(sorted({*own, usual})), self.labels[name])
            for name, own, usual in zip(self.names, values, default, strict=False)
        )

    @cached_property
    def evaluation_budget(self) -> int:  # type: ignore[override]
        rows: int = self.shape.row_count(self._default.m_base_size)
        return min(max(_ROWS_PER_SEARCH // (4 * rows), _LEAST_EVALUATIONS), _MOST_EVALUATIONS)

    @property
    def labels(self) -> Mapping[str, tuple[Any, ...]]:
        return _labels(self.names)

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        return self.shape.checks(Settings(*columns_of(clamp(candidates, -1, 2**31 - 1))))

    def late_checks(self, tiling: Tiling) -> Iterator[Check]:
        plan = self._plan(tiling)
        yield self.shape.merge_check(plan.tasks, plan.fd_slice)

    def legal(self, candidates: Candidates) -> Mask:
        if len(candidates) > _FEW_CANDIDATES:
            return super().legal(candidates)
        few = (Settings(*row) for row in candidates.tolist())
        return np.array([each == self._default or self.shape.allows(each) for each in few], bool)

    def violations(self, tiling: Tiling) -> list[Violation]:
        late_checks = self.late_checks(tiling)
        if self.shape.allows(Settings(*tiling)) and all(c.used <= c.limit for c in late_checks):
            return []
        return super().violations(tiling)

    @property
    def core_count(self) -> int:
        return self.shape.cores

    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        limits = np.clip(core_limits, 1, self.shape.cores).tolist()
        return as_candidates(self._tiling(self._default._replace(cores=each)) for each in limits)

    @property
    def tile_axes(self) -> tuple[TileAxis, ...]:
        heights, widths = (parameter.values for parameter in self.parameters[:2])
        page = self.op.page_size
        alignment = min(round_up(128, page) if 0 < page <= 512 else 128, widths[-1])
        return TileAxis(heights[-1], 16), TileAxis(widths[-1], alignment)

    def tiles_fit(self, tiles: Integers) -> Mask:
        lowest = self.parameters[0].values[0]
        return self.legal(self.tilings_for_tiles(tiles)) & (tiles[:, 0] >= lowest)

    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        rest = self._tiling(self._default._replace(policy=TIMED))[2:]
        return np.column_stack([tiles, np.tile(rest, (len(tiles), 1))])

    # Tiling bytes

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Q, K, V and the output, with the requests end to end."""
        op = self.op
        queries, keys = sum(op.query_lengths), sum(op.key_lengths) + op.prefix
        return (
            Tensor((queries, op.q_heads, op.head_dim), op.dtype),
            Tensor((keys, op.kv_heads, op.head_dim), op.dtype),
            Tensor((keys, op.kv_heads, op.head_dim_v), op.dtype),
            Tensor((queries, op.q_heads, op.head_dim_v), op.dtype),
        )

    def _masks(self) -> tuple[Tensor, ...]:
        """The mask, where the mode does not imply it. A positive entry hides its key."""
        shape = self.shape
        if self.op.sparse_mode == SparseMode.ALL_MASK:
            return (Tensor((shape.s1, shape.problem.longest_keys), "int8"),)
        return (Tensor((shape.s1, shape.s1), "int8"),) * (self.op.sparse_mode == SparseMode.TREE)

    def _plan(self, tiling: Tiling) -> AttentionPlan:
        return self.planner.plan(tuple(tiling))

    def tiling_data(self, tiling: Tiling) -> bytes:
        return tiling_data.encode(self.shape, self._plan(tiling))

    def block_dim(self, tiling: Tiling) -> int:
        return len(self._plan(tiling).ends)

    def workspace_bytes(self, tiling: Tiling) -> int:
        return tiling_data.workspace_bytes(self.shape, self._plan(tiling))

    def tiling_key(self, tiling: Tiling) -> int:
        return tiling_data.tiling_key(self.shape, self._plan(tiling))

    def faults(self, launch: LaunchRecord) -> list[str]:
        shape, data = self.shape, launch.tiling_data
        if len(data) != tiling_data.size_bytes(shape):
            return [f"the tiling data has {len(data)} bytes, not {tiling_data.size_bytes(shape)}"]
        plan = tiling_data.decode(shape, data)
        settings = Settings(*plan[:2], len(plan.ends), VENDOR, plan.fd_slice)
        if not shape.allows(settings):
            return self._broken(settings)
        try:
            cuts = flash_decode_records(shape.problem, plan.tiles, plan.ends, shape.vectors)
        except InputError:
            return end_point_faults(shape.problem, plan.tiles, plan.ends)
        tasks = cuts if self.kernel.merges else NO_TASKS
        due, merge = plan._replace(tasks=tasks), shape.merge_check(tasks, plan.fd_slice)
        tests = {
            "the last core stops before the last block": self._reaches_the_end(plan),
            "the tiling data contradicts the op or its own end points": (
                data == tiling_data.encode(shape, due)
            ),
            "the block dim is not the count of used cores": launch.block_dim == len(plan.ends),
            "the tiling key is wrong": launch.tiling_key == tiling_data.tiling_key(shape, due),
            "the workspace is too small": (
                launch.workspace_bytes >= tiling_data.workspace_bytes(shape, due)
            ),
        }
        broken = [fault for fault, holds in tests.items() if not holds]
        return broken if merge.used <= merge.limit else [_worded(merge), *broken]

    def _reaches_the_end(self, plan: AttentionPlan) -> bool:
        """The vendor's last core may stop early, where only empty rows are left."""
        problem, end = self.shape.problem, (self.shape.problem.head_count, 0, 0)
        if plan.ends[-1] == end:
            return True
        grid, ends = describe_grid(problem, plan.tiles), (plan.ends[-1], end)
        taken, whole = timing.sums_up_to(problem.kv_heads, 0, grid, ends, lambda *_: 1)
        return taken[0] == whole[0]

    # Time

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        planner = self.planner
        return np.array([planner.time_us(Settings(*row), constants) for row in candidates.tolist()])

    def _block_phase(
        self, plan: AttentionPlan, stages: tuple[Stage, ...], constants: Constants
    ) -> Phase:
        shape, tiles, rates = self.shape, plan.tiles, rates_for(self.op, self.chip, constants)
        last, given = self._last_blocks, (*plan[:2], plan.ends, rates)
        if last is None or last[0] != given:  # a search's finalists often differ only in the merge
            problem, s = shape.problem, plan.s2_base_size
            grid = describe_grid(problem, tiles)
            work = timing.block_work(problem.kv_heads, s, grid, plan.ends, rates)
            keys = loads.loaded_keys(problem.word_list, grid, s, problem.prefix)
            last = self._last_blocks = given, work, keys
        _, work, keys = last
        memory_us = timing.memory_us(shape, *keys, len(plan.ends), constants)
        return Phase("blocks", "MIX", stages, work, memory_us, constants["overlap"])

    def bound_us(self) -> float:
        return timing.bound_us(self.shape)


@cache
def _labels(names: tuple[str, ...]) -> dict[str, tuple[Any, ...]]:
    return {name: POLICIES if name == "policy" else () for name in names}


def _ladder(rungs: tuple[int, ...], length: int, largest: int, alignment: int) -> set[int]:
    """The rungs below `length`, and the tiles that cut it into a few equal parts."""
    fewest = ceil_div(max(length, 1), largest)
    even = (round_up(ceil_div(max(length, 1), parts), alignment) for parts in (fewest, fewest + 1))
    return {rung for rung in rungs if rung < length and rung <= largest} | {
        min(tile, largest) for tile in even
    }


def _worded(check: Check) -> str:
    return f"{check.name}: {check.message.format(used=check.used, limit=check.limit)}"
