"""JSON-lines logs: a header with the attention's fields and a line a batch, or an op a line."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilefwk.base.errors import InputError, located
from tilefwk.base.limits import MAX_NESTING, MAX_OPS
from tilefwk.kinds.record import Op, Skipped
from tilefwk.workload.document import parse_document, plain_value
from tilefwk.workload.fields import (
    checked,
    choose_chip,
    identity_text,
    op_from_fields,
    too_many_ops,
)
from tilefwk.workload.record import Workload
from tilefwk.workload.text import TextFile

logger = logging.getLogger(__name__)

_LOGGER_KEYS = ("time", "timestamp", "step")  # say when a batch ran, which changes nothing
_LOG_KEYS = {"kind", "q_heads", "q_lens", "kv_lens"}
_LENGTHS = re.compile(r'"(?:q|kv)_lens"\s*:\s*(\[[^]]*]|\d+)')


@dataclass
class _Merged:
    op: Op
    line: int
    count: int = 0
    timed_count: int = 0
    timed_us: float = 0.0

    def add(self, op: Op) -> None:
        self.count += op.count
        if op.measured_us is not None:
            self.timed_count += op.count
            self.timed_us += op.count * op.measured_us

    def total(self) -> Op:
        mean_us = self.timed_us / self.timed_count if self.timed_count else None
        return self.op.model_copy(update={"count": self.count, "measured_us": mean_us})


def is_batch_log(head: str) -> bool:
    """Whether the first line is a JSON object by itself, and not a whole workload or config."""
    first, _, rest = head.lstrip().partition("\n")
    if not first.startswith("{") or '"ops"' in first:
        return False
    try:
        keys = json.loads(first)
    except (ValueError, RecursionError):
        return first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    return bool(rest.strip() or _LOG_KEYS.intersection(keys))


def read_batch_log(file: TextFile, soc: str | None) -> Workload:
    _refuse_too_many_batches(file)
    skipped: list[Skipped] = []
    merged: dict[str, _Merged] = {}
    header: dict[str, Any] = {}
    header_line, chip = 0, None
    for line, fields in _objects(file, skipped):
        written = fields.pop("soc", None)
        if chip is None:
            chip, soc_text = choose_chip(soc, written, file.path, f"line {line}, soc")
        elif written and chip != choose_chip(soc, written, file.path, f"line {line}, soc")[0]:
            problem = f"the chip changes from {chip.name} to {str(written)[:60]}"
            raise InputError(problem, "keep a log for each chip, or pass --soc", f"line {line}")
        if _is_header(fields, written):  # a server that restarts writes it again
            header, header_line = fields, line
            continue
        try:
            op = op_from_fields(_with_header(fields, header))
            if (key := identity_text(op)) not in merged:
                if len(merged) == MAX_OPS:
                    raise too_many_ops()
                merged[key] = _Merged(checked(op, chip), line)
        except InputError as error:
            own_places = ("", "q_lens", "kv_lens", *fields)
            in_header = header and "kind" not in fields and error.place not in own_places
            place = f"line {header_line if in_header else line}, {error.place}".rstrip(", ")
            raise InputError(error.problem, error.fix, place) from None
        merged[key].add(op)
    if chip is None:
        raise InputError("the log has no whole line", "wait until the server has written one")
    return Workload(
        chip=chip,
        ops=tuple(entry.total() for entry in merged.values()),
        skipped=tuple(skipped),
        path=str(file.path),
        places=tuple(f"line {entry.line}" for entry in merged.values()),
        soc_text=soc_text,
    )


def _refuse_too_many_batches(file: TextFile) -> None:
    """Refuse a log of too many distinct batches.

    They are counted by their text, since building that many ops only to refuse them would take many
    seconds.
    """
    seen = set()
    for text in file.lines():
        seen.add(hash(";".join(_LENGTHS.findall(text)).replace(" ", "")))
        if len(seen) > MAX_OPS + 1:  # one more for the lines without lengths
            raise too_many_ops()


def _is_header(fields: dict[str, Any], soc: object) -> bool:
    describes_attention = fields.get("kind", "attention") == "attention"
    return describes_attention and "kv_lens" not in fields and bool(soc or "q_heads" in fields)


def _with_header(fields: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """The header's count is the layers that run each batch, so the two counts multiply."""
    if "kind" in fields:
        return fields
    whole = {"kind": "attention", **header, **fields}
    if type(header.get("count")) is int and type(fields.get("count")) is int:
        whole["count"] = header["count"] * fields["count"]
    return whole


def _objects(file: TextFile, skipped: list[Skipped]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Adds a torn last line to `skipped`."""
    torn_line = 0
    for line, text in enumerate(file.lines(), 1):
        if not text.strip():
            continue
        if torn_line:
            fix = "write one JSON object on each line, or delete the line"
            raise InputError("this is not valid JSON", fix, f"line {torn_line}")
        try:
            with located(place=f"line {line}"):
                fields = _parse_line(text)
        except json.JSONDecodeError:
            torn_line = line
            continue
        yield line, {key: value for key, value in fields.items() if key not in _LOGGER_KEYS}
    if torn_line:
        reason = f"line {torn_line}, the last, is cut off or is not valid JSON"
        skipped.append(Skipped("unreadable row", 1, 0.0, reason))
        logger.warning("%s: %s; the other lines are used", file.path, reason)


def _parse_line(text: str) -> dict[str, Any]:
    """The json module is far quicker than `parse_document`, but knows no limit on nesting."""
    try:
        fields = json.loads(text, object_pairs_hook=_unique_keys, parse_float=plain_value)
    except (InputError, json.JSONDecodeError):
        raise
    except (ValueError, RecursionError):
        raise InputError("a number is too long, or brackets nest too deep", "mend it") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        try:
            parse_document(text)
        except InputError as error:
            raise InputError(error.problem, error.fix) from None
    if not isinstance(fields, dict):
        raise InputError("this is not a JSON object", 'write {"q_lens": 1, "kv_lens": [950, 4096]}')
    return fields


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"the key {key[:60]!r} is repeated", "keep one")
        fields[key] = value
    return fields
