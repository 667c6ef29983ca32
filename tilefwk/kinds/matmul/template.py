"""The matmul templates. Batches and quantisation change the problem; groups change the kernel."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from operator import lshift

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Mask, Numbers, round_up
from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import ARCH_950
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.languages import TileSetting
from tilefwk.kinds.matmul import cost, languages
from tilefwk.kinds.matmul.default import choose, choose_for_cores, fill_buffers, slice_counts
from tilefwk.kinds.matmul.execution import tiled_product, whole_product
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, GroupedProduct
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.matmul.space import grid
from tilefwk.kinds.matmul.tiles import (
    TaskLayout,
    Tiles,
    all_hold,
    buffer_checks,
    lay_out,
    tile_checks,
)
from tilefwk.kinds.matmul.tiling_data import WORDS, TilingData
from tilefwk.kinds.matmul.traffic import partial_bytes
from tilefwk.kinds.matmul.v3.knowledge import has_known_rule
from tilefwk.kinds.matmul.v3.reach import reach_of
from tilefwk.kinds.protocols import Array, Executable, Modelled, PyptoForm, TritonForm
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Program
from tilefwk.space import Candidates, Check, Parameter, TileAxis, Tiling, TilingSpace

_CACHED_CANDIDATES = 8192  # timed at once: the arrays of so many stay in the CPU's cache
_NO_LABELS = dict.fromkeys(Tiles._fields, ())


class DenseTemplate(
    Modelled[MatmulOp], Executable[MatmulOp], PyptoForm[MatmulOp], TritonForm[MatmulOp], TilingSpace
):
    """A kernel of the user's own, for products that all have the same size."""

    def __init__(self, op: MatmulOp, target: Target, constants: Constants) -> None:
        super().__init__(op, target, constants)
        if op.dtype[0] == "fp8" and self.chip.npu_arch != ARCH_950:
            raise InputError(
                f"{self.chip.name} has no fp8 cube", "use int8, or a 950 chip", "dtype"
            )

    @cached_property
    def problem(self) -> GroupedProduct:
        return GroupedProduct.of(self.op, self.chip.cube_cores)

    def declines(self) -> str | None:
        return "the dense kernel has no groups" if self.op.group_tokens else None

    # The space

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return grid(self.problem, self.chip, Tiles(*self.default_tiling()))

    @property
    def labels(self) -> Mapping[str, tuple[()]]:
        return _NO_LABELS

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        return tile_checks(self.problem, self.chip, Tiles.of(candidates))

    @property
    def core_count(self) -> int:
        return self.chip.cube_cores

    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        return choose_for_cores(self.problem, self.chip, core_limits)

    @property
    def tile_axes(self) -> tuple[TileAxis, ...]:
        """Base M and base N; neither can be longer than L0C allows beside one fractal."""
        unit_m, unit_n, _ = self.problem.alignments
        sums = self.chip.l0c_bytes // ACCUMULATOR_BYTES
        return (
            TileAxis(min(round_up(self.problem.rows, unit_m), sums // unit_n), unit_m),
            TileAxis(min(round_up(self.problem.n, unit_n), sums // unit_m), unit_n),
        )

    def tiles_fit(self, tiles: Integers) -> Mask:
        """Tell which tiles fit with one fractal along K, and single buffers."""
        base_m, base_n = tiles.T
        least = Tiles(*[1] * len(Tiles._fields))._replace(
            base_m=base_m, base_n=base_n, base_k=self.problem.alignments[2]
        )
        return np.asarray(all_hold(buffer_checks(self.problem, self.chip, least)))

    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        counts = slice_counts(self.problem, self.chip)
        base_m, base_n = np.tile(tiles.T, len(counts))
        blocks = {"base_m": base_m, "base_n": base_n, "split_k": np.repeat(counts, len(tiles))}
        return fill_buffers(self.problem, self.chip, blocks).as_candidates()

    # The baseline

    @property
    def baseline(self) -> Baseline:
        return "stand-in"

    @property
    def apply(self) -> Apply:
        return "own-kernel"

    @property
    def apply_note(self) -> str:
        if has_known_rule(self.chip):
            return reach_of(self.op).note
        if self.chip.npu_arch == ARCH_950:
            return "No bank reaches it: MatMulV3 reads none on a 950."
        return "No bank reaches it: MatMulV3's rule is known only for the cores of A2 and A3."

    def default_tiling(self) -> Tiling:
        return self._default

    @cached_property
    def _default(self) -> Tiling:
        tiling = self.complete({})
        if violations := self.violations(tiling):
            problem = f"no matmul block fits {self.chip.name} ({violations[0]})"
            raise InputError(problem, "check the buffer sizes in the platform file")
        return tiling

    def complete(self, given: Mapping[str, int]) -> Tiling:
        return choose(self.problem, self.chip, given)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        """Blocks are cut down to this shape; the bands follow from its sizes alone."""
        kept = {name: value for name, value in given.items() if name != "l2_passes"}
        for name, axis in zip(("base_m", "base_n"), self.tile_axes, strict=True):
            if name in kept:
                kept[name] = min(kept[name], axis.length)
        return self.complete(kept)

    # Tiling bytes

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.op.a, self.op.b, *self.op.column_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.op.output,)

    def tiling_data(self, tiling: Tiling) -> bytes:
        return TilingData.of(self.problem, *_laid_out(self, tiling)).to_bytes()

    def tiling_in(self, data: TilingData) -> Tiling:
        return tuple(data.tiles())

    def splits_k(self, tiling: Tiling) -> bool:
        _, layout = _laid_out(self, tiling)
        return bool(layout.slices > 1)

    def block_dim(self, tiling: Tiling) -> int:
        _, layout = _laid_out(self, tiling)
        return int(layout.blocks)

    def workspace_bytes(self, tiling: Tiling) -> int:
        """The sums of a split K, and two slots a core for each hand-off to the vector cores."""
        problem, (tiles, layout) = self.problem, _laid_out(self, tiling)
        sums = problem.scales_on_vector * tiles.base_m * ACCUMULATOR_BYTES
        weights = problem.widens_weights * tiles.step_kb * tiles.base_k * problem.element_bytes
        slots = int(2 * layout.blocks * tiles.base_n * (sums + weights))
        return slots + int((layout.slices > 1) * partial_bytes(problem, layout))

    def tiling_key(self, tiling: Tiling) -> int:
        op = self.op
        switches = (
            op.trans_a,
            op.trans_b,
            op.weight_format == "FRACTAL_NZ",
            op.bias,
            op.scaled,
            self.splits_k(tiling),
            op.batch != 1,
            op.group_tokens is not None,
        )
        return sum(map(lshift, switches, count()))

    def faults(self, launch: LaunchRecord) -> list[str]:
        """Legal tiles cover the output once exactly when every other word follows from them."""
        if len(launch.tiling_data) < WORDS.size:
            return [f"the tiling struct has {len(launch.tiling_data)} bytes, not {WORDS.size}"]
        data = TilingData.from_bytes(launch.tiling_data)
        tiling = self.tiling_in(data)
        if violations := self.violations(tiling):
            return [str(violation) for violation in violations]
        if (wanted := self.launch(tiling)) == launch:
            return []
        words = zip(
            TilingData._fields, data, TilingData.from_bytes(wanted.tiling_data), strict=True
        )
        faults = [
            f"{name} is {word}, but doing the work once needs {needed}"
            for name, word, needed in words
            if word != needed
        ]
        if launch.tiling_data[WORDS.size :] != wanted.tiling_data[WORDS.size :]:
            faults.append("the words after the struct are not this op's rows per expert")
        return faults + [
            f"{name} is {getattr(launch, name)}, but the tiling needs {getattr(wanted, name)}"
            for name in ("tiling_key", "block_dim", "workspace_bytes", "args_format")
            if getattr(launch, name) != getattr(wanted, name)
        ]

    # Exports

    def pypto_setting(self, tiling: Tiling) -> TileSetting:
        return languages.for_pypto(self.problem, self.chip, Tiles.leading(tiling))

    def triton_setting(self, tiling: Tiling) -> TileSetting:
        return languages.for_triton(self.problem, self.chip, Tiles.leading(tiling))

    # Time

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        times_us = np.empty(len(candidates))
        for part in self.in_batches(np.arange(len(candidates))):
            tiles = Tiles.of(candidates.take(part, axis=0))
            times_us[part] = cost.closed_form_us(self.problem, self.chip, tiles, constants)
        return times_us

    def times_under_us(self, tiling: Tiling, constant_sets: Sequence[Constants]) -> list[float]:
        """Time a tiling under each set of constants.

        It takes one pass, with an array for each constant.
        """
        arrays = {name: np.array([each[name] for each in constant_sets]) for name in self.constants}
        return list(self._time_us(tiling, arrays).tolist())

    def _time_us(self, tiling: Tiling, constants: Mapping[str, Numbers]) -> Numbers:
        return cost.closed_form_us(self.problem, self.chip, Tiles(*tiling), constants)

    @staticmethod
    def in_batches(rows: Integers) -> Iterator[Integers]:
        return (
            rows[at : at + _CACHED_CANDIDATES] for at in range(0, len(rows), _CACHED_CANDIDATES)
        )

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        tiles = TilingData.from_bytes(launch.tiling_data).tiles()
        return cost.event_program(self.problem, self.chip, tiles, constants)

    def bound_us(self) -> float:
        return cost.roofline_us(self.problem, self.chip)

    # Execution

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return [whole_product(self.op, inputs)]

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        data = TilingData.from_bytes(launch.tiling_data)
        tokens = np.frombuffer(launch.tiling_data, "<i4", offset=WORDS.size).tolist()
        return [tiled_product(self.op, data, tokens, inputs)]


class GroupedTemplate(DenseTemplate):
    """GroupedMatmul: each expert has its own weights and rows, listed after the struct."""

    def declines(self) -> str | None:
        return None if self.op.group_tokens else "the grouped kernel needs group_tokens"

    def tiling_data(self, tiling: Tiling) -> bytes:
        return super().tiling_data(tiling) + np.array(self.op.group_tokens, "<i4").tobytes()


@lru_cache(maxsize=1)  # a launch asks for it several times
def _laid_out(template: DenseTemplate, tiling: Tiling) -> tuple[Tiles, TaskLayout]:
    tiles = Tiles(*tiling)
    return tiles, lay_out(template.problem, tiles)
