"""The target that the options and the environment describe."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilefwk.autofuse import AutoFuseConfig, resolve_config
from tilefwk.autofuse.settings import FUSION_SETTINGS
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.sim.calibrations import load_calibration
from tilefwk.sim.constants import Calibration
from tilefwk.workload import Workload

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

    def target_for(self, workload: Workload) -> Target:
        """Return a workload's target.

        It also warns of each setting that none of these ops has a use for.
        """
        target = self.target(require_workload(workload).chip)
        for key in target.changed_settings():
            if reason := _why_idle(key, workload.ops, self.config):
                log.warning("%s does not apply: %s", key, reason)
        return target


def require_workload(given: object) -> Workload:
    """A caller in Python may well pass a path or an op."""
    if not isinstance(given, Workload):
        fix = "make one with tilefwk.load(path) or tilefwk.make_workload(ops, soc)"
        raise InputError(f"this is a {type(given).__name__}, not a workload", fix, "workload")
    return given


def _why_idle(key: str, ops: Sequence[Op], config: AutoFuseConfig) -> str | None:
    if key in FUSION_SETTINGS or key in ("force_tiling_case", "force_schedule_result"):
        if not any(key in op.hashed_settings(config) for op in ops):
            what = "graph" if key in FUSION_SETTINGS else "vector kernel that it could force"
            return f"the workload has no {what}"
    elif "att_" in key and not any(op.baseline_settings(config) for op in ops):
        return "the workload has no vector kernel"
    return None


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
