"""The JSON table by shape bucket, and the CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from tilefwk.cache.key import canonical_json
from tilefwk.report.export.kernels import STATUS_NOTES, Exported, timing_text
from tilefwk.report.text import inert_cell, printable, tiling_text

TABLE_VERSION = 1
_GUARANTEE = (
    "Find the bucket whose `match` equals your op's fields and whose `sizes` ranges, both ends "
    "included, hold your op's sizes. `size_meanings` defines those.",
    "An entry is checked, and timed, only for its own `op` on this `soc`.",
    "A bucket only says that shapes are alike. A tiling that is legal for one shape may be illegal "
    "or slower for another in the same bucket: check it against your kernel's limits first.",
    "`tiling_data_hex`, `tiling_key`, `block_dim` and `workspace_bytes` never carry over to "
    "another shape.",
)


def json_table(kernels: Sequence[Exported], soc: str) -> str:
    buckets: dict[str, dict[str, Any]] = {}
    meanings: dict[str, dict[str, str]] = {}
    for kernel in kernels:
        op = kernel.plan.op
        identity, own_meanings = op.identity(), op.size_meanings()
        sizes = dict(zip(own_meanings, op.sizes(), strict=True))
        place = {
            "match": op.family(identity),
            "sizes": {name: _bucket(n) for name, n in sizes.items()},
        }
        bucket = buckets.setdefault(canonical_json(place), place | {"entries": []})
        own = {"op": identity, "tiling_data_hex": kernel.plan.launch.tiling_data.hex()}
        meanings.setdefault(op.kind, {}).update(own_meanings)
        bucket["entries"].append(kernel.facts() | own)
    table = {
        "format": "tilefwk tiling table",
        "version": TABLE_VERSION,
        "soc": soc,
        "timing": timing_text(kernels),
        "guarantee": _GUARANTEE,
        "notes": STATUS_NOTES,
        "size_meanings": meanings,
        "buckets": list(buckets.values()),
    }
    text = to_json(table, indent=1).decode()  # json.dumps indents in Python, ten times slower
    if not text.isascii():
        text = re.sub("[^\0-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
    return text.replace("\x7f", "\\u007f") + "\n"


def csv_table(kernels: Sequence[Exported], soc: str) -> str:
    rows = []
    for kernel in kernels:
        facts = kernel.facts()
        least, most = facts.pop("gain_range") or (None, None)
        facts |= {"soc": soc, "gain_least": least, "gain_most": most}
        del facts["order"]  # the tiling has it
        facts["tiling"] = tiling_text(facts.pop("tiling"))
        rows.append({name: _cell(value) for name, value in facts.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _bucket(size: float) -> tuple[int, int]:
    """Up to the next power of two, from just above the one before."""
    most = 1 << max(math.ceil(size) - 1, 0).bit_length()
    return (most // 2 + 1 if most > 1 else 0), most


def _cell(value: object) -> object:
    if isinstance(value, str):
        return inert_cell(printable(value))
    return round(value, 4) if isinstance(value, float) else value
