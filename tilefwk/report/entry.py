"""A stored entry, and the reason for a miss, as the `cache` commands print them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tilefwk.cache.blobs import callee_of, decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.launch import LaunchRecord
from tilefwk.report.text import printable, tiling_text
from tilefwk.serving.why import Reason
from tilefwk.storage.searches import SearchRecord

_LONGEST_VALUE = 200  # characters; `--json` has the whole


def entry_fields(entry: Entry, searches: Sequence[SearchRecord]) -> dict[str, Any]:
    function, problem = decode_function(entry.value), entry.key.fields()
    launches = [LaunchRecord.from_bytes(each) for each in function.programs if not callee_of(each)]
    return {
        "hash": entry.key.hash,
        "name": entry.name,
        "soc": problem["chip"]["name"],
        "timing": entry.key.timing,
        "timer": entry.key.timer,
        "op": problem["op"],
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
        for part in value if isinstance(value, list) else [value]:
            if part != {}:
                yield printable(f"{name:11} {_short(part)}")


def miss_lines(name: str, reason: Reason) -> Iterator[str]:
    nearest = f" ({reason.nearest_name}, {reason.nearest_hash})" if reason.nearest_hash else ""
    yield printable(f"{name}: {reason.text}{nearest}")
    for each in reason.differences:
        yield printable(f"  {each.field}: {_short(each.wanted)} here, {_short(each.stored)} there")


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return tiling_text({name: _short(part) for name, part in value.items()})
    text = f"{value:.3f}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
