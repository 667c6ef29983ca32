"""The protocol of a kind whose ops have children: several kernels that run as one function."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.record import Op
from tilefwk.sim.program import Simulation
from tilefwk.sim.scheduler import Schedule


class Composition(Protocol):
    """One op's children on one target. Each child is an ordinary op, tuned and stored alone."""

    @property
    def kernels(self) -> tuple[Op, ...]:
        """One for each task."""

    @property
    def dependencies(self) -> tuple[tuple[int, ...], ...]:
        """For each task, the earlier ones that it waits for."""

    @property
    def fusion_passes(self) -> frozenset[str]:
        """The words of `--autofuse_enable_pass` that it needs beyond those of its kernels."""

    def references(self) -> Mapping[str, "Composition"]:
        """Other ways to run the op, by name, as yardsticks."""

    def blobs(self, child_hashes: Sequence[str]) -> CacheValue:
        """The function that calls a child for each task."""

    def schedule(self, blobs: CacheValue, simulations: Mapping[str, Simulation]) -> Schedule:
        """When each task runs, given the children's simulations by hash."""

    def execute(self, blobs: CacheValue, launches: Mapping[str, LaunchRecord]) -> None:
        """Raises DamagedEntryError if NumPy gives wrong numbers, and InputError if too large."""
