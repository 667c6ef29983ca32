"""A stored entry, and the reason for a miss, as the `cache` commands print them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tilefwk.cache.blobs import callee_of, decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.launch import LaunchRecord
from tilefwk.report.text import printable
from tilefwk.serving.plans.keys import whole_op
from tilefwk.storage.search_record import SearchRecord
from tilefwk.upkeep.why import Reason

_LONGEST_VALUE = 200  # characters; `--json` has the whole


def entry_fields(entry: Entry, searches: Sequence[SearchRecord]) -> dict[str, Any]:
    function, problem = decode_function(entry.value), entry.key.fields()
    launches = [LaunchRecord.from_bytes(each) for each in function.programs if not callee_of(each)]
    return {
        "hash": entry.key.hash,
        "name": entry.name,
        "soc": problem["chip"]["name"],
        "timing": entry.key.timing,
        "timer": entry.key.time_source,
        "op": whole_op(entry),
        "settings": problem["settings"],
        "tiling": entry.tiling,
        "default_us": entry.default_us,
        "time_us": entry.time_us,
        "bound_us": entry.bound_us,
        "tasks": len(function.tasks),
        "calls": list(function.callees()),
        "launches": [asdict(each) | {"tiling_data": each.tiling_data.hex()} for each in launches],
        "searches": [each.settings | {"evaluated": each.evaluations} for each in searches],
    }


def entry_lines(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        for part in _op_lines(value) if name == "op" else _listed(value):
            if part != {}:
                yield printable(f"{name:11} {_short(part)}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def miss_lines(name: str, reason: Reason) -> Iterator[str]:
    other_name = f"{reason.nearest_name}, " if reason.nearest_name != name else ""
    nearest = f" ({other_name}{reason.nearest_hash})" if reason.nearest_hash else ""
    yield printable(f"{name}: {reason.text}{nearest}")
    for each in reason.differences:
        yield printable(f"  {each.field}: {_short(each.wanted)} here, {_short(each.stored)} there")


def _op_lines(op: dict[str, Any]) -> Iterator[str]:
    """The plain fields on one line, then a line for each mapping, such as a custom op's rules."""
    given = {name: value for name, value in op.items() if value not in (None, {})}
    yield _short({name: value for name, value in given.items() if not isinstance(value, dict)})
    for name, value in given.items():
        if isinstance(value, dict):
            yield f"{name}: {_short(value)}"


def _field(name: str, value: Any) -> str:
    if name == value:  # a constraint without a name goes by its formula
        return name
    return f"{name}=({_short(value)})" if isinstance(value, dict) else f"{name}={_short(value)}"


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(_field(name, part) for name, part in value.items())
    text = f"{value:.3f}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
