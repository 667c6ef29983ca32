"""The regression alarm: whether the newest recording is slower than the last one like it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tilefwk.base.commands import command_line
from tilefwk.cache.key import canonical_json, digest
from tilefwk.report.comparison import Comparison, KernelChange, compare
from tilefwk.report.spending import Spending

_REGRESSION_PERCENT = 1
_RECORDINGS_KEPT = 3  # of a series: the newest two, and one more in case the newest is half a copy
_CONTENTS_KEPT = 10_000
_KERNELS_SHOWN = 10
_MOST_SKEW_SECONDS = 60  # between the first rows of one run's ranks


@dataclass(frozen=True)
class WatchedProfile:
    """Measured times of one run, such as a profile."""

    spending: Spending
    moment: float  # when it was recorded, in seconds since 1970
    series: str = ""  # only those of one series are compared, as with one rank's profiles
    is_moment_own: bool = True  # else it is the moment at which its file was written

    @property
    def contents(self) -> str:
        """A digest that no name of a file, and no change to tilefwk's models, alters."""
        times = [
            [each.rank, each.steps, sorted((key, k.total_us) for key, k in each.kernels.items())]
            for each in self.spending.slices
        ]
        return digest(canonical_json([self.series, self.is_moment_own and self.moment, times]))

    def is_start_of(self, other: "WatchedProfile") -> bool:
        """Whether this was read while `other` was still being written to the same path."""
        is_same_run = not self.is_moment_own or abs(self.moment - other.moment) < _MOST_SKEW_SECONDS
        return is_same_run and _launches(self) < _launches(other)


@dataclass(frozen=True)
class History:
    """What a schedule remembers from run to run."""

    recordings: list[WatchedProfile] = field(default_factory=list)  # the oldest first
    seen: list[str] = field(default_factory=list)  # the contents of all that it has met


def watch(
    present: Sequence[WatchedProfile], last_summary: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the regressions that stand, and the history for the next run's summary.

    `present` holds all recordings that can be read now, new or not, in the order of their writing.
    """
    before = TypeAdapter(History).validate_python(last_summary.get("history") or {})
    seen = dict.fromkeys(before.seen)
    by_path = {each.spending.path: each for each in present}
    by_contents = {each.contents: each for each in reversed(present)}
    kept = []
    for each in before.recordings:
        contents, now = each.contents, by_path.get(each.spending.path)
        if now and now.contents == contents:
            kept.append(each)
        elif moved := by_contents.get(contents):
            kept.append(
                WatchedProfile(moved.spending, each.moment, each.series, each.is_moment_own)
            )
        elif not (now and each.is_start_of(now)) and not _is_undone(each, now, before):
            kept.append(each)
    for each in present:
        if (contents := each.contents) not in seen:
            kept.append(each)
        seen.pop(contents, None)
        seen[contents] = None
    series: dict[str, list[WatchedProfile]] = {}
    for each in sorted(kept, key=lambda each: each.moment):
        series.setdefault(each.series, []).append(each)
    remembered = [each for members in series.values() for each in members[-_RECORDINGS_KEPT:]]
    history = History(remembered, list(seen)[-_CONTENTS_KEPT:])
    found = filter(None, map(_regression, series.values()))
    # The ranks of one run slow down together, so the worst one speaks for all.
    worst = sorted(found, key=lambda each: -max(map(_own_growth_us, each.kernels)))[:1]
    return list(map(_finding, worst)), asdict(history)


def _is_undone(recording: WatchedProfile, now: WatchedProfile | None, history: History) -> bool:
    """Whether its file was put back to what that file, or another, held before."""
    earlier = history.recordings[: history.recordings.index(recording)]
    return now is not None and any(each.contents == now.contents for each in earlier)


def _regression(recordings: Sequence[WatchedProfile]) -> Comparison | None:
    *earlier, newest = (each.spending for each in recordings[-_RECORDINGS_KEPT:])
    comparisons = (compare(old, newest) for old in reversed(earlier))
    alike = next((each for each in comparisons if each.is_same_work), None)
    return alike if alike and alike.grew_by_more_than(_REGRESSION_PERCENT) else None


def _launches(recording: WatchedProfile) -> float:
    return sum(
        kernel.count for each in recording.spending.slices for kernel in each.kernels.values()
    )


def _own_growth_us(kernel: KernelChange) -> float:
    return 0.0 if kernel.part == "communication" else kernel.change_us


def _finding(comparison: Comparison) -> dict[str, Any]:
    grown = sorted(comparison.kernels, key=lambda kernel: -kernel.change_us)[:_KERNELS_SHOWN]
    worst = grown[0]
    old, new = Path(comparison.old).name, Path(comparison.new).name
    percent = comparison.change_percent
    grew = "more time" if percent is None else f"{percent:.1f}% more time"
    is_overwritten = comparison.old == comparison.new
    than = "before" if is_overwritten else old
    than += f" in {comparison.subject}" if comparison.subject else ""
    paths = [comparison.old, comparison.new]
    return {
        "old": comparison.old,
        "new": comparison.new,
        "old_us": comparison.old_us,
        "new_us": comparison.new_us,
        "change_percent": percent,
        "kernel": worst.name,
        "hash": worst.hash,
        "change_us": worst.change_us,
        "grown": [asdict(each) for each in grown if each.change_us > 0],
        "command": None if is_overwritten else command_line("compare", paths),
        "text": f"Regression: {new} takes {grew} than {than}, "
        f"most of all in {worst.name} ({worst.change}).",
    }
