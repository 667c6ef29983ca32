"""What the store knows of a kernel at other shapes, on the same chip and toolchain."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.significance import noise_of
from tilefwk.cache.entry import Entry
from tilefwk.kinds.pinning import parameter_values, tiling_of
from tilefwk.kinds.record import Op
from tilefwk.kinds.template import Template
from tilefwk.serving.plans.keys import measurements_hash, problem_of
from tilefwk.space import Tiling, TilingFields
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_timed_alike
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.tuning.device.budget import MeasureJob

_MOST_SHAPES = 4
_DEVIATIONS = 4  # of one run's noise: a tiling further behind the leader is really slower
_NEAR_ENOUGH = 0.025  # if that reaches no further, which of the near ones wins matters little
_FAILURES_TO_AVOID = 2  # shapes; a limit that stopped one shape may have moved for the next
_MOST_ENTRIES = 1000  # the newest, among which those are sought


@dataclass(frozen=True)
class OtherShape:
    """Its tilings are this kernel's own, and legal here."""

    offset: tuple[float, ...]  # its sizes over those of this shape, in octaves
    winner: Tiling | None
    slowdowns: dict[Tiling, float | None]  # a time over that shape's best; None if it failed
    noise: float | None = None  # of one run, as a share of its time


def other_shapes(job: MeasureJob, template: Template[Any], database: Database) -> list[OtherShape]:
    """Returns the nearest measured shapes of this kernel, the nearest first."""
    op = job.kernel.op
    stored = read_timed_alike(database, job.key, _MOST_ENTRIES)
    entries = [each for each in stored if len(each.sizes) == len(op.sizes())]
    shapes, found = {measurements_hash(op, job.kernel.target)}, list[OtherShape]()
    for entry in sorted(entries, key=lambda each: math.hypot(*_offset(each, op))):
        if len(found) == _MOST_SHAPES:
            break
        with suppress(DamagedEntryError):
            if (stored_under := measurements_hash(*problem_of(entry))) not in shapes:
                shapes.add(stored_under)
                found.append(_shape(template, entry, read_measurements(database, stored_under)))
    return found


def always_fails(tiling: Tiling, shapes: Sequence[OtherShape]) -> bool:
    results = [each.slowdowns[tiling] for each in shapes if tiling in each.slowdowns]
    return len(results) >= _FAILURES_TO_AVOID and not any(results)


def noise_reach(shapes: Sequence[OtherShape]) -> float:
    """Returns the share by which one run can make a tiling seem slower than an equal one."""
    known = [each.noise for each in shapes if each.noise is not None]
    return _DEVIATIONS * median(known) if known else math.inf


def screenings_needed(shapes: Sequence[OtherShape], repeats: int) -> int:
    """Returns the runs of each finalist. On a quiet device, one finds the leader."""
    return 1 if noise_reach(shapes) < _NEAR_ENOUGH else repeats


def _shape(template: Template[Any], entry: Entry, stored: Sequence[Measurement]) -> OtherShape:
    times_us = [
        (m.tiling, None if m.failure else median(m.samples_us)) for m in stored if m.has_run
    ]
    best_us = min((time_us for _, time_us in times_us if time_us), default=entry.time_us)
    slowdowns = {
        tiling: time_us and time_us / best_us
        for fields, time_us in times_us
        if (tiling := tiling_of(template, fields))
    }
    series = [each for m in stored for each in m.later_us.values() if each[2:]]
    series += [m.samples_us for m in stored if m.samples_us[2:]]
    winner = _adapted(template, entry.tiling)
    return OtherShape(
        _offset(entry, template.op), winner, slowdowns, noise_of(*series) if series else None
    )


def _offset(entry: Entry, op: Op) -> tuple[float, ...]:
    pairs = zip(entry.sizes, op.sizes(), strict=True)
    return tuple(math.log2((1 + theirs) / (1 + ours)) for theirs, ours in pairs)


def _adapted(template: Template[Any], fields: TilingFields) -> Tiling | None:
    with suppress(InputError):  # it may have had other choices
        tiling = template.adapt(parameter_values(template, fields))
        if not template.violations(tiling):
            return tiling
    return tiling_of(template, fields)
