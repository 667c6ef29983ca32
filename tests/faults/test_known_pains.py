"""Failures that users of other tuners have reported, and that no other file covers."""

import subprocess
import sys
from dataclasses import replace

import pytest

import tilefwk
from support.cli import ADD, ATTENTION, MATMUL, run, write_ops
from tilefwk.base.errors import TilefwkError
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.storage.database import Database
from tilefwk.upkeep.verification import verify_store

LONG_DECODE = ATTENTION | {"q_lens": 1, "kv_lens": [30_000], "kv_heads": 1}


def tune(workload, **options):
    return tilefwk.tune(workload, direct=True, trials=0, evaluations=30, **options)


def test_a_fresh_process_is_served_the_very_bytes_that_tuning_checked(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr("tilefwk.tuning.kernel.check_launch", lambda _, each: checked.append(each))
    tune(tilefwk.load(path := write_ops(tmp_path)))
    program = f"""
import tilefwk
for op in tilefwk.load({str(path)!r}).ops:
    print(tilefwk.open_cache().lookup(op, "910B2").launch.to_bytes().hex())
"""
    served = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert served == [launch.to_bytes().hex() for launch in checked]
    assert len(served) == 3


def test_input_edited_during_a_tune_is_not_stored_under_its_old_hash(tmp_path):
    inputs = [[96, 700], [96, 700]]
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL]))
    workload = replace(workload, ops=(tilefwk.make_op(**ADD | {"inputs": inputs}),))

    def edit(*_):
        inputs[0][0] = inputs[1][0] = 5
        write_ops(tmp_path, [ADD | {"inputs": inputs}])

    report = tune(workload, progress=edit)
    assert tilefwk.replay(tilefwk.load(workload.path)).kernels[0].is_miss
    original = tilefwk.load(write_ops(tmp_path, [ADD]))
    assert tilefwk.replay(original, strict=True).time_us == report.time_us
    with pytest.raises(ValueError, match="frozen"):
        workload.ops[0].inputs = ()


def test_a_winner_that_leaves_work_undone_is_never_stored(tmp_path, monkeypatch):
    workload = tilefwk.load(write_ops(tmp_path, [ADD]))
    template = type(template_for(workload.ops[0], Target(workload.chip)))
    block_dim = template.block_dim
    monkeypatch.setattr(template, "block_dim", lambda *given: max(1, block_dim(*given) // 2))
    with pytest.raises(TilefwkError, match="unsound"):
        tune(workload)
    with Database() as database:
        assert verify_store(database).checked == 0


def test_one_long_request_is_spread_over_cores_and_their_loads_are_shown(tmp_path):
    path = write_ops(tmp_path, [LONG_DECODE, LONG_DECODE | {"kv_lens": [100]}])
    workload = tilefwk.load(path)
    tune(workload)
    with tilefwk.open_cache() as cache:
        long, short = (cache.lookup(op, workload.soc).launch.block_dim for op in workload.ops)
    assert long > 4 >= short
    assert "per core" in run("explain", path, "--kernel", 1).stdout.lower()


def test_layers_share_one_warm_lookup_that_has_the_workspace_and_asks_no_database(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tilefwk.serving.lookup._BACKGROUND_SECONDS", 600)
    monkeypatch.setattr("tilefwk.serving.lookup._MISS_RECHECK_SECONDS", 600)
    tune(tilefwk.load(write_ops(tmp_path, [LONG_DECODE])))
    with tilefwk.open_cache(read_only=True) as cache:
        first = cache.lookup(tilefwk.make_op(**LONG_DECODE), "910B2")
        monkeypatch.delattr(Database, "rows")
        layers = [tilefwk.make_op(**LONG_DECODE, name=f"layer {each}") for each in range(28)]
        plans = [cache.lookup(op, "910B2") for op in layers]
    assert {(plan.source, plan.launch) for plan in plans} == {("cache", first.launch)}
    assert first.workspace_bytes > 0
