"""Comparing each new profile of a `tune` schedule with the one before it."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from tilefwk.report.comparison import Comparison, compare
from tilefwk.report.spending import Spending

_REGRESSION_PERCENT = 1


def regressions_among(
    profiles: Sequence[Spending], last_summary: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """`profiles` are the new ones, the oldest first. A finding stands until another arrives."""
    if not profiles:
        return list(last_summary.get("regressions", ()))
    if before := last_summary.get("newest_profile"):
        profiles = [Spending.from_json(before), *profiles]
    comparisons = (compare(old, new) for old, new in pairwise(profiles))
    return [_finding(each) for each in comparisons if each.grew_by_more_than(_REGRESSION_PERCENT)]


def _finding(comparison: Comparison) -> dict[str, Any]:
    worst = max(comparison.kernels, key=lambda kernel: kernel.change_us)
    old, new = Path(comparison.old).name, Path(comparison.new).name
    percent = comparison.change_percent
    grew = "more time" if percent is None else f"{percent:.1f}% more time"
    return {
        "old": comparison.old,
        "new": comparison.new,
        "old_us": comparison.old_us,
        "new_us": comparison.new_us,
        "change_percent": percent,
        "kernel": worst.name,
        "hash": worst.hash,
        "change_us": worst.change_us,
        "text": f"Regression: {new} takes {grew} than {'before' if old == new else old}, "
        f"most of all in {worst.name} ({worst.change}).",
    }
