"""The tiling template: one way to tile one op on one chip.

A kind must give five things: its parameters, the checks that make them legal, its default tiling,
whose default that is, and its route. `protocols.py` has all that it may offer beyond those.
"""

import struct
from abc import abstractmethod
from collections.abc import Mapping
from typing import Generic, Literal, TypeAlias, TypeVar

from tilefwk.base.caching import cached_property
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.sim.constants import Constants
from tilefwk.space import Space, Tiling

OpT = TypeVar("OpT", bound=Op)
Baseline: TypeAlias = Literal["vendor", "stand-in", "user"]
Apply: TypeAlias = Literal[
    "settings", "order", "bank", "autotune", "flags", "own-kernel", "rebuild", "none"
]
"""The routes into a running program, from the least work for the user to the most."""

_WORD_RANGE = range(-(2**31), 2**31)


class Template(Space, Generic[OpT]):
    """Constructing one is cheap, and raises InputError for an op that no template could tile."""

    def __init__(self, op: OpT, target: Target, constants: Constants) -> None:
        self.op, self.chip, self.config, self.constants = op, target.chip, target.config, constants

    def declines(self) -> str | None:
        """Why this template does not apply, so that the next one is tried; None if it does."""
        return None

    @property
    @abstractmethod
    def baseline(self) -> Baseline:
        """Whether `default_tiling` is the vendor's own rule, a rule of ours, or the user's."""

    @property
    @abstractmethod
    def apply(self) -> Apply:
        """How a tuned tiling takes effect."""

    @property
    def apply_note(self) -> str:
        """Why that is the route, where a user would expect another or something was assumed."""
        return ""

    def is_foreign(self, fields: Mapping[str, int | str]) -> bool:
        """Say whether a stored tiling is that of another template, whose bytes look alike."""
        return False

    @abstractmethod
    def default_tiling(self) -> Tiling:
        """Always legal, and independent of the constants."""

    def complete(self, given: Mapping[str, int]) -> Tiling:
        """Keep the given parameters and choose the others, legally where that is possible."""
        pairs = zip(self.parameters, self.default_tiling(), strict=True)
        return tuple(given.get(parameter.name, default) for parameter, default in pairs)

    def adapt(self, given: Mapping[str, int]) -> Tiling:
        """A neighbour's parameters, made to suit this shape. The caller checks the result."""
        return self.complete(given)

    def sure_offer(self, given: Mapping[str, int]) -> Tiling | None:
        """Adapt a winner, if that is legal and keeps its gain on any like shape; else give None."""
        return None

    def quick_tiling(self) -> tuple[Tiling, float] | None:
        """Return a miss's best legal tiling without a search, and the microseconds that it saves.

        None leaves the choice to the neighbours.
        """
        return None

    def launch(self, tiling: Tiling) -> LaunchRecord:
        """What is stored of a legal tiling. Without `TilingBytes`, a word for each parameter."""
        pairs = zip(self._words, tiling, strict=True)
        data = struct.pack(f"<{len(tiling)}i", *(words[at] if words else at for words, at in pairs))
        cores = self.describe(tiling).get("block_dim")
        block_dim = cores if isinstance(cores, int) and cores > 0 else 0
        return LaunchRecord(0, block_dim, 0, "{ws*}{t}", data)

    def faults(self, launch: LaunchRecord) -> list[str]:
        """List what the bytes alone show: each broken limit, and any work left out or done twice.

        Bears any bytes, and is quick at any size. Other methods may assume that it is empty.
        """
        try:
            stored = struct.unpack(f"<{len(self.parameters)}i", launch.tiling_data)
            pairs = zip(self._words, stored, strict=True)
            tiling = tuple(words.index(word) if words else word for words, word in pairs)
        except (struct.error, ValueError):
            return ["the tiling data does not hold values of these parameters"]
        return list(map(str, self.violations(tiling)))

    @cached_property
    def _words(self) -> list[tuple[int, ...]]:
        """Return each choice's words: its labels if they all fit a word, else their positions."""
        return [
            each.labels
            if all(isinstance(value, int) and value in _WORD_RANGE for value in each.labels)
            else each.values
            for each in self.parameters
        ]
