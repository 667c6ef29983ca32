"""The workload file: a chip and a list of ops, in YAML or JSON."""

import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.grouping import in_groups
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.memory import Memory
from tilefwk.base.limits import MAX_COUNT
from tilefwk.kinds.record import NoTimingsError, Op, Skipped
from tilefwk.workload.document import Section
from tilefwk.workload.fields import checked, choose_chip, op_from_fields
from tilefwk.workload.record import Workload

_KEYS = ("soc", "ops", "skipped", "memory", "profiled", "whole_run", "anchors")
_MEMORY_KEYS = ("weights_bytes", "kv_bytes", "capacity_bytes", "bytes_by_parallel_size")
_SKIPPED_KEYS = ("op", "count", "measured_us", "reason", "steps")


def read_workload_file(document: Section, path: Path, soc: str | None) -> Workload:
    _require_known_keys(document, _KEYS)
    if "ops" not in document:
        raise InputError("the key `ops` is missing", "list the kernels under it")
    if not isinstance(document.get("whole_run", False), bool):
        place = f"line {document.lines['whole_run']}, whole_run"
        raise InputError("this is not valid", "write true or false, without quotes", place)
    place = f"line {document.line_of('soc')}, soc"
    chip, soc_text = choose_chip(soc, document.get("soc"), path, place)
    ops, places, skipped = [], [], list(map(_skipped, _sections(document, "skipped")))
    entries = _sections(document, "ops")
    read = in_groups(partial(_op, chip), entries, lambda entry: entry.get("kind"))
    for index, (entry, op) in enumerate(zip(entries, read, strict=True)):
        if isinstance(op, Skipped):
            skipped.append(op)
        else:
            ops.append(op)
            places.append(f"line {entry.line}, ops[{index}]")
    return Workload(
        chip=chip,
        ops=tuple(ops),
        skipped=tuple(skipped),
        path=str(path),
        places=tuple(places),
        soc_text=soc_text,
        is_run=document.get("whole_run", False),
        profiled_steps=_profiled(document, "steps") or 0,
        profiled_ranks=_profiled(document, "ranks") or 1,
        memory=None if document.get("memory") is None else _memory(document, chip),
    )


def _profiled(document: Section, key: str) -> int | None:
    """Return the number of steps, or of ranks, that the counts of an imported profile cover."""
    stated = document.get("profiled")
    if stated is None:
        return None
    if isinstance(stated, Section):
        _require_known_keys(stated, ("steps", "ranks"))
        if (count := stated.get(key)) is None or (type(count) is int and 0 < count <= MAX_COUNT):
            return count
    fix = "write it as {steps: 3, ranks: 1}, with whole numbers from 1 up, or remove it"
    raise InputError("this is not valid", fix, f"line {document.lines['profiled']}, profiled")


def _memory(document: Section, chip: Chip) -> Memory:
    stated = document["memory"]
    if isinstance(stated, Section):
        _require_known_keys(stated, _MEMORY_KEYS)
        sizes: list[Any] = [stated.get("weights_bytes"), stated.get("kv_bytes", 0)]
        sizes.append(stated.get("capacity_bytes", chip.memory_bytes))
        larger = stated.get("bytes_by_parallel_size") or {}
        if isinstance(larger, dict) and all(
            type(size) is int and size >= 0 for size in (*sizes, *larger.values())
        ):
            return Memory(sizes[0], sizes[1], sizes[2], dict(larger))
    fix = "give `weights_bytes` and the other sizes as whole numbers from 0 up, or remove it"
    raise InputError("this is not valid", fix, f"line {document.lines['memory']}, memory")


def _require_known_keys(section: Section, known: Collection[str]) -> None:
    for key, line in section.lines.items():
        if key not in known:
            raise InputError(f"unknown key {key[:60]!r}", suggest(key, known), f"line {line}")


def _sections(document: Section, key: str) -> list[Section]:
    entries = document.get(key, [])
    if not isinstance(entries, list):
        place = f"line {document.lines[key]}, {key}"
        raise InputError("this must be a list", "start each entry with `-`", place)
    for index, entry in enumerate(entries):
        if not isinstance(entry, Section):
            place = f"line {document.lines[key]}, {key}[{index}]"
            raise InputError("this must be a mapping", "write `key: value`, with the space", place)
    return entries


def _op(chip: Chip, index: int, entry: Section) -> Op | Skipped:
    try:
        return checked(op := op_from_fields(entry), chip)
    except NoTimingsError as error:
        time_us, steps = op.count * (op.measured_us or 0.0), (op.step,) * bool(op.step)
        name = op.label.removeprefix(op.step).strip()
        return Skipped(name, op.count, time_us, str(error), steps)
    except InputError as error:
        key = f"ops[{index}].{error.place}" if error.place else f"ops[{index}]"
        place = f"line {entry.line_of(error.place)}, {key}"
        raise InputError(error.problem, error.fix, place) from None


def _skipped(entry: Section) -> Skipped:
    _require_known_keys(entry, _SKIPPED_KEYS)
    count: Any = entry.get("count", 1)
    time_us: Any = entry.get("measured_us", 0)
    if type(count) is not int or type(time_us) not in (int, float):
        count = -1
    if count < 0 or not 0 <= time_us < math.inf:
        problem = "`count` and `measured_us` must be numbers from 0 up"
        raise InputError(problem, "correct or remove the entry", f"line {entry.line}, skipped")
    op, reason, steps = str(entry.get("op", "")), str(entry.get("reason", "")), entry.get("steps")
    names = steps if isinstance(steps, list) else [steps] * bool(steps)
    return Skipped(op, count, float(time_us), reason, tuple(map(str, names)))
