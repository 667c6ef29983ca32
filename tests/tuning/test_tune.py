import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

import tilefwk
from support.cli import ADD, ATTENTION, MATMUL, write_ops
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.search.settings import SearchSettings
from tilefwk.serving.plans.keys import function_key
from tilefwk.storage.database import Database
from tilefwk.storage.runs import read_runs
from tilefwk.storage.searches import read_searches
from tilefwk.storage.tables import results
from tilefwk.tuning.kernel import KernelJob, tune_kernel


@pytest.fixture
def workload(tmp_path):
    return tilefwk.load(write_ops(tmp_path, [ADD, MATMUL, ATTENTION, ADD | {"name": "again"}]))


def tune(workload, **options):
    return tilefwk.tune(workload, direct=True, **options)


def winners(report):
    return [(kernel.tiling, kernel.time_us) for kernel in report.kernels]


@pytest.mark.parametrize("algo", ["core_select", "pruning"])
def test_a_second_run_makes_no_evaluation(workload, algo):
    first, second = tune(workload, algo=algo), tune(workload, algo=algo)
    assert first.evaluations > 0 == second.evaluations
    assert [{k.source for k in each.kernels} for each in (first, second)] == [{"tuned"}, {"cache"}]
    assert winners(first) == winners(second)
    assert first.flag_study == second.flag_study
    assert first.time_us < first.default_us


def test_a_new_search_runs_and_the_better_result_stays(workload, database_url):
    good = tune(workload)
    poor = tune(workload, trials=0, evaluations=1)
    assert poor.evaluations > 0
    assert winners(poor) == winners(good)


def test_the_default_wins_ties(workload):
    for kernel in tune(workload, trials=0, evaluations=1).kernels:
        assert (kernel.time_us, kernel.apply) == (kernel.default_us, "none")


def test_a_larger_step_max_means_fewer_candidates(tmp_path):
    workload = tilefwk.load(write_ops(tmp_path, [ADD | {"inputs": [[3000], [3000]]}]))
    fine, coarse = (tune(workload, algo="pruning", step_max=n, trials=0) for n in (16, 512))
    assert fine.evaluations > coarse.evaluations > 0


def test_options_outrank_the_environment(workload, monkeypatch):
    monkeypatch.setenv("AUTOFUSE_DFX_FLAGS", "--autofuse_pgo_algo=pruning;--autofuse_pgo_topn=2")
    kernel = tune(workload, trials=0).kernels[1]
    tune(workload, trials=0, algo="core_select")
    with Database() as database:
        searches = read_searches(database, kernel.hash)
    assert [search.settings["algo"] for search in searches] == ["pruning", "core_select"]
    assert [len(search.summary["finalists"]) for search in searches] == [2, 2]


def test_winners_are_the_same_for_any_number_of_workers(workload, tmp_path):
    alone, shared = (tune(workload, workers=n, url=f"sqlite:///{tmp_path}/{n}.db") for n in (1, 2))
    assert alone == shared


def test_runs_results_and_trials_are_stored(workload, database_url):
    report = tune(workload)
    with Database() as database:
        (run,) = read_runs(database, most=5)
        rows = database.rows(select(results).order_by(results.c.position))
        (search,) = read_searches(database, report.kernels[2].hash)
    assert (run.status, run.kernels_searched) == ("completed", 3)
    assert (run.evaluations, run.time_us) == (report.evaluations, report.time_us)
    assert [(row.tiling, row.time_us) for row in rows] == winners(report)
    assert {"start", "optuna"} <= {trial["origin"] for trial in search.trials}


def test_the_flag_string_gives_the_gain_that_is_reported_for_it(tmp_path, monkeypatch, caplog):
    ops = [ADD | {"inputs": [[size], [size]], "count": 3} for size in (2000, 50_000, 900_000)]
    workload = tilefwk.load(write_ops(tmp_path, ops))
    report = tune(workload)
    study = report.flag_study
    assert (study.autofuse_kernels, study.default_us) == (3, pytest.approx(report.default_us))
    assert study.time_us < study.default_us
    monkeypatch.setenv("AUTOFUSE_DFX_FLAGS", report.autofuse_dfx_flags)
    assert tilefwk.estimate(workload).time_us == pytest.approx(study.time_us)
    assert not caplog.records


def test_a_flag_study_that_was_cut_short_is_not_taken_for_a_whole_one(tmp_path):
    ops = [ADD | {"inputs": [[size], [size]]} for size in (2000, 50_000, 900_000)]
    workload = tilefwk.load(write_ops(tmp_path, ops))
    hasty = tune(workload, seconds=1e-9).flag_study
    assert tune(workload).flag_study.time_us < hasty.time_us


def test_there_is_no_flag_string_without_vector_kernels(tmp_path):
    assert tune(tilefwk.load(write_ops(tmp_path, [MATMUL]))).autofuse_dfx_flags is None


def test_an_illegal_pin_stops_the_run_before_any_search(tmp_path, home):
    pinned = MATMUL | {"tiling": {"base_m": 512, "base_n": 512}}
    with pytest.raises(tilefwk.InputError, match=r"workload\.json.*ops\[1\].*illegal.*nearest"):
        tune(tilefwk.load(write_ops(tmp_path, [ADD, pinned])))
    assert not home.exists()


sizes = st.integers(1, 3000)
ops = st.one_of(
    st.builds(lambda m, n, k: MATMUL | {"m": m, "n": n, "k": k}, sizes, sizes, sizes),
    st.builds(
        lambda op, rows, cols: {
            "kind": "vector",
            "op": op,
            "dtype": "fp32",
            "inputs": [[rows, cols]],
        },
        st.sampled_from(["Exp", "SoftmaxV2", "ReduceSum", "Gelu"]),
        sizes,
        sizes,
    ),
    st.builds(
        lambda lengths, mode: (
            ATTENTION
            | {"q_lens": [min(each) for each in lengths], "sparse_mode": mode}
            | {"kv_lens": [max(each) for each in lengths]}
        ),
        st.lists(st.tuples(st.integers(0, 300), sizes), min_size=1, max_size=4),
        st.sampled_from([0, 2, 3]),
    ),
)


@settings(max_examples=40)
@given(ops, st.sampled_from(["910B4", "950PR"]), st.sampled_from(["core_select", "pruning"]))
def test_every_winner_is_legal_whole_and_no_worse_than_the_default(fields, soc, algo):
    op, target = tilefwk.make_op(**fields), Target(find_chip(soc))
    search = SearchSettings(algo, trials=2, evaluations=60)
    entry = tune_kernel(KernelJob(op, target, function_key(op, target), search)).entry
    template = template_for(op, target)
    launch = template.launch(pinned_tiling(template, entry.tiling))
    assert launch.to_bytes() in entry.value.bins
    assert template.faults(launch) == []
    assert entry.bound_us <= entry.time_us <= entry.default_us
