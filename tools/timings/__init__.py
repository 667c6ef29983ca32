"""The published timings as rows to fit. Each module here has `observations(reference_folder)`."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tilefwk.base.hardware import Chip, find_chip
from tilefwk.kinds.registry import kind_named, parse_op
from tilefwk.kinds.target import Target
from tilefwk.sim.constants import Calibration, Constants
from tilefwk.tuning.calibrate import fitting
from tilefwk.tuning.calibrate.fitting import Observation

REFERENCE = Path(__file__).parents[3] / "shared"
# The most rows of a group in a fit, so that the dense grids do not drown the other sources.
MOST_ROWS = {"vector": 200, "matmul": 120, "attention": 120, "fixed": 400}
# As their counters show.
PROFILE_CHIPS = {"p01": "910B4,clock_mhz=1650", "p02": "910B1", "p11": "A3"}
_PARTS = {"910B-24c": "910B2", "950PR": "950PR_9579"}  # the tables' names that are not a part's


def by_architecture(kind: str, reference: Path) -> Iterator[tuple[int, list[Observation]]]:
    everything = import_module(f"timings.{kind}").observations(reference)
    for npu_arch in kind_named(kind).model.declared:
        if rows := [each for each in everything if each.template.chip.npu_arch == npu_arch]:
            yield npu_arch, rows


def fit(observations: Sequence[Observation]) -> Constants:
    """The shipped fit, for rows of one kind and architecture."""
    template = observations[0].template
    declared = kind_named(template.op.kind).model.declared[template.chip.npu_arch]
    return fitting.fit(fitting.thinned(observations, MOST_ROWS[template.op.kind]), declared)


def table(reference: Path, name: str, folder: str = "timings") -> list[dict[str, str]]:
    with (reference / f"data/{folder}/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def profile(reference: Path, name: str) -> Path:
    (path,) = (reference / "data/profiles").glob(f"{name}_*.csv")
    return path


def chip_named(soc: str) -> Chip:
    return find_chip(_PARTS.get(soc, soc))


def observe(fields: dict[str, Any], soc: str, measured_us: float, **labels: Any) -> Observation:
    """`labels` replace the Observation's own."""
    op = parse_op(fields)
    return replace(fitting.observe(op, _unfitted(op.kind, soc), measured_us), **labels)


@cache
def _unfitted(kind: str, soc: str) -> Target:
    """With the physical constants, so that no fit depends on the one before it."""
    chip = chip_named(soc)
    physical = {each.name: each.physical for each in kind_named(kind).model.declared[chip.npu_arch]}
    return Target(chip, calibration=Calibration("physical", chip.npu_arch, {kind: physical}))
