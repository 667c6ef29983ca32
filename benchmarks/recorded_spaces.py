"""The budgeted search beside Kernel Tuner's strategies, on exhaustively measured GPU kernels.

The spaces come from the AutoTuningAssociation's benchmark hub (MIT licence), in the reference
folder beside the checkout. A file has a row per legal configuration and an `ms_<GPU>` column per
device; an empty cell is a failed run.

On other files: python -m benchmarks.recorded_spaces [FILE.csv...]
"""

import csv
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from benchmarks.comparing import REFERENCE, Row, kernel_tuner_adapter, print_table
from tilefwk.search.discrete import Point, minimize

SPACES = REFERENCE / "data" / "spaces"
EVALUATIONS = 100
SEEDS = range(20)
PEERS = ("simulated_annealing", "genetic_algorithm", "bayes_opt")


@dataclass(frozen=True)
class RecordedSpace:
    name: str
    values: dict[str, list[int]]
    times_ms: dict[tuple[int, ...], float | None]

    def is_legal(self, point: Point) -> bool:
        return tuple(point[name] for name in self.values) in self.times_ms

    def cost(self, point: Point) -> float | None:
        return self.times_ms[tuple(point[name] for name in self.values)]

    @property
    def optimum_ms(self) -> float:
        return min(time for time in self.times_ms.values() if time is not None)


def read_spaces(path: Path) -> Iterator[RecordedSpace]:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = [column for column in rows[0] if not column.startswith("ms_")]
    values = {name: sorted({int(row[name]) for row in rows}) for name in names}
    points = [tuple(int(row[name]) for name in names) for row in rows]
    for device in (column for column in rows[0] if column not in names):
        times = [float(row[device]) if row[device] else None for row in rows]
        name = f"{path.stem} on {device.removeprefix('ms_')}"
        yield RecordedSpace(name, values, dict(zip(points, times, strict=True)))


def our_ratios(
    space: RecordedSpace, seeds: Sequence[int], sampler: str | None = None
) -> list[float]:
    """Best found over the optimum, for each seed."""
    results = (
        minimize(
            space.values,
            space.cost,
            constraints=[space.is_legal],
            evaluations=EVALUATIONS,
            seed=seed,
            sampler=sampler,
        )
        for seed in seeds
    )
    return [result.cost / space.optimum_ms for result in results]


def peer_ratios(space: RecordedSpace, strategy: str, seeds: Sequence[int]) -> list[float]:
    adapter = kernel_tuner_adapter()
    peer_space = adapter["make_space"](space.values, space.is_legal)
    if peer_space.size != len(space.times_ms):
        raise RuntimeError(f"Kernel Tuner sees another space than {space.name}")
    with warnings.catch_warnings(action="ignore"):
        traces = [
            adapter["search"](peer_space, space.cost, strategy, EVALUATIONS, seed, seconds=3600)
            for seed in seeds
        ]
    found = (min(row["time"] for row in trace if "time" in row) for trace in traces)
    return [time / space.optimum_ms for time in found]


def spaces_in(folder: Path = SPACES) -> list[RecordedSpace]:
    if not (files := sorted(folder.glob("*.csv"))):
        raise FileNotFoundError(f"no recorded spaces in {folder}")
    return [space for path in files for space in read_spaces(path)]


def validation() -> Iterator[Row]:
    """These check the sampler. Do not develop it on them."""
    spaces = spaces_in(SPACES / "validation")
    means = [geometric_mean(our_ratios(space, SEEDS)) for space in spaces]
    each = ", ".join(f"{space.name} {mean:.3f}" for space, mean in zip(spaces, means, strict=True))
    what, figure = (
        "Budgeted search: best found / optimum on validation spaces",
        geometric_mean(means),
    )
    yield Row(what, f"{figure:.3f}: {each}", figure, at_most=1.015)


def run(files: Sequence[Path] = ()) -> Iterator[Row]:
    spaces = [space for path in files for space in read_spaces(path)] or spaces_in()
    ours = geometric_mean(ratio for space in spaces for ratio in our_ratios(space, SEEDS))
    for strategy in PEERS:
        theirs = geometric_mean(
            ratio for space in spaces for ratio in peer_ratios(space, strategy, SEEDS)
        )
        what = f"Budgeted search: best found over optimum, ours / Kernel Tuner's `{strategy}`"
        yield Row(what, f"{ours:.3f} / {theirs:.3f}", ours / theirs, at_most=1)


if __name__ == "__main__":
    print_table(run([Path(name) for name in sys.argv[1:]]))
