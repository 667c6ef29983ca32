import random
import subprocess
import sys
import time

import pytest
from sqlalchemy import select

import tilefwk
from support.cli import ATTENTION, MATMUL, write_ops
from tilefwk.kinds.attention.planner import Planner
from tilefwk.serving import usage
from tilefwk.serving.neighbors import Family
from tilefwk.storage import usage as stored_usage
from tilefwk.storage.database import Database
from tilefwk.storage.tables import lookups
from tilefwk.storage.usage import costliest_misses

SOC = "910B2"
NEXT_STEP = ATTENTION | {"kv_lens": [300, 2901, 701]}


def tune(tmp_path, *ops):
    return tilefwk.tune(tilefwk.load(write_ops(tmp_path, ops)), direct=True)


def recorded():
    with Database() as database:
        counts = {}
        for row in database.rows(select(lookups)):
            counts[row.source] = counts.get(row.source, 0) + row.count
        return counts, costliest_misses(database, 100)


def test_exact_then_neighbour_then_default_and_it_says_which(tmp_path, database_url):
    (tuned,) = tune(tmp_path, ATTENTION).kernels
    with tilefwk.open_cache() as cache:
        exact, near, unknown = (
            cache.lookup(tilefwk.make_op(**op), SOC) for op in (ATTENTION, NEXT_STEP, MATMUL)
        )
    assert [each.source for each in (exact, near, unknown)] == ["cache", "neighbor", "default"]
    assert (exact.tiling, exact.time_us, exact.hash) == (tuned.tiling, tuned.time_us, tuned.hash)
    assert near.time_us < near.default_us
    assert near.template.faults(near.launch) == []
    assert near.workspace_bytes > 0


def test_a_neighbours_tiling_is_split_anew_for_the_real_lengths(tmp_path):
    tune(tmp_path, ATTENTION)
    longer = tilefwk.make_op(**ATTENTION | {"kv_lens": [300, 4100, 2300]})
    with tilefwk.open_cache() as cache:
        stored, borrowed = (
            cache.lookup(tilefwk.make_op(**ATTENTION), SOC),
            cache.lookup(longer, SOC),
        )
    assert borrowed.template.faults(borrowed.launch) == []
    assert borrowed.template.faults(stored.launch)


def test_another_chip_is_never_a_hit(tmp_path):
    tune(tmp_path, MATMUL)
    op = tilefwk.make_op(**MATMUL)
    with tilefwk.open_cache() as cache:
        sources = [cache.lookup(op, soc).source for soc in (SOC, "910B3", "910B2,hbm_tbps=1", SOC)]
    assert sources == ["cache", "default", "default", "cache"]


def test_a_workloads_soc_names_its_chip_with_its_overrides(tmp_path):
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL], soc="910B4,clock_mhz=1650"))
    tilefwk.tune(workload, direct=True, trials=0)
    with tilefwk.open_cache() as cache:
        assert cache.lookup(workload.ops[0], workload.soc).source == "cache"


def test_an_open_cache_sees_a_miss_turn_into_a_hit(tmp_path, database_url):
    op = tilefwk.make_op(**MATMUL)
    with tilefwk.open_cache() as cache:
        assert cache.lookup(op, SOC).source == "default"
        tune(tmp_path, MATMUL)
        time.sleep(0.06)
        assert cache.lookup(op, SOC).source == "cache"


def test_lookups_are_counted_and_similar_misses_share_a_bucket(tmp_path, database_url):
    tune(tmp_path, MATMUL)
    hit = tilefwk.make_op(**MATMUL)
    with tilefwk.open_cache() as cache:
        for op in [hit] * 500 + [tilefwk.make_op(**each) for each in (ATTENTION, NEXT_STEP)]:
            cache.lookup(op, SOC)
    counts, (miss,) = recorded()
    assert counts == {"cache": 500, "default": 2}
    assert (miss.count, miss.kind) == (2, "attention")
    assert tilefwk.make_op(**miss.request["op"]).kv_lens in [(300, 2900, 700), (300, 2901, 701)]


@pytest.mark.parametrize("bound", [(usage, "MAX_WAITING"), (stored_usage, "MAX_QUEUED_BUCKETS")])
def test_the_queue_of_misses_is_bounded_and_every_miss_is_counted(monkeypatch, database_url, bound):
    monkeypatch.setattr(*bound, 3)
    monkeypatch.setattr("tilefwk.serving.lookup._BACKGROUND_SECONDS", 600)
    with tilefwk.open_cache() as cache:
        for power in range(8):
            cache.lookup(tilefwk.make_op(**MATMUL | {"m": 2**power}), SOC)
    counts, misses = recorded()
    assert (counts, len(misses)) == ({"default": 8}, 3)


@pytest.mark.parametrize("how", ["option", "permissions"])
def test_a_read_only_store_serves_and_is_never_written(tmp_path, home, how):
    tune(tmp_path, MATMUL)
    before = (home / "tilefwk.db").read_bytes()
    if how == "permissions":
        (home / "tilefwk.db").chmod(0o444)
        home.chmod(0o555)
    with tilefwk.open_cache(read_only=how == "option") as cache:
        sources = [cache.lookup(tilefwk.make_op(**op), SOC).source for op in (MATMUL, ATTENTION)]
    assert sources == ["cache", "default"]
    assert (home / "tilefwk.db").read_bytes() == before
    assert recorded() == ({}, [])
    assert how == "option" or [each.name for each in home.iterdir()] == ["tilefwk.db"]


def test_hits_and_their_replay_import_no_heavy_library(tmp_path):
    path = write_ops(tmp_path)
    tilefwk.tune(tilefwk.load(path), direct=True, trials=0)
    program = f"""
import sys, tilefwk
workload = tilefwk.load({str(path)!r})
tilefwk.replay(workload, strict=True)
with tilefwk.open_cache() as cache:
    assert all(cache.lookup(op, workload.soc).source == "cache" for op in workload.ops)
assert tilefwk.tune(workload, trials=0).evaluations == 0
print(*sorted({{"prefect", "optuna", "alembic", "numba", "scipy"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


@pytest.mark.parametrize("pins", [({"cores": 7}, {"cores": 9}), ({}, {"cores": 9})])
def test_ops_that_differ_only_in_their_pin_share_no_plan(pins):
    with tilefwk.open_cache() as cache:
        one, other, again = (
            cache.lookup(tilefwk.make_op(**ATTENTION, tiling=pin), SOC) for pin in (*pins, pins[1])
        )
    assert one.tiling["cores"] != other.tiling["cores"] == 9
    assert again is other


def test_a_server_reaches_the_compiled_splitter_on_another_thread():
    program = f"""
import sys, threading, tilefwk
from tilefwk.split import policies, runner
runner.BACKGROUND_PATIENCE_SECONDS = 0.0
threads = set()
sys.addaudithook(
    lambda event, given: event == "import" and given[0] == "numba"
    and threads.add(threading.current_thread() is threading.main_thread())
)
cache, step = tilefwk.open_cache(read_only=True), 0
def launch(step):
    op = tilefwk.make_op(**{ATTENTION!r} | {{"kv_lens": [300, 2900 + step, 700]}})
    return cache.lookup(op, "910B2").launch
first = launch(0)
while not policies.make_plan.compiled:
    launch(step := step + 1)
    threading.Event().wait(0.02)
cache = tilefwk.open_cache(read_only=True)
print(threads, launch(0) == first)
"""
    command = [sys.executable, "-P", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.strip() == "{False} True", done.stderr


def test_an_offer_that_all_like_shapes_agree_on_is_served_untimed(tmp_path, monkeypatch):
    draw = random.Random(0)
    heads = {"kind": "attention", "q_heads": 16, "kv_heads": 4, "head_dim": 128, "page_size": 128}

    def batch(count=64):
        return heads | {"q_lens": 1, "kv_lens": [draw.randint(64, 300) for _ in range(count)]}

    tune(tmp_path, *(batch() for _ in range(16)))
    timed, time_us = [], Planner.time_us
    monkeypatch.setattr(Planner, "time_us", lambda *each: timed.append(1) or time_us(*each))
    with tilefwk.open_cache(read_only=True) as cache:
        plans = [cache.lookup(tilefwk.make_op(**batch()), SOC) for _ in range(8)]
        assert not timed
        cache.lookup(tilefwk.make_op(**batch(200)), SOC)
        assert timed
    for plan in plans:
        assert plan.template.faults(plan.launch) == []
        assert plan.default_us - plan.time_us > plan.saved_us / 2 > 0


def test_an_agreement_reaches_no_shape_whose_nearest_relatives_disagree():
    draw, reached = random.Random(0), 0
    sizes = [[draw.uniform(100, 300) for _ in range(2)] for _ in range(400)]
    rows = [
        (str(at), str(size), "wide" if size[0] > 200 else "low", "1", str(1 + at % 50))
        for at, size in enumerate(sizes)
    ]
    family = Family(rows, 2)

    def winning_tilings(size):
        nearest, distance = family.nearest(size)
        return {text if time < default else None for _, text, time, default in nearest}, distance

    for size in sizes:
        texts, distance = winning_tilings(size)
        if None not in texts:
            family.note_agreement(size, distance, texts)
            others = ([each * draw.uniform(0.95, 1.05) for each in size] for _ in range(10))
            for other in filter(family.agreement.reaches, others):
                assert winning_tilings(other)[0] <= texts
                savings_us = [default - time for *_, time, default in family.nearest(other)[0]]
                assert 0 < family.agreement.saved_us <= min(savings_us)
                reached += 1
    assert reached > 100
