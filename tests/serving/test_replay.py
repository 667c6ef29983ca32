from dataclasses import replace

import pytest
from sqlalchemy import update

import tilefwk
from support.cli import ADD, ATTENTION, MATMUL, write_ops
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.protocols import Modelled
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import plan_of, untuned_plan
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries
from tilefwk.storage.tables import entries
from tilefwk.upkeep.verification import verify_store

EACH_KIND = pytest.mark.parametrize("op", [ADD, MATMUL, ATTENTION], ids=lambda op: op["kind"])


def tuned(tmp_path, *ops):
    workload = tilefwk.load(write_ops(tmp_path, ops))
    return workload, tilefwk.tune(workload, direct=True, trials=0)


def swap_launch(workload, **changes):
    """Store other blobs under the entry's own manifest, as if they were what had been tuned."""
    default = untuned_plan(workload.ops[0], Target(workload.chip))
    template = default.template
    cores = next(p.name for p in template.parameters if p.name in ("cores", "block_dim"))
    other = plan_of(template, default.key, template.complete({cores: 2}), "tuned")
    with Database() as database:
        entry = read_entries(database, [default.hash])[default.hash]
        vars(altered := replace(other, launch=replace(other.launch, **changes))).update(
            simulation=other.simulation
        )
        with database.writing() as connection:
            keep_better(connection, [replace(entry, value=altered.blobs())], replace=True)
    return other


@EACH_KIND
def test_the_time_comes_from_the_stored_blobs(tmp_path, op):
    workload, report = tuned(tmp_path, op)
    assert tilefwk.replay(workload, strict=True).time_us == report.time_us
    other = swap_launch(workload)
    (replayed,) = tilefwk.replay(workload, strict=True).kernels
    assert replayed.time_us == other.time_us > report.time_us


def rewrite_entries(report, **changes):
    with Database() as database:
        stored = read_entries(database, [each.hash for each in report.kernels]).values()
        with database.writing() as connection:
            keep_better(connection, [replace(each, **changes) for each in stored], replace=True)


def test_a_replay_simulates_only_an_entry_without_an_outline_to_the_same_end(tmp_path, monkeypatch):
    indexer = {"kind": "sparse_indexer_grad", "layout": "TND", "q_heads": 64, "topk": 1024}
    workload, report = tuned(
        tmp_path, ADD, MATMUL, ATTENTION, indexer | {"q_lens": [300], "kv_lens": [300]}
    )
    with monkeypatch.context() as patch:
        patch.setattr(Modelled, "simulate", lambda *_: pytest.fail("it simulated"))
        outlined = tilefwk.replay(workload, strict=True)
    assert outlined.kernels[-1].references_us
    rewrite_entries(report, outline=[], references_us={}, outline_of="")
    assert tilefwk.replay(workload, strict=True) == outlined


def test_a_stored_time_is_not_believed_once_it_is_replaced(tmp_path):
    workload, report = tuned(tmp_path, MATMUL)
    rewrite_entries(report, time_us=report.time_us / 2)
    assert tilefwk.replay(workload, strict=True).time_us == report.time_us


@pytest.mark.parametrize("change", [{"outline": ["launch", "AIV", 1]}, {"references_us": {"a": 1}}])
def test_verify_holds_an_outline_to_the_simulation(tmp_path, change):
    rewrite_entries(tuned(tmp_path, MATMUL)[1], **change)
    with Database() as database:
        (problem,) = verify_store(database).problems
    assert "not the simulated ones" in problem.what


@EACH_KIND
@pytest.mark.parametrize("change", [{"block_dim": 0}, {"args_format": "{i0*}{t}"}], ids=str)
def test_an_unsound_plan_is_never_served_and_the_next_tune_heals_it(tmp_path, caplog, op, change):
    workload, report = tuned(tmp_path, op)
    swap_launch(workload, **change)
    with pytest.raises(tilefwk.MissError):
        tilefwk.replay(workload, strict=True)
    assert "is damaged" in caplog.text
    assert tilefwk.tune(workload, direct=True, trials=0).evaluations > 0
    assert tilefwk.replay(workload, strict=True).time_us == report.time_us


def test_inputs_bound_in_the_wrong_order_give_a_wrong_result(tmp_path):
    workload, _ = tuned(tmp_path, ADD | {"op": "Sub"})
    assert tilefwk.replay(workload, execute=True).kernels[0].executed == "matches"
    swap_launch(workload, args_format="{i1*}{i0*}{o0*}{ws*}{t}")
    assert tilefwk.replay(workload, execute=True).kernels[0].executed == "differs"


def test_a_hash_collision_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(FunctionKey, "hash", "0" * 16)
    tuned(tmp_path, MATMUL)
    other = tilefwk.load(write_ops(tmp_path, [ADD], name="other.json"))
    assert tilefwk.replay(other).kernels[0].source == "default"


def test_edited_columns_cannot_inflate_a_gain(tmp_path):
    workload, report = tuned(tmp_path, MATMUL)
    with Database() as database, database.writing() as connection:
        connection.execute(update(entries).values(time_us=0.001, default_us=1e6))
    replayed = tilefwk.replay(workload, strict=True)
    assert (replayed.time_us, replayed.default_us) == (report.time_us, report.default_us)


def test_the_baseline_follows_the_current_flags(tmp_path):
    workload, report = tuned(tmp_path, ADD)
    settings = {"att_enable_multicore_ub_tradeoff": True, "att_ub_threshold": 90}
    replayed = tilefwk.replay(workload, strict=True, settings=settings)
    assert replayed.default_us == tilefwk.estimate(workload, settings=settings).default_us
    assert replayed.default_us != report.default_us
    assert replayed.time_us == report.time_us


def test_estimate_touches_no_database_and_agrees_with_tune(tmp_path, home):
    workload = tilefwk.load(write_ops(tmp_path))
    estimated = tilefwk.estimate(workload)
    assert not home.exists()
    assert estimated.time_us == tilefwk.tune(workload, direct=True, trials=0).default_us


def test_a_pinned_tiling_is_timed_as_it_is_and_never_searched(tmp_path):
    workload, report = tuned(tmp_path, ADD | {"tiling": {"block_dim": 2, "tile_cols": 64}})
    (kernel,) = tilefwk.replay(workload, strict=True).kernels
    assert (kernel.source, kernel.tiling["block_dim"], report.evaluations) == ("pinned", 2, 0)
    assert kernel.time_us > kernel.default_us
