"""What changed between two profiles or workloads."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tilefwk.report.spending import (
    Part,
    Spending,
    Spent,
    is_measured,
    simulated_spending,
    spending_by_op,
    spending_by_row,
)
from tilefwk.serving.targets import Setup
from tilefwk.workload import Workload
from tilefwk.workload.record import WallClock

_SAME_SHARE = 1e-9  # sums in another order, or over more steps, differ by this much
_LEAST_KERNELS_FOR_A_PATTERN = 5
_PATTERN_SHARE = 0.8


@dataclass(frozen=True)
class KernelChange:
    name: str
    part: Part
    hash: str | None
    old_us: float | None  # of one launch; None where there was none
    new_us: float | None
    old_count: float
    new_count: float
    change_us: float  # over all launches: the sum of the next two
    speed_change_us: float  # from launches that take another time
    count_change_us: float  # from another number of launches
    change: str  # the larger cause, in words


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    timing: str  # of both sides alike
    old_steps: int | None
    new_steps: int | None
    is_per_step: bool  # every time and count is then of one step
    old_us: float
    new_us: float
    change_us: float
    change_percent: float | None  # None where the old total is 0
    old_wall_clock: WallClock | None
    new_wall_clock: WallClock | None
    kernels: tuple[KernelChange, ...]  # the largest change first, in either direction
    notes: tuple[str, ...]

    def grew_by_more_than(self, percent: float) -> bool:
        return self.change_us > self.old_us * percent / 100

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare_workloads(
    old: Workload, new: Workload, setup: Setup, steps: tuple[int, int] | None = None
) -> Comparison:
    """Measured times if both sides have them, else simulated ones on both sides."""
    notes: list[str] = []
    if old.profile and new.profile:
        spending = spending_by_row
    elif is_measured(old) and is_measured(new):
        spending = spending_by_op
    else:
        spending = simulated_spending
        notes += dict.fromkeys(_simulation_notes(old, new))
    sides = [spending(each, setup.target_for(each)) for each in (old, new)]
    if steps:
        sides = [replace(side, steps=count) for side, count in zip(sides, steps, strict=True)]
    comparison = compare(*sides)
    return replace(comparison, notes=(*notes, *comparison.notes))


def compare(old: Spending, new: Spending) -> Comparison:
    is_per_step = bool(old.steps and new.steps and old.steps != new.steps)
    if is_per_step:
        old, new = old.of_one_step(), new.of_one_step()
    kernels = [
        _change_of(old.kernels.get(key), new.kernels.get(key)) for key in old.kernels | new.kernels
    ]
    change_us = _difference(old.total_us, new.total_us)
    return Comparison(
        old.path,
        new.path,
        old.timing,
        old.steps,
        new.steps,
        is_per_step,
        old.total_us,
        new.total_us,
        change_us,
        100 * change_us / old.total_us if old.total_us else None,
        old.wall_clock,
        new.wall_clock,
        tuple(sorted(kernels, key=lambda each: -abs(each.change_us))),
        () if old.steps and new.steps else tuple(_unnamed_steps(kernels)),
    )


def _change_of(old: Spent | None, new: Spent | None) -> KernelChange:
    either = new or old
    assert either
    old_us, new_us = (each.total_us / each.count if each else None for each in (old, new))
    old_count, new_count = (each.count if each else 0 for each in (old, new))
    if old_us is None or new_us is None:
        speed_us, count_us = 0.0, either.total_us if new else -either.total_us
        change = "new" if new else "gone"
    else:
        speed_us = new_count * _difference(old_us, new_us)
        count_us = old_us * _difference(old_count, new_count)
        if abs(count_us) > abs(speed_us):
            change = "more often" if count_us > 0 else "less often"
        else:
            change = "same" if speed_us == 0 else "slower" if speed_us > 0 else "faster"
    return KernelChange(
        *(either.name, either.part, either.hash, old_us, new_us, old_count, new_count),
        *(speed_us + count_us, speed_us, count_us, change),
    )


def _difference(old: float, new: float) -> float:
    return 0.0 if math.isclose(old, new, rel_tol=_SAME_SHARE) else new - old


def _simulation_notes(old: Workload, new: Workload) -> Iterator[str]:
    if measured := [each.path for each in (old, new) if is_measured(each)]:
        yield f"Only {measured[0]} has measured times, so both sides are simulated."
    if old.chip.name != new.chip.name:
        yield f"The chips differ: {old.chip.name}, then {new.chip.name}. --soc gives both one."
    for each in (old, new):
        left_out = [op.label for op in each.ops if not op.has_model]
        left_out += [row.op for row in each.skipped]
        if names := list(dict.fromkeys(left_out)):
            more = f" and {len(names) - 3} more" if names[3:] else ""
            yield f"{each.path}: nothing simulates {', '.join(names[:3])}{more}; they are left out."


def _unnamed_steps(kernels: list[KernelChange]) -> Iterator[str]:
    """A model with more layers looks the same, so this is said and not assumed."""
    ratios = Counter(k.new_count / k.old_count for k in kernels if k.old_count and k.new_count)
    for ratio, count in ratios.most_common(1):
        least = max(_LEAST_KERNELS_FOR_A_PATTERN, _PATTERN_SHARE * ratios.total())
        if ratio != 1 and count >= least:
            yield (
                f"Most kernels run {ratio:.3g} times as often. If the inputs hold different "
                "numbers of steps, give them as --steps OLD,NEW."
            )
