"""The template of the stock MatMulV3: the vendor's default, and what its bank can safely hold."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import chain, product
from operator import attrgetter, ne, or_

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, Mask, Numbers, ceil_div, clamp, where
from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES
from tilefwk.kinds.matmul.record import OWN, V3, MatmulOp
from tilefwk.kinds.matmul.template import DenseTemplate
from tilefwk.kinds.matmul.tiles import Tiles, all_hold
from tilefwk.kinds.matmul.tiling_data import WORDS, TilingData
from tilefwk.kinds.matmul.v3 import cost, space
from tilefwk.kinds.matmul.v3.choice import (
    FIRST_OPTIONAL,
    LEAST,
    MOST,
    OPTIONAL,
    Choice,
    choice_of,
    is_in_range,
    knowledge_of,
    one_knowledge,
    own_names,
)
from tilefwk.kinds.matmul.v3.default import default_conversions, vendor_tiling
from tilefwk.kinds.matmul.v3.execution import tiled_product
from tilefwk.kinds.matmul.v3.key import record_for, sharing_the_key, sizes_of_the_key
from tilefwk.kinds.matmul.v3.knowledge import (
    BASE,
    CORES_SPLIT_K,
    Knowledge,
    Shape,
    has_known_rule,
    splits_k_over_cores,
    splits_own_k,
)
from tilefwk.kinds.matmul.v3.reach import reach_of
from tilefwk.kinds.matmul.v3.safety import safety_checks
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import Array, BankForm
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Program
from tilefwk.space import Candidates, Check, Parameter, Tiling, Violation, as_candidates

_CANARY_SLOWDOWN = 1.5  # by the model, whose error must not hide it
_KERNEL_AT = Choice._fields.index("tiling_enable")
_NO_LABELS = dict.fromkeys(Choice._fields, ())
# The struct has the bank's fields after its four sizes, but in another order.
_in_struct, _in_bank = attrgetter(*TilingData._fields[4:]), attrgetter(*Knowledge._fields)


class BankTemplate(DenseTemplate, BankForm[MatmulOp]):
    """The default is legal as it stands, whatever its kernel; no bank is ever given it."""

    def __init__(self, op: MatmulOp, target: Target, constants: Constants) -> None:
        super().__init__(op, target, constants)
        if op.tiling and not self.declines() and not _has_bank_names(op.tiling):
            both = self, DenseTemplate(op, target, constants)
            here, own = (t.violations(t.complete(parameter_values(t, op.tiling))) for t in both)
            if here and not own:
                problem = f"{V3} cannot run the pinned tiling ({here[0]})"
                raise InputError(problem, f"for your own kernel, write `operator: {OWN}`", "tiling")

    def declines(self) -> str | None:
        op = self.op
        if not (op.suits_v3 and has_known_rule(self.chip)):
            return f"{V3}'s rule is not known for this product on this chip"
        return None if op.takes_v3_tilings(op.operator) else f"{V3} does not run it"

    def is_foreign(self, fields: Mapping[str, int | str]) -> bool:
        return "tiling_enable" not in fields

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.op, self.chip)

    # The space

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return space.grid(self.problem, self.chip, self._default)

    @property
    def labels(self) -> Mapping[str, tuple[()]]:
        return _NO_LABELS

    def describe(self, tiling: Tiling) -> dict[str, int | str]:
        pairs = zip(Choice._fields, map(int, tiling), strict=True)
        return {name: value for name, value in pairs if value or name not in OPTIONAL}

    def spelled_out(self, fields: Mapping[str, int | str]) -> Mapping[str, int | str]:
        named = own_names(fields)
        for own, name in OPTIONAL.items():
            if named.get(own) == 0 and not name.endswith("TileBlock"):
                raise InputError("0 is not valid", "give at least 1", f"tiling.{name}")
        return dict.fromkeys(OPTIONAL, 0) | named

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        given = Choice.of(candidates)
        choice = Choice(*map(clamp, given, LEAST, MOST))
        outside = reduce(or_, map(ne, reversed(choice), reversed(given)))
        yield Check("range", outside, 0, "sizes and counts must be from 1 to what a buffer holds")
        yield _split_check(choice)
        checks = safety_checks(self.shape, self.chip, knowledge_of(self.shape, choice))
        if self._default_is_safe or not (is_default := self._is_default(candidates)).any():
            yield from checks
            return
        for check in checks:
            used = np.where(is_default, np.minimum(check.used, check.limit), check.used)
            yield Check(check.name, used, check.limit, check.message, check.is_buffer)

    def violations(self, tiling: Tiling) -> list[Violation]:
        """Spare a safe tiling the vendor's rule, which only tells whether it is the default."""
        choice = Choice._make(tiling)
        if is_in_range(choice):
            checks = safety_checks(self.shape, self.chip, one_knowledge(self.shape, choice))
            if all_hold(chain([_split_check(choice)], checks)):
                return []
        return super().violations(tiling)

    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        blocks = space.choices_for_cores(self.problem, self.chip, self._default, core_limits)
        splits = space.split_choices(self.shape)
        return np.concatenate([blocks, splits[np.isin(splits[:, 0], core_limits)]])

    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        blocks = space.base_choices(self.problem, self.chip, base_m=tiles[:, 0], base_n=tiles[:, 1])
        return np.concatenate([blocks, space.split_choices(self.shape)])

    # The baseline

    @property
    def baseline(self) -> Baseline:
        is_known = self.op.operator in ("", V3) and not self.op.is_incremental
        return "vendor" if is_known else "stand-in"

    @property
    def apply(self) -> Apply:
        return "bank" if reach_of(self.op).has_bank else "own-kernel"

    @cached_property
    def _vendor(self) -> Knowledge:
        return vendor_tiling(self.shape)

    @cached_property
    def _default(self) -> Choice:
        return choice_of(self.shape, self._vendor)

    def default_tiling(self) -> Tiling:
        return tuple(self._default)

    @property
    def default_is_extrapolated(self) -> bool:
        """Whether such a kernel's fp32 sums stay in L2 decides its time several times over."""
        return bool(splits_own_k(self._vendor.tilingEnable))

    def _is_default(self, candidates: Candidates) -> Mask:
        default = self._default
        found: Mask = (candidates[:, 1] == default.base_m) & (candidates[:, 2] == default.base_n)
        found[found] = (candidates[found] == default).all(axis=1)
        return found

    def complete(self, given: Mapping[str, int]) -> Tiling:
        """Fill in a partial pin.

        The rest is from the default where that gives a legal tiling, else from the given block.
        """
        given = {name: value for name, value in given.items() if value or name not in OPTIONAL}
        default, shape = self._default, self.shape
        is_whole = given.keys() >= {*Choice._fields[:FIRST_OPTIONAL]}
        if not is_whole and given.items() <= default._asdict().items():
            return tuple(default)
        choice = space.with_given(shape, Choice(*default[:FIRST_OPTIONAL]), given)
        keeps_block = not given.keys() & {"base_m", "base_n", "base_k", "tiling_enable"}
        if not (is_whole or (keeps_block and self.legal(as_candidates([choice]))[0])):
            choice = space.completed(self.problem, self.chip, shape, given)
        if any(choice[FIRST_OPTIONAL:]) and is_in_range(choice):
            choice = choice_of(shape, one_knowledge(shape, choice))._replace(split_k=choice.split_k)
        return tuple(choice)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        """Blocks are cut down to this shape; tasks and L2 tiles follow from its sizes alone."""
        if given.get("tiling_enable", BASE) != BASE:
            kept = {name: given[name] for name in ("cores", "iterate_order")}
            tiling = self.complete(kept | {"tiling_enable": CORES_SPLIT_K})
            return self.default_tiling() if self.violations(tiling) else tiling
        own = {name: given[name] for name in Tiles._fields if name in given}
        return super().adapt(own | {"tiling_enable": BASE})

    # The bank

    def knowledge(self, tiling: Tiling) -> dict[str, int]:
        return self._knowledge(tiling)._asdict()

    def bank_record(self, tiling: Tiling) -> BankRecord:
        return record_for(self.op, self._knowledge(tiling))

    def record_faults(self, record: BankRecord) -> list[str]:
        if record.key != self.bank_record(self.default_tiling()).key:
            return ["its key is not that of this product"]
        if not record.info["k_align_flag"]:
            return ["k is unaligned, so it would also capture other lengths and sum them wrongly"]
        fields = Knowledge(**record.knowledge)
        choice = choice_of(self.shape, fields)
        if not is_in_range(choice) or one_knowledge(self.shape, choice) != fields:
            return ["a field is 0, negative, or beyond any buffer"]
        return [
            f"{check.name} at m {op.m} and n {op.n}: {check.worded()}"
            for op in sharing_the_key(self.op)
            for check in safety_checks(Shape.of(op, self.chip), self.chip, fields)
            if check.used > check.limit
        ]

    def sharers(self) -> tuple[list[MatmulOp], list[dict[str, int]]]:
        op = self.op.model_copy(update={"operator": V3, "tiling": None})
        dtypes = ["fp32"] if op.out_dtype == "fp32" else ["fp16", "bf16"]
        ops = [
            op.model_copy(update={"dtype": (dtype, dtype), "out_dtype": dtype, "l2": l2})
            for dtype, l2 in product(dtypes, ("cold", "warm"))
        ]
        return ops, sizes_of_the_key(op)

    def canary(self) -> Tiling:
        """A quarter of the busy cores; if that would not show, one core, and then tiny blocks."""
        default = self._default
        block = {"base_m": min(default.base_m, 128), "base_n": min(default.base_n, 128)}
        plain = Choice(*self.complete(block | {"tiling_enable": BASE}))
        base_safe = self._default_is_safe and default.tiling_enable == BASE
        start = default if base_safe else plain
        tasks = ceil_div(self.op.m, start.base_m) * ceil_div(self.op.n, start.base_n)
        for cores in (min(tasks, self.shape.cores) // 4, 1) if tasks >= 4 else ():
            tiling = tuple(start._replace(cores=cores))
            pair = as_candidates([self.default_tiling(), tiling])
            default_us, time_us = self.batch_time_us(pair, self.constants)
            if time_us > _CANARY_SLOWDOWN * default_us:
                return tiling
        smallest = dict.fromkeys(("base_m", "base_n", "base_k"), 16)
        return self.complete(smallest | {"cores": 1, "tiling_enable": BASE})

    @cached_property
    def _default_is_safe(self) -> bool:
        return bool(all_hold(safety_checks(self.shape, self.chip, self._vendor)))

    def _knowledge(self, tiling: Tiling) -> Knowledge:
        return one_knowledge(self.shape, Choice._make(tiling))

    # Tiling bytes

    def tiling_data(self, tiling: Tiling) -> bytes:
        return WORDS.pack(self.op.m, self.op.n, self.op.k, 1, *_in_struct(self._knowledge(tiling)))

    def tiling_in(self, data: TilingData) -> Tiling:
        return tuple(choice_of(self.shape, _fields_of(data)))

    def block_dim(self, tiling: Tiling) -> int:
        return tiling[0]

    def workspace_bytes(self, tiling: Tiling) -> int:
        """Converted operands, and the fp32 sums of a split K: two sets for each core if shared."""
        record, problem = self._knowledge(tiling), self.problem
        kernel, (a, b) = self._kernel(record)
        sums = splits_own_k(kernel) * problem.rows * problem.n
        if splits_k_over_cores(kernel):
            sums = 2 * record.usedCoreNum * record.singleCoreM * record.singleCoreN
        return int(a * problem.a_bytes + b * problem.b_bytes + sums * ACCUMULATOR_BYTES)

    def splits_k(self, tiling: Tiling) -> bool:
        return bool(splits_k_over_cores(tiling[_KERNEL_AT]))

    # Time

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        time_us = partial(cost.closed_form_us, self.problem, self.chip, constants=constants)
        times_us, is_apart = np.empty(len(candidates)), np.zeros(len(candidates), np.bool_)
        kernels = [
            cost.KernelVariant(enable, self.shape.conversions) for enable in (BASE, CORES_SPLIT_K)
        ]
        vendor_kernel = self._kernel(self._vendor)
        if vendor_kernel not in kernels and (is_apart := self._is_default(candidates)).any():
            times_us[is_apart] = time_us(vendor_kernel, self._vendor)
        enables = candidates[:, _KERNEL_AT]
        for kernel in kernels:
            chosen = np.flatnonzero((enables == kernel.tiling_enable) & ~is_apart)
            for rows in self.in_batches(chosen):
                choice = Choice.of(candidates.take(rows, axis=0))
                times_us[rows] = time_us(kernel, knowledge_of(self.shape, choice))
        return times_us

    def _time_us(self, tiling: Tiling, constants: Mapping[str, Numbers]) -> Numbers:
        record = self._knowledge(tiling)
        return cost.closed_form_us(self.problem, self.chip, self._kernel(record), record, constants)

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        record = _fields_of(TilingData.from_bytes(launch.tiling_data))
        return cost.event_program(self.problem, self.chip, self._kernel(record), record, constants)

    def _kernel(self, record: Knowledge) -> cost.KernelVariant:
        enable, conversions = record.tilingEnable, self.shape.conversions
        if any(conversions) and record == self._vendor:
            conversions = default_conversions(self.shape, enable)
        return cost.KernelVariant(enable, conversions)

    # Execution

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        record = _fields_of(TilingData.from_bytes(launch.tiling_data))
        return [tiled_product(self.shape, record, inputs)]


class OwnKernelTemplate(DenseTemplate):
    """A product that MatMulV3 does not run, or whose rule is not known."""

    def is_foreign(self, fields: Mapping[str, int | str]) -> bool:
        return "tiling_enable" in fields

    def spelled_out(self, fields: Mapping[str, int | str]) -> Mapping[str, int | str]:
        op = self.op
        if op.tiling and _has_bank_names(fields) and op.suits_v3 and has_known_rule(self.chip):
            problem = f"the pin has parameters of {V3}, but this is tiled as a kernel of your own"
            raise InputError(problem, f"if it runs as {V3}, write `operator: {V3}`", "tiling")
        return fields


def _split_check(choice: Choice) -> Check:
    slices = where(splits_k_over_cores(choice.tiling_enable), choice.cores, 1)
    message = "K is split only by tiling_enable 3, and then over all of `cores`"
    return Check("split_k", choice.split_k != slices, 0, message)


def _has_bank_names(fields: Mapping[str, int | str]) -> bool:
    return not own_names(fields).keys().isdisjoint(Choice._fields[len(Tiles._fields) :])


def _fields_of(data: TilingData) -> Knowledge:
    return Knowledge._make(_in_bank(data))
