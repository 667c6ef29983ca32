"""The published timings as observations. Each module here has `observations(reference_folder)`."""

import csv
from pathlib import Path
from typing import Any

from tilefwk.calibrate.fitting import Observation
from tilefwk.hardware import find_chip
from tilefwk.ops.pinning import pinned_tiling
from tilefwk.ops.registry import parse_op, template_for
from tilefwk.ops.target import Target

CHIPS = {"910B-24c": "910B2", "950PR": "950PR_9579"}  # the tables' names that are not a part's


def table(reference: Path, name: str) -> list[dict[str, str]]:
    with (reference / f"data/timings/timings_{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def observe(fields: dict[str, Any], soc: str, measured_us: float, **labels: Any) -> Observation:
    """An op at its pinned tiling, else its default one. `labels` go to the Observation."""
    op = parse_op(fields)
    template = template_for(op, Target(find_chip(CHIPS.get(soc, soc))))
    tiling = pinned_tiling(template, op.tiling) if op.tiling else template.default_tiling()
    return Observation(template, tiling, measured_us, **labels)
