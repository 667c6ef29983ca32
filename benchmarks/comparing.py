"""What all benchmarks share: timing two things in turn, and the table of results."""

import runpy
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

REFERENCE = Path(__file__).resolve().parents[2] / "shared"
SOC = "910B4"


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    figure: float
    at_most: float | None = None
    at_least: float | None = None
    figures: Sequence[float] = ()  # of each round, where there were several

    @property
    def spread(self) -> str:
        if len(self.figures) < 2:
            return "one run"
        least, most = figure_text(min(self.figures)), figure_text(max(self.figures))
        return f"{least} to {most} in {len(self.figures)} rounds"

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:g}"
        return "" if self.at_least is None else f"at least {self.at_least:g}"

    @property
    def is_missed(self) -> bool:
        is_over = self.at_most is not None and self.figure > self.at_most
        return is_over or (self.at_least is not None and self.figure < self.at_least)


class Median(float):
    """The median of some rounds, which it keeps so that a ratio can state its spread."""

    rounds: Sequence[float]

    def __new__(cls, rounds: Sequence[float]) -> "Median":
        middle = super().__new__(cls, median(rounds))
        middle.rounds = rounds
        return middle


def ratio(what: str, seconds: float, beside_seconds: float, **target: float | None) -> Row:
    measured = f"{duration(seconds)} / {duration(beside_seconds)}"
    figures = []
    if isinstance(seconds, Median) and isinstance(beside_seconds, Median):
        figures = [a / b for a, b in zip(seconds.rounds, beside_seconds.rounds, strict=True)]
    return Row(what, measured, seconds / beside_seconds, **target, figures=figures)


def figure_text(figure: float) -> str:
    return f"{figure:.{2 if figure < 100 else 0}f}"


def duration(seconds: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
    unit, size = next((each for each in units if seconds >= each[1]), units[-1])
    return f"{seconds / size:.3g} {unit}"


def cpu_seconds(work: Callable[[], object]) -> float:
    """Time the work in all threads, so that what a background thread takes over counts too."""
    started = time.process_time()
    work()
    return time.process_time() - started


def in_turn(*measures: Callable[[], float], rounds: int) -> list[Median]:
    """Return the median of each. They take turns, so that a change of load meets them all."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [Median(column) for column in zip(*taken, strict=True)]


def kernel_tuner_adapter() -> dict[str, Any]:
    return runpy.run_path(str(REFERENCE / "tools" / "kt_peer.py"))


def print_table(rows: Iterable[Row]) -> int:
    """Print each row in Markdown as soon as it is measured, and count the missed targets."""
    print("| What | Measured | Figure | Spread | Target |\n|---|---|---|---|---|", flush=True)
    missed = 0
    for row in rows:
        missed += row.is_missed
        target = row.target + ": **missed**" * row.is_missed
        cells = row.what, row.measured, figure_text(row.figure), row.spread, target
        print(f"| {' | '.join(cells)} |", flush=True)
    return missed
