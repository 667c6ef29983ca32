"""Whole steps against published times, and the traffic of the demo."""

import importlib
from statistics import median

import pytest

from support.reference import ROOT, shared
from tilefwk.workload.server.record import STEP_ERROR


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def test_reports_state_the_error_that_whole_steps_have(tool):
    whole_steps = tool("whole_steps")
    shipped = whole_steps.scores(shared("data/serving").parents[1])
    errors = [
        [abs(each.ratio - 1) for each in own] for own in (shipped, whole_steps.held_out(shipped))
    ]
    assert len(shipped) == 33
    assert median(errors[0]) == pytest.approx(STEP_ERROR, abs=0.015)
    assert median(errors[1]) <= whole_steps.TARGET
    assert median(each.ratio for each in shipped) < 1  # so it is a floor


def test_the_example_traffic_is_what_the_published_statistics_give(tool):
    assert (ROOT / "examples/traffic.csv").read_text() == tool("example_traffic").traffic_text()
