"""Whether an entry is current, stale, or of a kind that this version does not know.

A tune first tells the store what its times come from, so that its entries can be judged later.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tilefwk.base.hardware.chip import known_chips
from tilefwk.base.home import home_identity
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED, canonical_json, digest, timing_of
from tilefwk.kinds.registry import kind_named, kind_names
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import chip_corrections, measured_source, model_fingerprint
from tilefwk.sim.calibrations import saved_calibrations
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.time_sources import (
    read_other_calibrations,
    read_time_sources,
    save_calibration_use,
    save_time_sources,
)

CURRENT, STALE, UNKNOWN = "current", "stale", "unknown"


class EntryStates:
    """A calibration is in use if this home has its file, or another home last tuned with it."""

    def __init__(self, database: Database, only: Calibration | None = None) -> None:
        """Learn which constants are current.

        With `only`, what was simulated under any other constants is stale.
        """
        self._kinds = set(kind_names())
        self._state = cache(self._find_state)
        self._unrecorded = set() if only else read_time_sources(database)
        recorded = read_other_calibrations(database, digest(home_identity()))
        others = [Calibration(*each) for each in recorded]
        self.calibrations: Sequence[Calibration | None] = (
            [only] if only else [*others, *saved_calibrations(), None]
        )
        self._by_fingerprint = cache(self._fingerprints_of)  # a kind loads only if it is met

    def of_row(self, row: Mapping[str, Any]) -> str:
        """Tell the state from an entry's columns, or from those of a group of entries."""
        return self._state(row["kind"], row["soc"], row["timer"])

    def of_entry(self, entry: Entry) -> str:
        """A field that this version lacks makes an entry unknown too."""
        fields = entry.key.fields()
        kind = fields["op"]["kind"]
        state = self._state(kind, fields["chip"]["name"], entry.key.time_source)
        if state == UNKNOWN:
            return state
        return state if _field_names(kind).issuperset(fields["op"]) else UNKNOWN

    def can_simulate(self, entry: Entry) -> bool:
        """Whether today's model, with constants that are known, gave its times."""
        fingerprint, _ = _parts(entry.key.time_source)
        return fingerprint in self._by_fingerprint(entry.kind) and self.of_entry(entry) == CURRENT

    def calibration_of(self, entry: Entry) -> Calibration | None:
        return self._by_fingerprint(entry.kind).get(_parts(entry.key.time_source)[0])

    def _fingerprints_of(self, kind: str) -> dict[str, Calibration | None]:
        chips = {chip.npu_arch: chip for chip in known_chips().values()}.values()
        return {  # where two give one fingerprint, the later is kept
            model_fingerprint(kind, Target(chip, calibration=each)): each
            for each in (self.calibrations if kind in self._kinds else ())
            for chip in chips
        }

    def _find_state(self, kind: str, soc: str, time_source: str) -> str:
        if kind not in self._kinds:
            return UNKNOWN
        if timing_of(time_source) != SIMULATED or time_source in self._unrecorded:
            return CURRENT
        fingerprint, corrections = _parts(time_source)
        chips = [known_chips()[soc]] if soc in known_chips() else known_chips().values()
        has_its_figures = any(chip_corrections(chip) == corrections for chip in chips)
        return CURRENT if has_its_figures and fingerprint in self._by_fingerprint(kind) else STALE


@cache
def _field_names(kind: str) -> frozenset[str]:
    return frozenset({"kind", *kind_named(kind).record.model_fields})


def _parts(time_source: str) -> tuple[str, str]:
    """The model's fingerprint, and the chip's corrections that follow it."""
    fingerprint = ":".join(time_source.split(":")[:2])
    return fingerprint, time_source.removeprefix(fingerprint)


def record_time_sources(database: Database, target: Target, *, measures: bool) -> None:
    if not (measures or target.calibration):
        return
    with database.writing() as connection:
        save_time_sources(connection, [measured_source(target)] * measures)
        if calibration := target.calibration:
            # A queued miss may bring a colleague's, which no file of this home may then replace.
            is_own = calibration in saved_calibrations()
            owner = home_identity() if is_own else canonical_json(calibration.values)
            save_calibration_use(
                connection,
                digest(owner),
                calibration.name,
                calibration.npu_arch,
                calibration.values,
            )
