"""The torch_npu, CANN and devices that the shipped harness finds on this machine."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.names import chip_named
from tilefwk.base.processes import run_process
from tilefwk.kinds.target import Target

HARNESS = (sys.executable, "-m", "tilefwk.integrations.harness")
STAND_IN_NOTE = "This torch_npu is a stand-in that drives no device, so no time is an NPU's."
_PROBE_SECONDS = 300
_PLACE = "--on-device"
_INSTALL = (
    "install tilefwk or tilefwk-runtime beside torch and torch_npu, and source CANN's set_env.sh"
)


@dataclass(frozen=True)
class Installation:
    chip_name: str  # as the devices give it
    cann: str  # empty if it was not found
    torch_npu: str
    is_npu: bool

    @property
    def toolchain(self) -> str:
        tag = f"cann-{self.cann or 'unknown'}+torch_npu-{self.torch_npu}"
        return tag if self.is_npu else f"stand-in+{tag}"

    @property
    def warnings(self) -> list[str]:
        if not self.is_npu:
            return [STAND_IN_NOTE]
        unknown = "CANN's version was not found, so give a new --toolchain tag when it changes."
        return [] if self.cann else [unknown]

    def has_chip(self, chip: Chip) -> bool:
        try:
            return chip_named(self.chip_name).name == chip.name
        except InputError:  # a part that only its platform file describes
            return self.chip_name == chip.name

    def target(self, wanted: Target, place: str = _PLACE) -> Target:
        """Adds the toolchain tag. Refuses another chip, whose times would get a wrong name."""
        if not self.has_chip(wanted.chip):
            problem = f"the input is for {wanted.chip.name}, and the device is {self.chip_name}"
            raise InputError(problem, f"give --soc {self.chip_name}", place)
        return replace(wanted, toolchain=wanted.toolchain or self.toolchain)


def find_installation(devices: Sequence[str], place: str = _PLACE) -> Installation:
    """Asks a process of its own, so that this one never holds a device. Raises InputError."""
    for each in devices:
        if not each.isdecimal() or each != str(int(each)):
            raise InputError(f"{each!r} is no device's number", "give one such as 0", "device")
    ended = run_process([*HARNESS, "--probe"], _PROBE_SECONDS)
    if ended.code is None:
        fix = "check the devices with `npu-smi info`"
        raise InputError(f"the probe of torch_npu {ended.failure}", fix, place)
    replies = [line for line in ended.output.splitlines() if line.startswith('{"device_count"')]
    if not replies:
        problem = f"it needs torch_npu, which cannot be used here (its probe {ended.failure})"
        raise InputError(problem, _INSTALL, place)
    found = json.loads(replies[-1])
    count = found["device_count"]
    if not count:
        fix = "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
        raise InputError("torch_npu finds no device", fix, place)
    if max(map(int, devices)) >= count:
        problem = f"there is no device {max(devices, key=int)}"
        raise InputError(problem, f"torch_npu finds {count}, numbered from 0", "device")
    return Installation(found["chip"], found["cann"], found["torch_npu"], found["is_npu"])
