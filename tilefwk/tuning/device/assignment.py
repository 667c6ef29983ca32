"""Which device takes which kernel next, and which devices are set aside.

A baseline that fails shows a fault of the kernel or of the device. Another device tells which.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

JobT = TypeVar("JobT")

_MOST_FAILURES = 2  # kernels in a row that fail on a device before it gets no new one


@dataclass(eq=False)
class Assignment(Generic[JobT]):
    job: JobT
    family: str  # kernels of one family learn from each other
    home: str | None  # the device that has its earlier runs
    failures: dict[str, str] = field(default_factory=dict)  # by device: why its baseline failed


class Assignments(Generic[JobT]):
    def __init__(self, devices: Sequence[str]) -> None:
        self.waiting: list[Assignment[JobT]] = []
        self.running: dict[str, Assignment[JobT]] = {}
        # Since the device's last success, less those that turned out to fail everywhere.
        self._failed: dict[str, list[Assignment[JobT]]] = {device: [] for device in devices}

    @property
    def set_aside(self) -> dict[str, str]:
        """With the last failure of each. It is final once nothing waits or runs."""
        return {
            device: failed[-1].failures[device]
            for device, failed in self._failed.items()
            if self._is_suspect(device)
        }

    def take(self, device: str) -> Assignment[JobT] | None:
        """Its own kernels first; then those that cannot wait to learn from one that is running."""
        families = {each.family for each in self.running.values()}
        allowed = (each for each in self.waiting if self._may_take(device, each))
        taken = min(allowed, key=lambda a: (a.home != device, a.family in families), default=None)
        if taken:
            self.waiting.remove(taken)
            self.running[device] = taken
        return taken

    def finish(self, device: str) -> None:
        del self.running[device]
        self._failed[device].clear()

    def fail(self, device: str, reason: str) -> bool:
        """Whether its kernel now waits for another device."""
        failed = self.running.pop(device)
        failed.failures[device], failed.home = reason, None
        self._failed[device].append(failed)
        if len(failed.failures) < len(self._failed):
            self.waiting.insert(0, failed)
            return True
        for others in self._failed.values():
            others[:] = [each for each in others if each is not failed]
        return False

    def _may_take(self, device: str, waiting: Assignment[JobT]) -> bool:
        """A suspect device is the last to try a kernel, and so may be the one that clears it."""
        untried = self._failed.keys() - waiting.failures.keys()
        if self._is_suspect(device):
            return (
                device in untried and bool(waiting.failures) and all(map(self._is_suspect, untried))
            )
        home = waiting.home
        return device in untried and (
            home == device or home not in untried or self._is_suspect(home)
        )

    def _is_suspect(self, device: str) -> bool:
        return len(self._failed[device]) >= _MOST_FAILURES
