"""What programs can rely on, as a list of names: arguments, flags, JSON keys and routes.

Usage, with a released tilefwk installed: python tools/dump_surface.py > FILE
A test holds today's surface to each file in tests/fixtures/surfaces.
"""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import typer.main

import tilefwk
from tilefwk.cli.main import build_app
from tilefwk.dashboard.app import create_app

_DOCUMENTED = [
    "tilefwk.split.compile_splitter",
    "tilefwk.search.journal.write_journal",
    "tilefwk.workload.workload_from_model",
    "tilefwk.workload.ServingShape",
]
_MATMUL = {"kind": "matmul", "name": "mm", "dtype": "bf16", "m": 64, "n": 256, "k": 512}
_JSON_COMMANDS = [
    "tune in.json --direct",
    "replay in.json",
    "explain in.json",
    "explain in.json --kernel mm",
    "cache list",
    "cache stats",
    "cache verify",
    "runs",
]
_FREE_KEYS = {"tiling", "default_tiling", "references_us", "rejected", "pipe_us", "op"}


def python_names():
    for name in [f"tilefwk.{each}" for each in tilefwk.__all__] + _DOCUMENTED:
        module, _, attribute = name.rpartition(".")
        value = getattr(import_module(module), attribute)
        yield name
        if not name.endswith("Error"):
            for at, each in enumerate(inspect.signature(value).parameters.values()):
                is_positional = each.kind is each.POSITIONAL_OR_KEYWORD
                yield f"{name}({each.name}{f' at {at}' if is_positional else ''})"


def flags(command, name="tilefwk"):
    yield name
    yield from (f"{name} {flag}" for each in command.params for flag in each.opts if "-" in flag)
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{name} {word}")


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in _FREE_KEYS:
                yield from keys(item, f"{path}.{key}")


def json_keys(folder):
    Path(folder, "in.json").write_text(json.dumps({"soc": "950PR", "ops": [_MATMUL]}))
    for command in _JSON_COMMANDS:
        words = [Path(sys.executable).with_name("tilefwk"), *command.split(), "--json"]
        done = subprocess.run(words, cwd=folder, capture_output=True, check=True)
        yield from keys(json.loads(done.stdout), f"{command} --json: ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TILEFWK_HOME"] = scratch
        names = {*python_names(), *flags(typer.main.get_command(build_app())), *json_keys(scratch)}
        names |= {f"GET {path}" for path in create_app().openapi()["paths"]}
    print("\n".join(sorted(names)))
