import subprocess
import sys
import threading
from itertools import product

import numba
import numpy as np
import pytest
from hypothesis import given, settings

from support import split_reference as reference
from support.reference import shared
from tilefwk.kinds.attention.order.order_requests import dealer_for
from tilefwk.kinds.attention.order.reordering import reorder
from tilefwk.kinds.indexer.rows import balanced_starts
from tilefwk.split import (
    BlockTimes,
    Loop,
    SplitProblem,
    TileParams,
    compile_splitter,
    describe_grid,
    followed_by,
    policies,
    runner,
    split,
    without_stalls,
)
from tilefwk.split.cases import split_lines


def in_both_forms(work):
    compile_splitter()
    compiled = work()
    with pytest.MonkeyPatch.context() as patch:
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
    grid = reference.row_arrays(problem, params)
    costs = np.random.default_rng(0).integers(1, 10**6, (4, len(grid.row)))
    times = BlockTimes(reference.timed_rows(grid, *costs), np.array([9000, 500, 40]), 3)
    asked = [("vendor", None), ("optimal", None), ("timed", times)]
    compiled, plain = in_both_forms(lambda: [split(*case, 2, *policy) for policy in asked])
    assert compiled == plain
    compiled, plain = in_both_forms(lambda: describe_grid(problem, params))
    assert compiled == plain


def test_both_forms_agree_where_the_bisection_is_long():
    problem = SplitProblem((20, 28), (4_963_653, 140_845_795), kv_heads=7809, group_size=8)
    case = problem, TileParams(64, 198_113_386, 55), 24, 1, "optimal"
    compiled, plain = in_both_forms(lambda: split(*case))
    assert compiled == plain


def test_both_forms_find_the_same_order():
    draw, batches = np.random.default_rng(0), []
    for kv_heads, mode, others in product((1, 3, 8), (0, 3), ((), (2,) * 9 + (300,))):
        dealer = dealer_for("910B2", q_heads=4 * kv_heads, kv_heads=kv_heads, sparse_mode=mode)
        q_lens = (1,) * 37 + others
        batches.append((dealer, q_lens, 512 * draw.integers(1, 20, len(q_lens))))
    compiled, plain = in_both_forms(lambda: [reorder(*each) for each in batches])
    assert compiled == plain
    assert any(each.saved_us > 0 for each in plain)


def test_both_forms_share_the_indexers_rows_alike():
    draw = np.random.default_rng(0)
    loads = [draw.choice([0, 0, 1, 70, 2000], rows) for rows in (1, 2, 3, 9, 40, 900) * 5]
    asked = list(product([np.cumsum([0, *each]) for each in loads], (1, 2, 7, 25)))
    compiled, plain = in_both_forms(lambda: [balanced_starts(*each) for each in asked])
    assert compiled == plain


def test_work_that_will_be_repeated_is_compiled_sooner(monkeypatch):
    monkeypatch.setattr(runner, "_spent_seconds", 0.0)
    monkeypatch.setattr(runner, "_run_in_python", {})
    loop = Loop(lambda: "plain")
    loop.compiled = lambda: "compiled"
    rows = runner.PATIENCE_SECONDS / 10 / runner.SECONDS_PER_ROW
    with followed_by(5):
        assert loop(rows) == "plain"
    with followed_by(20):
        assert loop(rows) == "compiled"
    assert loop(rows) == "plain"


def test_a_servers_call_leaves_compiling_to_another_thread(monkeypatch):
    compile_splitter()
    loop, compilers = Loop(abs), []
    monkeypatch.setattr(runner, "_run_in_python", {})
    monkeypatch.setattr(loop, "compile", lambda _: compilers.append(threading.current_thread()))
    assert without_stalls(loop, 1, -3) == 3
    loop._compiler.join()
    assert compilers == [loop._compiler]
    compile_splitter()
    assert compilers[1:] == [threading.current_thread()]


def python(code):
    command = [sys.executable, "-c", f"import sys\nfrom tilefwk.split import *\n{code}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_small_job_does_not_import_numba():
    job = "split(SplitProblem((1,), (9000,)), TileParams(512, 512), 24, 2)"
    assert python(f"{job}\nprint('numba' in sys.modules)") == "False"


def test_a_second_process_loads_the_compiled_form_from_disk():
    job = "compile_splitter()\nsplit(SplitProblem((1,), (9000,)), TileParams(512, 512), 24, 2)"
    exec(job)
    hits = "sum(sys.modules['tilefwk.split.policies'].make_plan.compiled.stats.cache_hits.values())"
    assert python(f"{job}\nprint({hits})") == "1"


def test_the_compiled_form_takes_over_once_enough_work_is_seen(monkeypatch):
    monkeypatch.setattr(policies.make_plan, "compiled", None)
    monkeypatch.setattr(runner, "_spent_seconds", 0.0)
    problem, params = SplitProblem((1,), (9000,)), TileParams(512, 512)
    before = split(problem, params, 24, 2)
    assert policies.make_plan.compiled is None
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", runner._spent_seconds)
    assert split(problem, params, 24, 2) == before
    assert policies.make_plan.compiled is not None


def test_an_edit_to_a_helper_is_not_hidden_by_the_disk_cache(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from inner import step\ndef entry(x):\n    return step(x)\n"
    )
    job = (
        f"sys.dont_write_bytecode = True\nsys.path.append({str(tmp_path)!r})\nimport outer\n"
        "compile_splitter()\nprint(Loop(outer.entry, [outer.step])(0, 1))"
    )
    for amount in (1, 2):
        (tmp_path / "inner.py").write_text(f"def step(x):\n    return x + {amount}\n")
        assert python(job) == str(1 + amount)


def test_it_compiles_where_no_cache_can_be_written(monkeypatch, tmp_path):
    # A stand-in for make_plan, which is slow to compile. Files sit where each cache would go.
    source = tmp_path / "tiny.py"
    source.write_text("def make_plan(words):\n    return words\n")
    (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    names = {"__name__": "tiny"}
    exec(compile(source.read_text(), source, "exec"), names)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(names["make_plan"])
    compile_splitter()
    loop = Loop(names["make_plan"])
    assert loop(0, np.arange(2)).tolist() == [0, 1]
    assert loop.compiled is not None
