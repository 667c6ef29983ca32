"""Telling the store what a tune's times come from, before it has any of them."""

from tilefwk.base.home import home_identity
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import measured_source
from tilefwk.sim.calibrations import saved_calibrations
from tilefwk.storage.database import Database
from tilefwk.storage.time_sources import save_calibration_use, save_time_sources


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
