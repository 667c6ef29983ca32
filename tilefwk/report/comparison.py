"""What changed between two profiles or workloads."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tilefwk.cache.key import MEASURED
from tilefwk.report.spending import (
    Part,
    Slice,
    Spending,
    Spent,
    is_measured,
    merged,
    simulated_spending,
    spending_by_op,
    spending_by_row,
)
from tilefwk.serving.targets import Setup
from tilefwk.workload import Workload
from tilefwk.workload.record import WallClock

_SAME_SHARE = 1e-9  # sums in another order, or over more steps, differ by this much
_LEAST_KERNELS_FOR_A_PATTERN = 5
_LEAST_COMMON_SHARE = 0.2  # of the old time, in kernels that still run
_NEAR_THE_WORST = 0.8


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
class SliceChange:
    """The totals of one rank in one kind of step."""

    rank: int
    phase: str
    old_us: float
    new_us: float
    change_percent: float | None


@dataclass(frozen=True)
class Comparison:
    """Its figures are those of the rank and the kind of step that grew most."""

    old: str
    new: str
    timing: str  # of both sides alike
    rank: int
    phase: str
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
    needs_steps: bool  # the sides may hold different numbers of steps, so no total can be judged
    batches_differ: bool  # no size of batch occurs on both sides, so no total can be judged
    is_same_work: bool  # else it looks like another model or batch, or a part of a profile
    slices: tuple[SliceChange, ...] = ()  # all that were compared
    notes: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        """The rank and the kind of step, where there are several."""
        rank = f"rank {self.rank}" * (len({each.rank for each in self.slices}) > 1)
        phase = self.phase * (len({each.phase for each in self.slices}) > 1)
        return " of ".join(filter(None, (phase, rank)))

    def grew_by_more_than(self, percent: float) -> bool:
        """Tell whether any rank did, in any kind of step."""
        return any(
            _difference(each.old_us, each.new_us) > each.old_us * percent / 100
            for each in self.slices
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare_workloads(
    old: Workload, new: Workload, setup: Setup, steps: tuple[int, int] | None = None
) -> Comparison:
    """Compare measured times if both sides have them, else simulated ones."""
    notes: list[str] = []
    if old.profile and new.profile:
        spending = spending_by_row
    elif is_measured(old) and is_measured(new):
        spending = spending_by_op
    else:
        spending = simulated_spending
        notes += dict.fromkeys(_simulation_notes(old, new))
    sides = [spending(each, setup.target_for(each)) for each in (old, new)]
    if not (old.profile and new.profile) and old.profiled_ranks * new.profiled_ranks > 1:
        notes.append("The figures are the mean of the ranks. Compare the profiles to see each one.")
    if steps:
        sides = [_with_steps(side, count) for side, count in zip(sides, steps, strict=True)]
    comparison = compare(*sides)
    return replace(comparison, notes=(*notes, *comparison.notes))


def compare(old: Spending, new: Spending) -> Comparison:
    """Compare each rank with itself, and each step with those of its kind and batch size."""
    old_ranks, new_ranks = _by_rank(old), _by_rank(new)
    notes = []
    pairs = [(old_ranks[rank], slices) for rank, slices in new_ranks.items() if rank in old_ranks]
    if len(old_ranks) != len(new_ranks):
        notes.append(f"The number of ranks differs: {len(old_ranks)}, then {len(new_ranks)}.")
    if unmatched := [slices for rank, slices in new_ranks.items() if rank not in old_ranks]:
        slowest = max(old_ranks.values(), key=lambda slices: _joined(slices).total_us)
        pairs += [(slowest, slices) for slices in unmatched]
    found = [_compared(old, new, *sides) for pair in pairs for sides in _like_with_like(*pair)]
    if any(not each.batches_differ for each in found):
        unlike = {each.phase for each in found if each.batches_differ}
        found = [each for each in found if not each.batches_differ]
    else:
        unlike = set()
        notes.append("No batch size occurs in both inputs, so the totals are of different work.")
    alike = {each.phase for each in found if each.is_same_work}
    if alike:
        unlike |= {each.phase or "other" for each in found if each.phase not in alike}
        found = [each for each in found if each.phase in alike]
    if others := sorted(unlike - {each.phase for each in found}):
        notes.append(f"The {' and '.join(others)} steps are left out: their batches differ.")
    shown = _most_telling(found)
    sizes = {each.batch for each in (*old.slices, *new.slices) if each.phase == shown.phase}
    if len(sizes - {""}) > 1 and not shown.batches_differ:
        notes.append(
            "Only batch sizes that occur in both inputs count, each as often as in the new one."
        )
    if shown.needs_steps:
        notes.append(
            "The rows do not show that the inputs hold as many steps of one kind. Give their "
            "numbers of steps as --steps OLD,NEW."
        )
    slices = (
        SliceChange(each.rank, each.phase, each.old_us, each.new_us, each.change_percent)
        for each in found
    )
    return replace(shown, slices=tuple(slices), notes=tuple(notes))


def _by_rank(spending: Spending) -> dict[int, list[Slice]]:
    ranks: dict[int, list[Slice]] = {}
    for each in spending.slices:
        ranks.setdefault(each.rank, []).append(each)
    return ranks


def _with_steps(spending: Spending, steps: int) -> Spending:
    slices = (replace(_joined(each), steps=steps) for each in _by_rank(spending).values())
    return replace(spending, slices=tuple(slices))


def _joined(slices: Sequence[Slice]) -> Slice:
    kernels = merged(item for each in slices for item in each.kernels.items())
    steps = sum(each.steps for each in slices) if all(each.steps for each in slices) else 0
    return replace(slices[0], kernels=kernels, steps=steps, phase="", batch="")


def _like_with_like(old: Sequence[Slice], new: Sequence[Slice]) -> list[tuple[Slice, Slice]]:
    """Pair one rank's whole steps by their kind. Failing that, pair all its rows."""
    olds, news = ([each for each in side if each.steps] for side in (old, new))
    old_phases, new_phases = ({each.phase: None for each in side} for side in (olds, news))
    if common := [phase for phase in new_phases if phase in old_phases]:
        return [_at_equal_batches(olds, news, phase) for phase in common]
    if olds and news and "" in old_phases | new_phases:
        return [(_joined(olds), _joined(news))]
    if olds and news:  # prefill on one side, and decode on the other
        return [(replace(_joined(old), steps=0), replace(_joined(new), steps=0))]
    return [(_joined(old), _joined(new))]


def _at_equal_batches(
    old: Sequence[Slice], new: Sequence[Slice], phase: str
) -> tuple[Slice, Slice]:
    """Join each side's steps of one kind, with the same share for each batch size on both.

    Where they have no size in common, each side is joined whole, and its `batch` says so.
    """
    olds, news = ({each.batch: each for each in side if each.phase == phase} for side in (old, new))

    def joined(slices: Iterable[Slice], batch: str = "") -> Slice:
        return replace(_joined(list(slices)), phase=phase, batch=batch)

    if not (common := [batch for batch in news if batch in olds]):
        return joined(olds.values(), min(olds)), joined(news.values(), min(news))
    old_steps, new_steps = (sum(side[batch].steps for batch in common) for side in (olds, news))

    def in_new_mix(each: Slice) -> Slice:
        excess = each.steps * new_steps / (news[each.batch].steps * old_steps)
        return each if excess == 1 else each.divided_by(excess)

    return joined(in_new_mix(olds[at]) for at in common), joined(news[at] for at in common)


def _most_telling(found: Sequence[Comparison]) -> Comparison:
    """Return the cause among those that grew most: the other ranks grow by waiting for it."""

    def growth(each: Comparison) -> float:
        return each.change_us / (each.old_us or 1e-9)

    def own_growth(each: Comparison) -> float:
        own_us = sum(k.change_us for k in each.kernels if k.part != "communication")
        return own_us / (each.old_us or 1e-9)

    most = max(map(growth, found))
    worst = [each for each in found if growth(each) >= min(most, _NEAR_THE_WORST * most)]
    return max(worst, key=own_growth)


def _compared(old_side: Spending, new_side: Spending, old: Slice, new: Slice) -> Comparison:
    has_steps = bool(old.steps and new.steps)
    if is_per_step := has_steps and old.steps != new.steps:
        old, new = old.divided_by(old.steps), new.divided_by(new.steps)
    kernels = [
        _change_of(old.kernels.get(key), new.kernels.get(key)) for key in old.kernels | new.kernels
    ]
    common = [each for each in kernels if each.old_count and each.new_count]
    recounted = [each for each in common if _difference(each.old_count, each.new_count)]
    launches = [sum(each.count for each in side.kernels.values()) for side in (old, new)]
    counts_differ = 2 * len(recounted) >= len(common) if common else launches[0] != launches[1]
    needs_steps = counts_differ and not has_steps and old_side.timing == MEASURED
    common_us = sum(each.total_us for key, each in old.kernels.items() if key in new.kernels)
    is_common = common_us >= _LEAST_COMMON_SHARE * old.total_us
    # Where most of many kernels run another number of times a step, the model or the mix changed.
    is_recounted = counts_differ and len(recounted) >= _LEAST_KERNELS_FOR_A_PATTERN
    batches_differ = bool(old.batch and new.batch) and old.batch != new.batch
    change_us = _difference(old.total_us, new.total_us)
    return Comparison(
        old=old_side.path,
        new=new_side.path,
        timing=old_side.timing,
        rank=new.rank,
        phase=new.phase,
        old_steps=old.steps or None,
        new_steps=new.steps or None,
        is_per_step=is_per_step,
        old_us=old.total_us,
        new_us=new.total_us,
        change_us=change_us,
        change_percent=100 * change_us / old.total_us if old.total_us else None,
        old_wall_clock=old.wall_clock,
        new_wall_clock=new.wall_clock,
        kernels=tuple(sorted(kernels, key=lambda each: -abs(each.change_us))),
        needs_steps=needs_steps,
        batches_differ=batches_differ,
        is_same_work=is_common and not (needs_steps or is_recounted or batches_differ),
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
