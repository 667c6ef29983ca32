"""Sizes for a kernel's blocks: the largest that fits, and configs for blocks that are left open."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import triton

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.integrations.triton.backend import backend_of
from tilefwk.integrations.triton.compiler import CompilerVerdict, check_triton, compiler_version
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.launch import TritonLaunch
from tilefwk.integrations.triton.source import constexpr_names, default_values, heuristics_of
from tilefwk.kinds.triton import INTERPRETER

# Head counts and widths set shapes too, so only the name tells a block of a plain launch.
_BLOCK_NAME = re.compile(r"(?i:block|tile|blk|chunk)|^B[A-Z]$")
_MOST_COMPILATIONS = 7
_CLOSE_ENOUGH = 1.25  # a search ends when a size that fails is this near to one that fits
_LEAST_GROWTH = 1.125  # that is worth a compilation or a config
_MARGIN = 0.99  # another release of the compiler may need a few more bytes
_OVERFLOWING_ELEMENTS = 2**18  # more than any chip's buffer has bytes
_LIKELY_ELEMENTS = 2**13  # the largest tile that is tried where no compiler can be asked
_HALVINGS = 3
_GENERATING_HINTS = ("enable_ascend_autotune", "auto_gen_config")
_OTHER_HINTS = ("low_dim_axes", "reduction_axes", "tunable_parameter")  # lists, but not of values


@dataclass(frozen=True)
class BlockAdvice:
    block: str
    size: int
    compilations: int
    caution: str  # what else has to change with it


def advise(
    request: Mapping[str, Any], verdict: CompilerVerdict, chip: Chip, timeout: float
) -> BlockAdvice | None:
    """Finds the largest size that fits for one block of a launch that does not."""
    flow, constants, asked = dataflow_of(request["kernel"]), request["constants"], []

    def verdict_at(block: str, size: int) -> CompilerVerdict:
        asked.append(size)
        changed = {**request, "constants": constants | {block: size}}
        return check_triton(soc=chip, timeout=timeout, **changed)

    sizes = {name: each for name, each in constants.items() if type(each) is int and each > 1}
    blocks = [name for name in sorted(flow.shapes & sizes.keys()) if _BLOCK_NAME.search(name)]
    blocks.sort(key=lambda name: (name in flow.covers, name not in flow.loop_steps, -sizes[name]))
    for block in blocks[:2]:
        if size := largest_fit(partial(verdict_at, block), sizes[block], verdict):
            caution = "change the grid, and what the host derives from it, to match"
            if block in flow.covers:
                caution = "it must span a row, so a wider row needs a loop"
            elif block in flow.loop_steps:
                caution = "change what the host derives from it to match"
            return BlockAdvice(block, size, len(asked), caution)
    return None


def largest_fit(
    verdict_at: Callable[[int], CompilerVerdict], size: int, verdict: CompilerVerdict
) -> int:
    """Returns the largest size that passes, given the verdict on one that does not; or 0.

    An overflow's figure scales with the size, but is that of single buffers. A fit that has lost
    its double buffers gives no figure, and needs at most twice as much. Plain kernels need all
    of that, so the search starts just above half the size.
    """
    fits, floor, fails, overflows, is_jump = 0, math.inf, size, [(0, 0)], False
    for _ in range(_MOST_COMPILATIONS):
        if verdict.passes:
            fits, guess = size, math.sqrt(size * fails)
            if is_jump:
                break
        elif fits or not (verdict.required_bytes and verdict.available_bytes):
            fails, floor = size, size / 2 if size <= floor else floor
            guess = floor * _LEAST_GROWTH if fails > floor * _CLOSE_ENOUGH else floor
            guess = math.sqrt(fits * fails) or guess
        else:
            (last, last_bytes), fails = overflows[-1], size
            overflows.append((size, verdict.required_bytes))
            slope = (verdict.required_bytes - last_bytes) / (size - last)
            if slope <= 0:  # something else overflows
                break
            guess = size - (verdict.required_bytes - verdict.available_bytes) / slope
            guess *= _MARGIN if guess > 1024 else 1
        is_jump = verdict.verdict == "overflow" and not fits
        size = max(fits + 1, int(guess) if guess < 32 else int(guess) // 16 * 16)
        if size >= fails or fails <= fits * _CLOSE_ENOUGH or (size > 32 and size % 16):
            break
        verdict = verdict_at(size)
    return fits


def configs_under_hints(tuner: Any, launch: TritonLaunch) -> list[Any]:
    """Returns the user's configs and generated ones, each with every value that a hint lists."""
    hints = tuner.hints
    listed = {name: each for name, each in hints.items() if isinstance(each, list | tuple)}
    listed = {name: each for name, each in listed.items() if name not in _OTHER_HINTS}
    variants = [dict(zip(listed, each, strict=True)) for each in product(*listed.values())]
    configs = list(tuner.users_configs)
    if not configs or any(map(hints.get, _GENERATING_HINTS)):
        configs += map(triton.Config, _OpenBlocks(tuner, launch, variants[0]).candidates())
    return [_with_values(config, values) for config in configs for values in variants]


def _with_values(config: Any, values: Mapping[str, Any]) -> Any:
    changed = copy(config)
    changed.kwargs = config.kwargs | {name: v for name, v in values.items() if name != "num_stages"}
    changed.num_stages = values.get("num_stages", config.num_stages)
    return changed


class _OpenBlocks:
    """The constexprs that a launch leaves out. All follow one size, as far as their axes allow."""

    def __init__(self, tuner: Any, launch: TritonLaunch, hinted: Mapping[str, Any]) -> None:
        kernel, self._launch, self._hinted = launch.kernel, launch, hinted
        self._flow, backend = dataflow_of(kernel), backend_of(kernel, tuner.chip)
        given = {*launch.arguments, *default_values(kernel), *dict(heuristics_of(kernel)), *hinted}
        self._names = [name for name in constexpr_names(kernel) if name not in given]
        is_ascend = (
            backend.device.startswith(("npu", INTERPRETER)) and backend.chip.name != INTERPRETER
        )
        self._chip = backend.chip if is_ascend and compiler_version() else None
        # The sizes of one bucket get the same configs, so that they share a winner.
        self._sizes: dict[str, int] = {
            name: bucketed if type(bucketed := tuner.buckets.get(name, int)(each)) is int else each
            for name, each in launch.arguments.items()
            if type(each) is int and each > 0
        }
        self._key_sizes = [each for name, each in self._sizes.items() if name in tuner.keys]
        for name in set(self._names) - self._flow.shapes - self._flow.in_arithmetic:
            problem = f"{name} is no block of {tuner.base_fn.__name__}, so no value can be made up"
            raise InputError(problem, "pass it at the launch, or list its values in `hints`")

    def candidates(self) -> Iterator[dict[str, Any]]:
        """Yields the limit, the powers of two below it, and one share of the axis for each core."""
        tiles = [name for name in self._names if name in self._flow.shapes - self._flow.covers]
        most = 2 ** (int(math.log2(_LIKELY_ELEMENTS)) // max(1, len(tiles)))
        most = min(most, max((self._bounds(name)[1] for name in tiles), default=1))
        if not (self._chip and tiles):
            yield from (self._values(most >> step) for step in range(_HALVINGS + 2))
            return
        limit = self._limit(tiles, {})
        power, axis = 1 << max(0, limit.bit_length() - 1), self._axis(tiles[0])
        sizes = [power >> step for step in range(_HALVINGS)]
        # Only a mask allows a block that does not divide its axis.
        is_free = len(tiles) == 1 and axis is not None
        if axis and is_free:
            share = -(-axis // (32 * self._chip.vector_cores)) * 32
            sizes += [limit, min(limit, share)]
        yield from map(self._values, sizes)
        if is_free and limit < self._bounds(tiles[0])[1] and "multibuffer" not in self._hinted:
            single = {"multibuffer": False}
            if (size := self._limit(tiles, single)) > _LEAST_GROWTH * limit:
                yield self._values(size) | single

    def _limit(self, tiles: Sequence[str], options: Mapping[str, Any]) -> int:
        def verdict_at(size: int) -> CompilerVerdict:
            config = triton.Config(self._values(size) | dict(options))
            request = self._launch.specialised(_with_values(config, self._hinted))
            return check_triton(soc=self._chip, **request)  # type: ignore[arg-type]

        size = 2 ** (int(math.log2(_OVERFLOWING_ELEMENTS)) // len(tiles))
        size = min(size, max(self._bounds(name)[1] for name in tiles))
        if len(tiles) == 1 and self._axis(tiles[0]):
            verdict = verdict_at(size)
            return size if verdict.passes else largest_fit(verdict_at, size, verdict)
        while size > 1 and not verdict_at(size).passes:
            size //= 2
        return size

    def _values(self, size: int) -> dict[str, Any]:
        bounds = {name: self._bounds(name) for name in self._names}
        return {name: max(least, min(size, most)) for name, (least, most) in bounds.items()}

    def _axis(self, name: str) -> int | None:
        sizes = (self._sizes[each] for each in self._flow.axes[name] & self._sizes.keys())
        return max(sizes, default=None)

    def _bounds(self, name: str) -> tuple[int, int]:
        """Returns the least and the most that a block may be."""
        flow, grid = self._flow, self._launch.kwargs["grid"]
        if (axis := self._axis(name)) is None:
            # Without a mask it must divide its axis, which is one of the key's sizes.
            common = math.gcd(*self._key_sizes) or 1
            return (common & -common if name in flow.covers else 1), common & -common
        least, most = 1, triton.next_power_of_2(axis)
        if name in flow.covers:
            least = most
        elif name in flow.grid_steps - flow.loop_steps and isinstance(grid, tuple | list):
            least = triton.next_power_of_2(-(-axis // max(1, min(grid))))  # the grid cannot grow
        return least, most
