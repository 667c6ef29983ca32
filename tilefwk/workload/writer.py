"""Write any workload as a file that people can edit, and that loads back to equal ops."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from tilefwk.errors import InputError
from tilefwk.ops.record import Op
from tilefwk.workload.record import Workload

_WIDTH = 100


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


def write_workload(workload: Workload, path: str | os.PathLike[str]) -> None:
    """Writes YAML, or JSON where the name ends in .json."""
    path = Path(path)
    document: dict[str, Any] = {
        "soc": workload.soc,
        "ops": [_fields(op) for op in workload.ops],
    }
    if workload.skipped:
        document["skipped"] = [asdict(entry) for entry in workload.skipped]
    text = json.dumps(document, indent=1) if path.suffix.lower() == ".json" else _yaml(document)
    try:
        if path.exists() and Path(workload.path).exists() and path.samefile(workload.path):
            raise InputError("this is the input itself", "choose another name", file=str(path))
        path.write_text(text.rstrip("\n") + "\n", encoding="utf-8")
    except OSError as error:
        problem = f"cannot be written ({error.strerror})"
        raise InputError(problem, "check the folder", file=str(path)) from None


def _fields(op: Op) -> dict[str, Any]:
    """Without the defaults, but for the dtype; the problem first, then where it came from."""
    fields = op.model_dump(mode="json", include={"dtype"})
    fields |= op.model_dump(mode="json", exclude_defaults=True)
    if isinstance(dtypes := fields.get("dtype"), list) and len(set(dtypes)) == 1:
        fields["dtype"] = dtypes[0]
    name = {"name": fields.pop("name")} if op.name else {}
    last = {key: fields.pop(key) for key in Op.model_fields if key in fields}
    return name | {"kind": op.kind} | fields | last


def _yaml(document: dict[str, Any]) -> str:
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
