"""From an op and its target to the function key, and back. No other place builds a key.

A key's problem holds nothing that a release may correct. All of that is in the time source of a
simulated key, so a correction makes simulated entries stale and leaves measured ones alone.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

from pydantic_core import to_json

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.autofuse.settings import checked
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import listed_chip, stored_chip
from tilefwk.cache import format_1
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, SIMULATED, FunctionKey, canonical_json, digest, digests
from tilefwk.kinds.record import BOOKKEEPING, Op
from tilefwk.kinds.registry import kind_named, operator_changes_template, operator_of, parse_op
from tilefwk.kinds.target import Target
from tilefwk.sim.constants import Calibration

_MOST_FORMS = 256
_GAP = "\0"  # stands for a size, until the text is cut there


def function_key(op: Op, target: Target) -> FunctionKey:
    """The key of this op's simulated entry; for a kind without a model, of its measured one."""
    chip, corrections = _chip_texts(target.chip, *target.chip.given)
    fields, hashed = op.key_fields(), op.hashed_settings(target.config)
    settings = canonical_json(hashed) if hashed else "{}"
    problem = _problem_json(chip, fields, settings)
    family = chip + canonical_json(op.family(fields)) + settings
    if not op.has_model:
        source = measured_source(target)  # in the family too: no model vets a borrowed tiling
        return FunctionKey(problem, source, digest(family + source))
    on_device = ""
    if not (op.unmeasured_fields.isdisjoint(fields) or operator_changes_template(op, target)):
        on_device = _problem_json(chip, op.measured_identity(), settings)
    source = model_fingerprint(op.kind, target) + corrections
    return FunctionKey(problem, source, digest(family), on_device)


class KeyWriter:
    """`function_key` for a server: the text around a family's sizes is written only once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._forms: dict[object, tuple[bytes, FunctionKey]] = {}

    def key(self, op: Op) -> FunctionKey:
        if not op.has_plain_sizes or op.tiling is not None or operator_of(op):
            return function_key(op, self.target)
        size_names, others_of = _field_groups(type(op))
        family = type(op), others_of(op.__dict__)
        form, first = self._forms.get(family) or self._new_form(family, op)
        problem = form % tuple([to_json(op.__dict__[name]) for name in size_names])
        return FunctionKey(problem.decode(), first.time_source, first.family_hash)

    def _new_form(self, family: object, op: Op) -> tuple[bytes, FunctionKey]:
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        key = function_key(op, self.target)
        fields = dict(key.fields())
        fields["op"] = fields["op"] | dict.fromkeys(op.size_fields, _GAP)
        text = canonical_json(fields).replace("%", "%%").replace(canonical_json(_GAP), "%b")
        self._forms[family] = form = text.encode(), key
        return form


@cache
def _field_groups(record: type[Op]) -> "tuple[list[str], itemgetter[Any]]":
    """The sizes' names, in the order of a key's text, and a getter of its other fields."""
    others = record.model_fields.keys() - record.size_fields - BOOKKEEPING
    return sorted(record.size_fields), itemgetter(*others)


def measured_key(key: FunctionKey, target: Target) -> FunctionKey:
    """Return the key of a measured entry.

    The toolchain tag takes the place of the model and its calibration.
    """
    problem = key.measured_problem or key.problem
    return FunctionKey(problem, measured_source(target), key.family_hash)


def measured_source(target: Target) -> str:
    return f"{MEASURED}:{target.toolchain}"


def measurements_hash(op: Op, target: Target) -> str:
    """Return the hash that device runs are kept under, whatever the op's space or operator."""
    return measurements_hashes(op, target, [{}])[0]


def measurements_hashes(op: Op, target: Target, sizes: Sequence[Mapping[str, int]]) -> list[str]:
    """Return that hash at each of these sizes, for which the rest of its text is written once."""
    problem = {
        "chip": json.loads(_chip_texts(target.chip, *target.chip.given)[0]),
        "op": op.measured_identity() | {name: _GAP + name for name in sizes[0]},
        "settings": op.hashed_settings(target.config),
    }
    text, names = format_1.runs_text(problem, measured_source(target)), sorted(sizes[0])
    if not names:
        return [digest(text)]
    gaps = "|".join(re.escape(canonical_json(_GAP + name)) for name in names)
    head, *between, tail = re.split(gaps, text)  # the text has its fields in sorted order too
    form = "%d".join(["", *(each.replace("%", "%%") for each in between), ""]).encode()
    return list(digests(head, map(form.__mod__, map(itemgetter(*names), sizes)), tail))


def entry_runs_hash(entry: Entry) -> str:
    """The same for a measured entry, also one whose kind is unknown."""
    try:
        return measurements_hash(*problem_of(entry))
    except DamagedEntryError:
        return format_1.runs_hash(entry.key.fields(), entry.key.time_source)


def baseline_key(op: Op, target: Target) -> str:
    return _digest_of_settings(*op.baseline_settings(target.config).items())


@lru_cache(maxsize=64)
def _digest_of_settings(*settings: tuple[str, Any]) -> str:
    return digest(canonical_json(dict(settings)))


def model_fingerprint(kind: str, target: Target) -> str:
    """Digest the formulas and constants that time this kind, or its children."""
    calibration = target.calibration
    values = canonical_json(calibration.values) if calibration else ""
    memo_key = (kind, target.chip.npu_arch, values)
    if memo_key not in _fingerprints:
        kinds = map(kind_named, kind_named(kind).child_kinds or [kind])
        modelled = (each for each in kinds if each.record.has_model)
        models = [(each.model.version, each.constants(target)) for each in modelled]
        _fingerprints[memo_key] = f"{SIMULATED}:{digest(canonical_json(models))}"
    return _fingerprints[memo_key]


def chip_corrections(chip: Chip) -> str:
    """What follows the model's fingerprint once a release has corrected this part's figures."""
    return _chip_texts(chip, *chip.given)[1]


def problem_of(entry: Entry, calibration: Calibration | None = None) -> tuple[Op, Target]:
    """The op and target that an entry was tuned for, under this calibration."""
    toolchain = entry.key.time_source.partition(":")[2] if entry.key.timing == MEASURED else ""
    try:
        fields = entry.key.fields()
        chip, config = _stored_setting(canonical_json([fields["chip"], entry.config]))
        op = parse_op(fields["op"] | {"name": entry.name} | _kept_fields(entry))
    except (InputError, ValueError, KeyError, TypeError) as error:
        raise DamagedEntryError(f"the stored problem cannot be read ({error})") from error
    return op, Target(chip, config, calibration, toolchain)


@lru_cache(maxsize=64)
def _stored_setting(text: str) -> tuple[Chip, AutoFuseConfig]:
    """Check a chip and its settings once for the many entries that share them."""
    figures, changed = json.loads(text)
    settings: dict[str, Any] = {key: checked(key, each) for key, each in changed.items()}
    return stored_chip(figures), AutoFuseConfig(**settings)


def whole_op(entry: Entry) -> dict[str, Any]:
    """An entry's op with its defaults too, where this version knows them."""
    try:
        return problem_of(entry)[0].identity() | _kept_fields(entry)
    except DamagedEntryError:
        return dict(entry.key.fields()["op"])


def _kept_fields(entry: Entry) -> dict[str, str]:
    return {"operator": entry.operator} if entry.operator else {}


def _problem_json(chip: str, op: dict[str, Any], settings: str) -> str:
    return f'{{"chip":{chip},"op":{canonical_json(op)},"settings":{settings}}}'


_fingerprints: dict[tuple[str, int, str], str] = {}


@lru_cache(maxsize=64)
def _chip_texts(chip: Chip, *given: str) -> tuple[str, str]:
    """The part's name with the user's overrides, and a digest of what releases have corrected.

    An override is told from the figures of format 1, so that it stays one when a release adopts it.
    """
    figures, listed = chip.figures(), listed_chip(chip.name, chip.family).figures()
    own = {
        name: value
        for name, value in figures.items()
        if name in ("name", "family", *given) or value != listed[name]
    }
    key, first = format_1.chip_key(own), format_1.part_figures(chip.name, chip.family)
    corrected = {name: listed[name] for name in first if listed[name] != first[name]}
    # A user who gives a figure of format 1 has the plain part's key, but not its simulated times.
    restored = sorted(corrected.keys() & own.keys() - key.keys())
    suffix = f":{digest(canonical_json([corrected, restored]))}" if corrected else ""
    return canonical_json(key), suffix
