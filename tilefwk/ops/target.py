"""What an op is tiled for: the chip, the AutoFuse settings and the cost model's calibration."""

from dataclasses import dataclass, field

from tilefwk.config import AutoFuseConfig
from tilefwk.hardware import Chip
from tilefwk.sim.constants import Calibration


@dataclass(frozen=True)
class Target:
    chip: Chip
    config: AutoFuseConfig = field(default_factory=AutoFuseConfig)
    calibration: Calibration | None = None
