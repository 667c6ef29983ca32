"""The stock kernel for TND on A2 and A3. It has no tiling: what is tuned is its requests' order."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import get_args

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_DEALT_RUNS
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.attention import execution, timing
from tilefwk.kinds.attention.forward import GroupedTemplate
from tilefwk.kinds.attention.order.dealing import ROW_QUERIES, Dealer, Path, has_stock_kernel
from tilefwk.kinds.attention.order.reordering import layout_of, reorder
from tilefwk.kinds.attention.order.stock_timing import DealtBatch
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.protocols import Array, Executable, RequestOrder, plain_args_format
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.sim.constants import Constants
from tilefwk.sim.program import Program
from tilefwk.space import Candidates, Check, Parameter, Tiling, TilingFields, as_tiling

ORDER, GIVEN = "order", "given"  # a tiling's one field, and its default
_KERNEL_KEY = 400  # after those of the splitter's three kernels
_WORD = np.dtype("<u4")
_NOTES = {
    "cut": "The stock kernel balances so few rows by itself, so their order changes nothing.",
    "unpaged": "Without pages, a new order would move the KV cache, so the given one stands.",
    "fixed": "The stock kernel has no tiling to change, and no order of these requests matters.",
    "order": "The gain is that of this attention call, and not of the whole step.",
}


class StockTemplate(RequestOrder[AttentionOp], Executable[AttentionOp]):
    """A tiling lists the requests' indices in their new order."""

    def declines(self) -> str | None:
        op = self.op
        if (
            op.operator
            or not has_stock_kernel(op, self.chip)
            or self.chip.vector_cores_per_cube == 1
        ):
            return "the stock kernel for TND does not serve it"
        if op.batch + sum(self._q_lens) // ROW_QUERIES > MAX_DEALT_RUNS:
            return "it has too many queries for the stock kernel's model"
        return None

    @cached_property
    def _splitter(self) -> GroupedTemplate:
        """The splitter's template, which has the op's tensors and its untiled result."""
        return GroupedTemplate(self.op, Target(self.chip, self.config), self.constants)

    @property
    def _dealer(self) -> Dealer:
        return Dealer.of(self.op, self.chip)

    @property
    def _q_lens(self) -> tuple[int, ...]:
        return self.op.query_lengths

    @property
    def _kv_lens(self) -> Integers:
        return np.fromiter(self.op.key_lengths, np.int64, self.op.batch)

    @cached_property
    def path(self) -> Path:
        return self._dealer.path(self._q_lens, max(self.op.key_lengths))

    def dealt(self, tiling: Sequence[int]) -> DealtBatch:
        if (last := self.__dict__.get("_last")) is None or last[0] != tuple(tiling):
            lengths = np.array(self._q_lens)[list(tiling)], self._kv_lens[list(tiling)]
            batch = DealtBatch(self._splitter.shape, self._dealer, self.path, *lengths)
            last = self._last = tuple(tiling), batch
        dealt: DealtBatch = last[1]
        return dealt

    # The baseline and the route

    @property
    def baseline(self) -> Baseline:
        return "vendor"

    @property
    def apply(self) -> Apply:
        return "order"

    @property
    def apply_note(self) -> str:
        if self.path == "cut" or not self.op.page_size:
            return _NOTES["cut" if self.path == "cut" else "unpaged"]
        return _NOTES["order" if self.interchangeable else "fixed"]

    def default_tiling(self) -> Tiling:
        return tuple(range(self.op.batch))

    def quick_tiling(self) -> tuple[Tiling, float]:
        order, saved_us, _ = reorder(self._dealer, self._q_lens, self._kv_lens)
        return tuple(order), saved_us

    # The space

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        requests = self.default_tiling()
        return tuple(Parameter(name, requests) for name in self.labels)

    @property
    def labels(self) -> Mapping[str, tuple[()]]:
        return _positions(self.op.batch)

    def describe(self, tiling: Tiling) -> TilingFields:
        return {ORDER: GIVEN if tiling == self.default_tiling() else _listed(tiling)}

    def spelled_out(self, fields: Mapping[str, int | str]) -> Mapping[str, int | str]:
        batch, text = self.op.batch, str(fields.get(ORDER)).strip()
        if set(fields) != {ORDER}:
            fix = "pin only that, or write `operator: own` to pin the splitter's parameters"
            raise InputError("the stock kernel for TND takes only an `order`", fix, "tiling")
        words = re.findall(r"[^\s,]+", text.strip("[]"))
        requests = list(map(str, range(batch)))
        if text.lower() == GIVEN:
            words = requests
        if sorted(words) != sorted(requests):
            fix = f"list each of 0 to {batch - 1} once, or write `{GIVEN}`"
            raise InputError(f"{text[:40]!r} is no order of {batch} requests", fix, "tiling.order")
        return dict(zip(self.labels, map(int, words), strict=True))

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        misplaced = (np.sort(candidates) != np.arange(self.op.batch)).sum(axis=1)
        yield Check("permutation", misplaced, 0, "the order does not hold each request once")

    def order(self, tiling: Tiling) -> tuple[int, ...]:
        return tiling

    def keys_per_core(self, tiling: Tiling) -> tuple[int, ...]:
        batch = self.dealt(tiling)
        return tuple(map(round, (batch.keys @ batch.rows).tolist()))

    @cached_property
    def interchangeable(self) -> list[Integers]:
        layout = layout_of(self._dealer, self._q_lens, self._kv_lens)
        groups = [seats.positions for seats, _ in layout.groups] if layout else []
        return [each for each in groups if np.ptp(self._kv_lens[each])]

    # Tiling bytes: the order, a word for each position

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._splitter.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._splitter.outputs

    def args_format(self) -> str:
        return plain_args_format(3, 1)

    def tiling_data(self, tiling: Tiling) -> bytes:
        return np.array(tiling, _WORD).tobytes()

    def block_dim(self, tiling: Tiling) -> int:
        return self.chip.cube_cores

    def workspace_bytes(self, tiling: Tiling) -> int:
        return 0  # the stock operator asks for its own

    def tiling_key(self, tiling: Tiling) -> int:
        return _KERNEL_KEY + get_args(Path).index(self.path)

    def faults(self, launch: LaunchRecord) -> list[str]:
        if len(launch.tiling_data) != _WORD.itemsize * self.op.batch:
            return ["the tiling data does not hold a word for each request"]
        if violations := self.violations(order := _decoded(launch)):
            return list(map(str, violations))
        return [] if launch == self.launch(order) else ["the launch is not the stock kernel's"]

    def run_untiled(self, inputs: Sequence[Array]) -> list[Array]:
        return self._splitter.run_untiled(inputs)

    def run_tiled(self, launch: LaunchRecord, inputs: Sequence[Array]) -> list[Array]:
        batch = execution.Batch(self._splitter.shape, inputs)
        return [execution.forward_dealt(batch, self._dealer, _decoded(launch))]

    # Time

    def batch_time_us(self, candidates: Candidates, constants: Constants) -> Floats:
        batches = map(self.dealt, candidates.tolist())
        return np.array([each.closed_form_us([constants])[0] for each in batches])

    def times_under_us(self, tiling: Tiling, constant_sets: Sequence[Constants]) -> list[float]:
        return list(self.dealt(tiling).closed_form_us(constant_sets).tolist())

    def program(self, launch: LaunchRecord, constants: Constants) -> Program:
        return self.dealt(_decoded(launch)).program(constants)

    def bound_us(self) -> float:
        return timing.bound_us(self._splitter.shape)


@lru_cache(maxsize=256)
def _positions(requests: int) -> Mapping[str, tuple[()]]:
    return {f"position_{at}": () for at in range(requests)}


def _listed(tiling: Tiling) -> str:
    return ("%d," * len(tiling) % tuple(tiling))[:-1]  # a third of the time that joining takes


def _decoded(launch: LaunchRecord) -> Tiling:
    return as_tiling(np.frombuffer(launch.tiling_data, _WORD).astype(np.int64))
