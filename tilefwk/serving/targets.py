"""The target that the options and the environment describe."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

from tilefwk.config import AutoFuseConfig, resolve_config
from tilefwk.hardware import Chip
from tilefwk.ops.target import Target
from tilefwk.sim.calibrations import load_calibration
from tilefwk.sim.constants import Calibration

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All of a target but its chip."""

    config: AutoFuseConfig
    calibration: Calibration | None = None
    toolchain: str = ""

    def target(self, chip: Chip) -> Target:
        calibration = self.calibration
        if calibration and calibration.npu_arch != chip.npu_arch:
            log.warning(
                "calibration %s is for another chip family than %s, so it is not used",
                calibration.name,
                chip.name,
            )
            calibration = None
        return Target(chip, self.config, calibration, self.toolchain)


def resolve_setup(
    settings: Mapping[str, object] | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
) -> Setup:
    """What is not given comes from AutoFuse's variables, TILEFWK_CALIBRATION and _TOOLCHAIN."""
    name = os.environ.get("TILEFWK_CALIBRATION") if calibration is None else calibration
    return Setup(
        resolve_config(settings or {}, os.environ),
        load_calibration(name) if name else None,
        os.environ.get("TILEFWK_TOOLCHAIN", "") if toolchain is None else toolchain,
    )
