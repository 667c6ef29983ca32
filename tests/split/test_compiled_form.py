import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given, settings

from support import split_reference as reference
from support.reference import shared
from tilefwk.split import (
    BlockTimes,
    SplitProblem,
    TileParams,
    compile_splitter,
    describe_grid,
    loops,
    runner,
    split,
)
from tilefwk.split.cases import split_lines


def in_both_forms(work):
    compile_splitter()
    compiled = work()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_compiled", None)
        patch.setattr(runner, "PATIENCE_SECONDS", np.inf)
        return compiled, work()


@pytest.mark.parametrize("policy", ["vendor", "optimal"])
def test_both_forms_agree_on_the_vendor_vectors(policy):
    path = shared("vectors/split_vectors.jsonl")
    compiled, plain = in_both_forms(lambda: list(split_lines(path, policy)))
    assert compiled == plain


@settings(max_examples=100)
@given(reference.small_cases())
def test_both_forms_agree_under_every_policy(case):
    problem, params, _ = case
    grid = describe_grid(problem, params)
    times = BlockTimes(grid, *np.random.default_rng(0).random((4, len(grid.row))), max_parts=3)
    asked = [("vendor", None), ("optimal", None), ("timed", times)]
    compiled, plain = in_both_forms(lambda: [split(*case, 2, *policy) for policy in asked])
    assert compiled == plain


def python(code):
    command = [sys.executable, "-c", f"import sys\nfrom tilefwk.split import *\n{code}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_small_job_does_not_import_numba():
    job = "split(SplitProblem((1,), (9000,)), TileParams(512, 512), 24, 2)"
    assert python(f"{job}\nprint('numba' in sys.modules)") == "False"


def test_a_second_process_loads_the_compiled_form_from_disk():
    compile_splitter()
    hits = "sum(sys.modules['tilefwk.split.runner']._compiled.stats.cache_hits.values())"
    assert python(f"compile_splitter()\nprint({hits})") == "1"


def test_the_compiled_form_takes_over_once_enough_work_is_seen(monkeypatch):
    monkeypatch.setattr(runner, "_compiled", None)
    monkeypatch.setattr(runner, "_spent_seconds", 0.0)
    problem, params = SplitProblem((1,), (9000,)), TileParams(512, 512)
    before = split(problem, params, 24, 2)
    assert runner._compiled is None
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", runner._spent_seconds)
    assert split(problem, params, 24, 2) == before
    assert runner._compiled is not None


def test_it_compiles_where_no_cache_can_be_written(monkeypatch, tmp_path):
    # A stand-in for make_plan, which is slow to compile. Files sit where each cache would go.
    source = tmp_path / "tiny.py"
    source.write_text("def make_plan(words, rows, m, s, f, c, r, p, slack):\n    return words\n")
    (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    names = {"__name__": "tiny"}
    exec(compile(source.read_text(), source, "exec"), names)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(names["make_plan"])
    monkeypatch.setattr(loops, "make_plan", names["make_plan"])
    monkeypatch.setattr(runner, "_compiled", None)
    compile_splitter()
    assert runner.run(np.arange(2), runner.NO_ROWS, 0, *[1] * 7) == (0, 1)
