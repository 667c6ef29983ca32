"""Why a lookup misses: the fields in which it differs from the nearest stored entry."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilefwk.base.hardware.chip import listed_chip
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.serving.plans.keys import whole_op
from tilefwk.serving.plans.miss_reasons import Difference, Reason
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_same_problems
from tilefwk.storage.inventory import Selection, list_entries

_LOOKED_AT = 500  # of the family's entries, and of the kind's: the newest


class MissExplainer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._selected: dict[Selection, list[Entry]] = {}

    def reason(self, op: Op, key: FunctionKey) -> Reason:
        own = read_entries(self._database, [key.hash]).get(key.hash)
        if isinstance(own, Exception):
            return Reason(f"its entry is damaged ({own})")
        if own and own.key == key:
            return Reason("its stored plan, or a kernel that it calls, is missing or unsound")
        stored = read_same_problems(self._database, [key.problem_hash])
        stored += self._entries(Selection(family_hash=key.family_hash))
        stored += self._entries(Selection(kind=op.kind))
        if not stored:
            return Reason(f"the store has no {op.kind} entry")
        compared = [(tuple(_differences(op, key, entry)), entry) for entry in stored]
        differences, nearest = min(compared, key=lambda each: (len(each[0]), _gap(op, each[1])))
        text = f"the nearest entry differs in {', '.join(each.field for each in differences)}"
        return Reason(text, nearest.key.hash, nearest.name, differences)

    def _entries(self, selection: Selection) -> list[Entry]:
        if selection not in self._selected:
            hashes = [row["hash"] for row in list_entries(self._database, selection, _LOOKED_AT)]
            found = read_entries(self._database, hashes).values()
            self._selected[selection] = [each for each in found if isinstance(each, Entry)]
        return self._selected[selection]


def _differences(op: Op, wanted: FunctionKey, entry: Entry) -> Iterator[Difference]:
    stored = entry.key
    keyed = whole_op(replace(entry, operator=""))  # what a key leaves out causes no miss
    ours, theirs = _in_full(wanted, op.identity()), _in_full(stored, keyed)
    is_other_chip = ours["chip"]["name"] != theirs["chip"]["name"]
    if is_other_chip:  # all else about it follows from that
        yield Difference("soc", ours["chip"]["name"], theirs["chip"]["name"])
    for part in ("op", "settings") if is_other_chip else ("op", "chip", "settings"):
        for name in dict.fromkeys([*ours[part], *theirs[part]]):
            mine, other = ours[part].get(name), theirs[part].get(name)
            if json.dumps(mine) != json.dumps(other):
                yield Difference(name if part == "op" else f"{part}.{name}", mine, other)
    if (
        wanted.time_source != stored.time_source
        and ours["chip"]["npu_arch"] == theirs["chip"]["npu_arch"]
    ):
        what = "cost model or calibration" if wanted.timing == stored.timing else "toolchain"
        yield Difference(what, wanted.time_source, stored.time_source)


def _in_full(key: FunctionKey, op: dict[str, Any]) -> dict[str, Any]:
    chip = (fields := key.fields())["chip"]
    listed = listed_chip(chip["name"], str(chip.get("family")))
    return fields | {"op": op, "chip": listed.figures() | chip}


def _gap(op: Op, entry: Entry) -> float:
    pairs = zip(op.sizes(), entry.sizes, strict=False)
    return sum(abs(math.log1p(ours) - math.log1p(theirs)) for ours, theirs in pairs)
