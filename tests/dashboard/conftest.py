import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

import tilefwk
from support.browser import OFFLINE
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, write_ops
from support.dashboard import FORMULA_NAME, MARKUP_NAME, client_of, tune

OPS = [
    ADD | {"name": MARKUP_NAME, "count": 3},
    MATMUL | {"name": FORMULA_NAME},
    ATTENTION | {"name": "attention"},
    GRAPH | {"name": "graph"},
    MATMUL | {"name": "pinned", "m": 64, "tiling": {"cores": 2}},
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE.split())


@pytest.fixture(scope="session")
def _original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    url = f"sqlite:///{folder}/store.db"
    report = tune(folder, OPS, url=url)
    with_a_miss = write_ops(folder, [*OPS, ADD | {"op": "Mul", "name": "never tuned"}])
    tilefwk.replay(tilefwk.load(with_a_miss), url=url)
    return folder, report


@pytest.fixture
def tuned(_original, tmp_path, monkeypatch):
    """A store after one tune, and one replay with four hits and a miss."""
    folder, report = _original
    url = f"sqlite:///{shutil.copytree(folder, tmp_path / 'copy')}/store.db"
    monkeypatch.setenv("TILEFWK_DB", url)
    kernels = {kernel.name: kernel for kernel in report.kernels}
    return SimpleNamespace(url=url, report=report, kernels=kernels, client=client_of(url))
