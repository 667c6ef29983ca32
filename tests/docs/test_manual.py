"""The manual's commands, programs and workloads run as written, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilefwk
from support.reference import ROOT
from tilefwk.cli.examples import examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def pages_with(*languages):
    chosen = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.stem)


@pages_with("sh", "python")
def test_commands_and_programs_run_in_order(page, tmp_path):
    examples(tmp_path / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in blocks(page, "sh", "python"):
        shell = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable, "-P"]
        done = subprocess.run([*shell, "-c", text], cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0, f"{text}\n{done.stderr.decode()}"


@pages_with("yaml")
def test_workloads_load(page, tmp_path):
    for _, text in blocks(page, "yaml"):
        path = tmp_path / "workload.yaml"
        path.write_text(text if "ops:" in text else f"ops:\n{text}")
        assert tilefwk.load(path, soc="910B2").ops


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_python_page_names_the_whole_public_interface():
    page = (ROOT / "docs/python.md").read_text()
    for name in tilefwk.__all__:
        assert f"`{name}" in page
        assert callable(getattr(tilefwk, name))
