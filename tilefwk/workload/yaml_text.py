"""A workload's fields as YAML that reads well."""

import re
from typing import Any

import yaml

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
