"""Write any workload as a file that people can edit, and that loads back to equal ops."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from tilefwk.base.files import write_output
from tilefwk.kinds.record import Op
from tilefwk.workload.record import Workload

_WIDTH = 100


def write_workload(workload: Workload, path: str | os.PathLike[str]) -> None:
    """Writes YAML, or JSON where the name ends in .json."""
    from tilefwk.workload.writer import yaml_text

    path = Path(path)
    document: dict[str, Any] = {"soc": workload.soc}
    if workload.memory:  # the capacity is that of whichever chip the file is read for
        document["memory"] = asdict(workload.memory)
        del document["memory"]["capacity_bytes"]
    if workload.profiled_steps or workload.profiled_ranks > 1:
        counts = {"steps": workload.profiled_steps, "ranks": workload.profiled_ranks}
        document["profiled"] = {name: count for name, count in counts.items() if count}
    if workload.is_run:
        document["whole_run"] = True
    document["ops"] = [_fields(op) for op in workload.ops]
    if workload.skipped:
        document["skipped"] = [
            {key: value for key, value in asdict(entry).items() if value != ()}
            for entry in workload.skipped
        ]
    text = json.dumps(document, indent=1) if path.suffix.lower() == ".json" else yaml_text(document)
    write_output(path, (text.rstrip("\n") + "\n").encode(), [Path(workload.path)])


def _fields(op: Op) -> dict[str, Any]:
    """Return an op's fields without the defaults, but for the dtype.

    The problem comes first, then where it came from.
    """
    fields = op.model_dump(mode="json", include={"dtype"})
    fields |= op.model_dump(mode="json", exclude_defaults=True)
    if isinstance(dtypes := fields.get("dtype"), list) and len(set(dtypes)) == 1:
        fields["dtype"] = dtypes[0]
    name = {"name": fields.pop("name")} if op.name else {}
    last = {key: fields.pop(key) for key in Op.model_fields if key in fields}
    return name | {"kind": op.kind} | fields | last


class _Dumper(yaml.SafeDumper):
    """Quotes all text that starts like a number or reads as a word of YAML, in any case."""


def _represent_list(dumper: yaml.SafeDumper, items: list[Any]) -> yaml.Node:
    """Shapes and lengths stay on one line; ops and sentences get a line each."""
    inline = not any(
        isinstance(item, dict) or (type(item) is str and " " in item) for item in items
    )
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=inline)


_Dumper.add_representer(list, _represent_list)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"(?i)[-+.]?[0-9]|(true|false|null)$"), None
)


def yaml_text(document: dict[str, Any]) -> str:
    notes = {
        "ops": "# `assumed` lists what the input did not record: check it, and edit the op.",
        "skipped": "# What became no op. It is listed in reports, and never tuned.",
    }
    parts = []
    for key, value in document.items():
        if key in notes:
            parts.append(f"\n{notes[key]}\n")
        flow_style = None if key in notes and value else False
        parts.append(
            yaml.dump(
                {key: value},
                Dumper=_Dumper,
                sort_keys=False,
                allow_unicode=True,
                default_flow_style=flow_style,
                width=_WIDTH,
            )
        )
    return "".join(parts)
