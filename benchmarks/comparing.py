"""What all benchmarks share: timing two things in turn, and the table of results."""

import runpy
import time
from collections.abc import Callable, Iterable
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

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:g}"
        return "" if self.at_least is None else f"at least {self.at_least:g}"

    @property
    def is_missed(self) -> bool:
        is_over = self.at_most is not None and self.figure > self.at_most
        return is_over or (self.at_least is not None and self.figure < self.at_least)


def ratio(what: str, seconds: float, beside_seconds: float, **target: float | None) -> Row:
    measured = f"{duration(seconds)} / {duration(beside_seconds)}"
    return Row(what, measured, seconds / beside_seconds, **target)


def duration(seconds: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
    unit, size = next((each for each in units if seconds >= each[1]), units[-1])
    return f"{seconds / size:.3g} {unit}"


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of all threads, so that work handed to a background thread counts too."""
    started = time.process_time()
    work()
    return time.process_time() - started


def in_turn(*measures: Callable[[], float], rounds: int) -> list[float]:
    """The median of each. They take turns, so that a change of load meets them all."""
    taken = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(column) for column in zip(*taken, strict=True)]


def kernel_tuner_adapter() -> dict[str, Any]:
    return runpy.run_path(str(REFERENCE / "tools" / "kt_peer.py"))


def print_table(rows: Iterable[Row]) -> int:
    """Markdown, a row as soon as it is measured. Gives the count of missed targets."""
    print("| What | Measured | Figure | Target |\n|---|---|---|---|", flush=True)
    missed = 0
    for row in rows:
        missed += row.is_missed
        target = row.target + ": **missed**" * row.is_missed
        figure = f"{row.figure:.{2 if row.figure < 100 else 0}f}"
        print(f"| {row.what} | {row.measured} | {figure} | {target} |", flush=True)
    return missed
