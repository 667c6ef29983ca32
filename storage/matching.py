"""Which rows a search finds: those that hold each of its words. `%` and `_` are only text."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Table, Text, case, cast, or_, select

from tilefwk.storage.column_types import storable
from tilefwk.storage.runs import INTERRUPTED
from tilefwk.storage.tables import entries, misses, results, runs

_SIZES = re.compile("[0-9]+(x[0-9]+)*")
_HASH_START = re.compile("[0-9a-f]{6,16}")  # a shorter one may be a size, or bf16
_RESULT_TEXTS = (results.c.name, results.c.other_names, results.c.shape)


def entry_conditions(search: str) -> list[Any]:
    """An entry also goes by each name and shape under which a run has reported its problem."""
    conditions = []
    for word in _words(search):
        named, reported = entries.alias(), select(results.c.hash)
        reported = reported.where(_holds(word, *_RESULT_TEXTS))
        problems = select(named.c.problem_hash).where(named.c.hash.in_(reported))
        found = [
            _holds(word, entries.c.name, entries.c.kind, entries.c.soc),
            entries.c.timer.startswith(f"{word}:", autoescape=True),
            entries.c.problem_hash.in_(problems),
            *_by_hash(word, entries),
        ]
        if _SIZES.fullmatch(word):
            listed = ",".join(f"{size}.0" for size in word.split("x"))
            found += [entries.c.sizes.contains(start + listed) for start in "[,"]
        conditions.append(or_(*found))
    return conditions


def result_conditions(search: str) -> list[Any]:
    texts = (*_RESULT_TEXTS, results.c.kind, results.c.route)
    return [or_(_holds(word, *texts), *_by_hash(word, results)) for word in _words(search)]


def miss_conditions(search: str) -> list[Any]:
    """A miss keeps its sizes one by one, among the fields of its op."""
    texts = (misses.c.name, misses.c.kind, misses.c.soc, cast(misses.c.request["op"], Text))
    return [
        _holds(part, *texts)
        for word in _words(search)
        for part in (word.split("x") if _SIZES.fullmatch(word) else [word])
    ]


def run_conditions(search: str, killed_ids: Sequence[int]) -> list[Any]:
    status = case((runs.c.id.in_(killed_ids), INTERRUPTED), else_=runs.c.status)
    texts = (runs.c.command, runs.c.input, runs.c.soc, status)
    return [
        or_(*(text.icontains(word, autoescape=True) for text in texts)) for word in _words(search)
    ]


def _words(search: str) -> list[str]:
    return [word.lower() if word.isascii() else word for word in storable(search).split()]


def _holds(word: str, *texts: ColumnElement[Any]) -> ColumnElement[bool]:
    """Sizes count only whole: 64 is in 8x64, but neither in 640 nor in int64."""
    found = [text.icontains(word, autoescape=True) for text in texts]
    if _SIZES.fullmatch(word):
        whole = f"(?<![0-9])(?<!int)(?<!fp)(?<!bf){word}(?![0-9])"
        found = [each & text.regexp_match(whole) for each, text in zip(found, texts, strict=True)]
    return or_(*found)


def _by_hash(word: str, table: Table) -> list[ColumnElement[bool]]:
    return [table.c.hash.startswith(word)] if _HASH_START.fullmatch(word) else []
