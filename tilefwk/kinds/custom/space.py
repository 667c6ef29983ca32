"""The tilings of a custom op on one chip. A tiling holds the index of each parameter's value."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np

from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.custom.record import CHIP_FIGURES, CustomOp, Rule
from tilefwk.space import Candidates, Check, Parameter, Space, Tiling, as_tiling

_NEAR_POINTS = 5_000  # tried around a point for a legal one, and then as many from anywhere
_UNBOUNDED_BYTES = 2**62
_UNTRUE = "does not hold"


class CustomSpace(Space):
    def __init__(self, op: CustomOp, chip: Chip) -> None:
        self.rule_names = (*op.constraints, *op.buffers)
        self._op = op
        self._given = op.shape | {name: getattr(chip, name) for name in CHIP_FIGURES}

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        named = self._op.parameters.items()
        return tuple(Parameter(name, tuple(range(len(each))), each) for name, each in named)

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        lengths = [len(parameter.values) for parameter in self.parameters]
        outside = ((candidates < 0) | (candidates >= lengths)).sum(axis=1)
        yield Check("parameters", outside, 0, "a value is not among those listed")
        rows = candidates.clip(0, np.subtract(lengths, 1))
        each_row = [self.checks_of(self.describe(as_tiling(row))) for row in rows]
        for same in zip(*each_row, strict=True):  # the message is the first candidate's
            used, lead = np.array([check.used for check in same], np.int64), same[0]
            yield Check(lead.name, used, lead.limit, lead.message, lead.is_buffer)

    def checks_of(self, point: Mapping[str, Any]) -> Iterator[Check]:
        """Yield the checks of one point, given by its values.

        A callable that is not at hand is passed over.
        """
        values = self._given | dict(point)
        return (self._check(name, values) for name in self.rule_names)

    def holds(self, name: str, point: Mapping[str, Any]) -> bool:
        check = self._check(name, self._given | dict(point))
        return bool(check.used <= check.limit)

    def legal_near(self, fixed: Mapping[str, int], start: Tiling) -> Iterator[Tiling]:
        """Legal tilings that keep the fixed parameters, those nearest to `start` first."""
        return (each for each in self._around(fixed, start) if not self._broken(each))

    def empty_error(self, start: Tiling) -> InputError:
        """What rules the points out, and which of them comes closest."""
        broken = {each: self._broken(each) for each in self._around({}, start)}
        counts = Counter(check.name for checks in broken.values() for check in checks)
        closest = min(broken, key=lambda each: (len(broken[each]), _overflow(broken[each])))
        rejections = ", ".join(f"{name}: {count}" for name, count in counts.most_common())
        reasons = ", ".join(map(str, self.violations(closest)))
        return InputError(
            f"none of {len(broken):,} tilings is legal (rejections by constraint: {rejections})",
            f"the closest miss is {self.describe(closest)}: {reasons}",
        )

    def _check(self, name: str, values: Mapping[str, Any]) -> Check:
        if rule := self._op.constraints.get(name):
            return Check(name, int(bool(rule.function and not rule.value(values))), 0, _UNTRUE)
        rules = self._op.buffers[name].items()
        parts = {part: _bytes(rule, values) for part, rule in rules if rule.function}
        message = "needs {used:,} bytes of the chip's {limit:,}"
        if len(parts) > 1:
            shown = ", ".join(f"{part} {size:,}" for part, size in parts.items())
            message += f" ({shown.replace('{', '{{').replace('}', '}}')})"
        used = min(sum(parts.values()), _UNBOUNDED_BYTES)
        return Check(name, used, self._given[f"{name}_bytes"], message, is_buffer=True)

    def _broken(self, tiling: Tiling) -> list[Check]:
        return [each for each in self.checks_of(self.describe(tiling)) if each.used > each.limit]

    def _around(self, fixed: Mapping[str, int], start: Tiling) -> Iterator[Tiling]:
        axes = [(fixed[p.name],) if p.name in fixed else p.values for p in self.parameters]
        start = tuple(fixed.get(p.name, at) for p, at in zip(self.parameters, start, strict=True))
        far = _NEAR_POINTS if math.prod(map(len, axes)) > _NEAR_POINTS else 0
        draw = random.Random(0).choice
        anywhere = (tuple(map(draw, axes)) for _ in range(far))
        return chain(islice(_outwards(axes, start), _NEAR_POINTS), anywhere)


def _outwards(axes: Sequence[Sequence[int]], start: Tiling) -> Iterator[Tiling]:
    """Every point of a grid of consecutive indices, by the number of steps from `start`."""
    waiting, seen = [(0, start)], {start}
    while waiting:
        steps, point = heapq.heappop(waiting)
        yield point
        for column, axis in enumerate(axes):
            for index in (point[column] - 1, point[column] + 1):
                near = (*point[:column], index, *point[column + 1 :])
                if axis[0] <= index <= axis[-1] and near not in seen:
                    seen.add(near)
                    heapq.heappush(waiting, (steps + 1, near))


def _bytes(rule: Rule, values: Mapping[str, Any]) -> int:
    size = rule.value(values)
    if size is None:
        return _UNBOUNDED_BYTES
    if not isinstance(size, Real) or isinstance(size, bool) or not float(size) >= 0:
        raise InputError(f"{rule.text!r} gives {size!r}", "it must give bytes", "buffers")
    return math.ceil(min(float(size), _UNBOUNDED_BYTES))


def _overflow(checks: Sequence[Check]) -> int:
    return sum(int(check.used - check.limit) for check in checks)
