"""A discrete space of tilings: its parameters, and the named checks that make a point legal.

Op kinds describe a space and searches walk it; neither imports the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Integers, Mask, Numbers

Tiling: TypeAlias = tuple[int, ...]
"""One value for each parameter of a space, in order."""
Candidates: TypeAlias = Integers
"""Many tilings: a row each, a column per parameter."""
TilingFields: TypeAlias = dict[str, int | str]
"""A tiling as people read and write it. A custom op's choices may also be floats or booleans."""


@dataclass(frozen=True)
class Parameter:
    """`values` is the ascending grid that searches try. A legal tiling may lie off that grid."""

    name: str
    values: tuple[int, ...]
    labels: tuple[Any, ...] = ()  # for a choice by name; a value then indexes these


@dataclass(slots=True)  # not frozen, which takes four times as long to build
class Check:
    """A rule that holds where `used <= limit`; either may be an array with one per candidate."""

    name: str
    used: Numbers
    limit: Numbers
    message: str  # says what is wrong; may hold {used} and {limit}
    is_buffer: bool = False  # `used` and `limit` are bytes of an on-chip buffer

    def worded(self) -> str:
        """Return the message, with the first candidate's figures."""
        return self.message.format(used=first(self.used), limit=first(self.limit))


@dataclass(frozen=True)
class Violation:
    constraint: str
    message: str

    def __str__(self) -> str:
        return f"{self.constraint}: {self.message}"


class TileAxis(NamedTuple):
    """An axis whose tile size `pruning` walks, in steps of `alignment`, up to `length`."""

    length: int
    alignment: int


class Space(ABC):
    evaluation_budget: int = 50_000
    """Candidates that one search may time by default; lower where each needs a plan of its own."""

    @property
    @abstractmethod
    def parameters(self) -> tuple[Parameter, ...]: ...

    @property
    def labels(self) -> Mapping[str, tuple[Any, ...]]:
        """Each parameter's labels, by name and in order. A kind may know them without its grid."""
        return {parameter.name: parameter.labels for parameter in self.parameters}

    @abstractmethod
    def checks(self, candidates: Candidates) -> Iterator[Check]:
        """Every rule that array arithmetic can decide. Must bear any int64, zero included."""

    def late_checks(self, tiling: Tiling) -> Iterator[Check]:
        """Rules that need a worked-out plan. A batched cost gives infinity where they fail."""
        return iter(())

    def legal(self, candidates: Candidates) -> Mask:
        mask = np.ones(len(candidates), dtype=np.bool_)
        for check in self.checks(candidates):
            mask &= check.used <= check.limit
        return mask

    def violations(self, tiling: Tiling) -> list[Violation]:
        """Why this tiling is illegal; empty if it is legal."""
        return _broken(self.checks(as_candidates([tiling]))) or _broken(self.late_checks(tiling))

    def spelled_out(self, fields: Mapping[str, int | str]) -> Mapping[str, int | str]:
        """A field for each parameter, where `describe` writes many as one."""
        return fields

    def describe(self, tiling: Tiling) -> TilingFields:
        return {
            name: labels[value] if labels else int(value)
            for (name, labels), value in zip(self.labels.items(), tiling, strict=True)
        }


class TilingSpace(Space):
    """A space that the two PGO algorithms can walk. What they get back may hold illegal rows."""

    @property
    @abstractmethod
    def core_count(self) -> int:
        """The cores of the kind that this kernel runs on."""

    @abstractmethod
    def tilings_for_cores(self, core_limits: Integers) -> Candidates:
        """What the default rule picks under each limit on cores: the work of `core_select`."""

    @property
    @abstractmethod
    def tile_axes(self) -> tuple[TileAxis, ...]: ...

    @abstractmethod
    def tiles_fit(self, tiles: Integers) -> Mask:
        """Which rows of tile sizes (a column per tile axis) fit the buffers at all."""

    @abstractmethod
    def tilings_for_tiles(self, tiles: Integers) -> Candidates:
        """Complete tilings, one or more for each row of tile sizes: the leaves of `pruning`."""


def as_candidates(tilings: Iterable[Tiling]) -> Candidates:
    return np.array(list(tilings), dtype=np.int64, ndmin=2)


def columns_of(candidates: Candidates) -> list[Numbers]:
    """Each parameter's values; one plain number where all rows agree, which spares array work."""
    if len(candidates) < 2:
        return candidates[0].tolist() if len(candidates) else list(candidates.T)
    columns = np.ascontiguousarray(candidates.T)
    varies = (columns.min(axis=1) < columns.max(axis=1)).tolist()
    return [columns[at] if varies[at] else one for at, one in enumerate(candidates[0].tolist())]


def from_columns(columns: Sequence[Numbers]) -> Candidates:
    rows = np.empty((np.broadcast(*columns).size, len(columns)), np.int64)
    for at, values in enumerate(columns):
        rows[:, at] = values
    return rows


def as_tiling(row: Integers) -> Tiling:
    return tuple(row.tolist())


def first(numbers: Numbers) -> int:
    """The value of a check's `used` or `limit` for the first candidate."""
    return int(numbers.flat[0] if isinstance(numbers, np.ndarray) else numbers)


def _broken(checks: Iterable[Check]) -> list[Violation]:
    return [Violation(each.name, each.worded()) for each in checks if each.used > each.limit]
