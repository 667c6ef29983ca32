"""Why a lookup misses: the fields in which it differs from the nearest stored entry."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilefwk.base.hardware.chip import listed_chip
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import FunctionKey, canonical_json, timing_of
from tilefwk.kinds.record import Op
from tilefwk.serving.plans.keys import whole_op
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_same_problems
from tilefwk.storage.inventory import Selection, list_entries

_LOOKED_AT = 500  # of the family's entries, and of the kind's: the newest


@dataclass(frozen=True)
class Difference:
    field: str
    wanted: Any
    stored: Any


@dataclass(frozen=True)
class Reason:
    text: str
    nearest_hash: str | None = None
    nearest_name: str | None = None
    differences: tuple[Difference, ...] = ()


class _Setting(NamedTuple):
    """All of a key but its op, which most keys of a store have in common."""

    chip: str
    settings: str
    time_source: str


class _Problem:
    """A key's fields, spelled out so that they can be compared."""

    def __init__(self, key: FunctionKey, op: dict[str, Any], sizes: Sequence[float]) -> None:
        fields = key.fields()
        self.op, self.texts = op, {name: json.dumps(value) for name, value in op.items()}
        self.log_sizes = list(map(math.log1p, sizes))
        self.setting = _Setting(
            canonical_json(fields["chip"]), canonical_json(fields["settings"]), key.time_source
        )

    def differences(self, stored: "_Problem") -> tuple[Difference, ...]:
        others = _setting_differences(self.setting, stored.setting)
        chips = sum(each.field == "soc" for each in others)
        return (*others[:chips], *_field_differences("", self.op, stored.op), *others[chips:])

    def gap(self, stored: "_Problem") -> float:
        pairs = zip(self.log_sizes, stored.log_sizes, strict=False)
        return sum(abs(ours - theirs) for ours, theirs in pairs)


class _Table:
    """Stored problems with a number for each value, so that a miss meets them all at once."""

    def __init__(self, rows: Sequence[tuple[Entry, _Problem]]) -> None:
        self._rows = rows
        self._names = list({name for _, each in rows for name in each.texts})
        self._numbers: dict[str, int] = {}
        self._values = np.array([self._numbered(each) for _, each in rows])
        self._settings = list({each.setting for _, each in rows})
        self._setting_of_row = [self._settings.index(each.setting) for _, each in rows]

    def least_different(self, wanted: _Problem) -> list[tuple[Entry, _Problem]]:
        if not self._rows:
            return []
        others = [len(_setting_differences(wanted.setting, each)) for each in self._settings]
        counts = (self._values != self._numbered(wanted)).sum(axis=1)
        counts += np.take(others, self._setting_of_row)
        return [self._rows[at] for at in np.flatnonzero(counts == counts.min())]

    def _numbered(self, problem: _Problem) -> list[int]:
        texts = (problem.texts.get(name, "null") for name in self._names)
        return [self._numbers.setdefault(text, len(self._numbers)) for text in texts]


def miss_reasons(database: Database, misses: Sequence[tuple[Op, FunctionKey]]) -> Iterator[Reason]:
    """Yield why each op finds no entry under its key."""
    own_entries = read_entries(database, [key.hash for _, key in misses])
    same_problems: dict[str, list[Entry]] = defaultdict(list)
    for entry in read_same_problems(database, list({key.problem_hash for _, key in misses})):
        same_problems[entry.key.problem_hash].append(entry)
    rows: dict[str, tuple[Entry, _Problem]] = {}

    @cache
    def table(selection: Selection) -> _Table:
        hashes = [row["hash"] for row in list_entries(database, selection, _LOOKED_AT)]
        unread = read_entries(database, [each for each in hashes if each not in rows])
        rows.update({name: _row(each) for name, each in unread.items() if isinstance(each, Entry)})
        return _Table([rows[each] for each in sorted(hashes) if each in rows])

    for op, key in misses:
        own = own_entries.get(key.hash)
        if isinstance(own, Exception):
            yield Reason(f"its entry is damaged ({own})")
        elif own and own.key == key:
            yield Reason("its stored plan, or a kernel that it calls, is missing or unsound")
        else:
            same = _Table(list(map(_row, same_problems[key.problem_hash])))
            family, kind = Selection(family_hash=key.family_hash), Selection(kind=op.kind)
            yield _nearest(op, key, [same, table(family), table(kind)])


def _row(entry: Entry) -> tuple[Entry, _Problem]:
    keyed = whole_op(replace(entry, operator=""))  # what a key leaves out causes no miss
    return entry, _Problem(entry.key, keyed, entry.sizes)


def _nearest(op: Op, key: FunctionKey, tables: Sequence[_Table]) -> Reason:
    wanted = _Problem(key, op.identity(), op.sizes())
    finalists = [
        min(rows, key=lambda row: wanted.gap(row[1]))
        for table in tables
        if (rows := table.least_different(wanted))
    ]
    if not finalists:
        return Reason(f"the store has no {op.kind} entry")
    compared = [(wanted.differences(each), wanted.gap(each), entry) for entry, each in finalists]
    differences, _, nearest = min(compared, key=lambda each: (len(each[0]), each[1]))
    text = f"the nearest entry differs in {', '.join(each.field for each in differences)}"
    return Reason(text, nearest.key.hash, nearest.name, differences)


def _field_differences(
    prefix: str, ours: dict[str, Any], theirs: dict[str, Any]
) -> Iterator[Difference]:
    for name in dict.fromkeys([*ours, *theirs]):
        mine, other = ours.get(name), theirs.get(name)
        if repr(mine) != repr(other):  # `==` would take 1 for True
            yield Difference(prefix + name, mine, other)


@lru_cache(maxsize=1024)
def _setting_differences(wanted: _Setting, stored: _Setting) -> tuple[Difference, ...]:
    ours, theirs = _chip_in_full(wanted.chip), _chip_in_full(stored.chip)
    if ours["name"] == theirs["name"]:
        found = list(_field_differences("chip.", ours, theirs))
    else:  # all else about it follows from that
        found = [Difference("soc", ours["name"], theirs["name"])]
    found += _field_differences("settings.", *map(json.loads, (wanted.settings, stored.settings)))
    if wanted.time_source != stored.time_source and ours["npu_arch"] == theirs["npu_arch"]:
        is_alike = timing_of(wanted.time_source) == timing_of(stored.time_source)
        what = "cost model or calibration" if is_alike else "toolchain"
        found.append(Difference(what, wanted.time_source, stored.time_source))
    return tuple(found)


def _chip_in_full(text: str) -> dict[str, Any]:
    chip: dict[str, Any] = json.loads(text)
    return listed_chip(chip["name"], str(chip.get("family"))).figures() | chip
