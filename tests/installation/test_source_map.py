"""The source is as the architecture page describes it."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    return name if name.startswith("tilefwk") else f"tilefwk.{name}"


def imported_by(path, modules):
    """Yield the modules that a file imports anywhere: also in functions, and for types alone."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{each.name}" for each in node.names)
            yield from (each if each in modules else node.module for each in members)


def test_no_modules_import_each_other_in_a_cycle():
    paths = [path for top in ("tilefwk", "flows", "storage") for path in (ROOT / top).rglob("*.py")]
    modules = {module_name(path): path for path in paths}
    imports = {name: set(imported_by(path, modules)) - {name} for name, path in modules.items()}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which names one
    assert order.index("tilefwk.base.errors") < order.index("tilefwk.cli.main")


def test_every_path_on_the_architecture_page_exists():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    paths = re.findall(r"`([\w.]+(?:/[\w.]+)+)`", page)
    missing = [
        path
        for path in paths
        if not path.startswith("..")
        and not any((top / path).exists() for top in (ROOT, ROOT / "tilefwk"))
    ]
    assert paths and not missing
