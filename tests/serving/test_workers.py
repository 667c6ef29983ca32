"""A server's worker processes, which share one open cache and one store."""

import subprocess
import sys

import pytest

from tilefwk.storage.database import Database
from tilefwk.storage.inventory import count_entries, count_lookups
from tilefwk.storage.usage import costliest_misses, read_counters
from tilefwk.upkeep.verification import verify_store

PRELUDE = """
import multiprocessing, os, sys, time, tilefwk
def op(m): return tilefwk.make_op(kind="matmul", dtype="bf16", m=m, n=512, k=1024)
def tune(ms): tilefwk.tune(tilefwk.make_workload(map(op, ms), "910B2"), direct=True, trials=0)
def await_hit(cache, m):
    deadline = time.monotonic() + 100
    while cache.lookup(op(m), "910B2").source != "cache":
        assert time.monotonic() < deadline
        time.sleep(0.02)
"""


def run_program(folder, text):
    """It returns once all children have closed their output too."""
    (program := folder / "server.py").write_text(PRELUDE + text)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def sound_entries():
    with Database() as database:
        assert verify_store(database).problems == ()
        return sum(group["entries"] for group in count_entries(database))


FORK = """
tune([16])
cache = tilefwk.open_cache()
cache.lookup(op(17), "910B2"); time.sleep(1.3)  # the miss is written
is_child = os.fork() == 0
if is_child == ({leaver!r} == "child"):
    time.sleep(1.3); cache.close(); tune(range(32, 192, 16))
else:
    for step in range(15):
        cache.lookup(op(1000 + 37 * step), "910B2"); time.sleep(0.1)
    await_hit(cache, 176); cache.close(); print("seen")
"""


@pytest.mark.parametrize("leaver", ["parent", "child"])
def test_a_cache_survives_a_fork_whichever_process_ends_first(tmp_path, database_url, leaver):
    assert run_program(tmp_path, FORK.format(leaver=leaver)) == "seen\n"
    assert sound_entries() == 11


EIGHT_WORKERS = """
def work(rank):  # it never closes the cache
    hit = op(16)
    for step in range(300):
        assert cache.lookup(hit, "910B2").source == "cache"
        cache.lookup(op(1001 + 600 * rank + 2 * step), "910B2")
        cache.count("steps"); cache.count("saved_us", 0.5)
        time.sleep(0.005)

tune([16])
cache = tilefwk.open_cache()
cache.lookup(op(16), "910B2"); cache.count("steps")
workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(8)]
for worker in workers: worker.start()
tune(range(32, 512, 16))
for worker in workers: worker.join()
sys.exit(any(worker.exitcode for worker in workers))
"""


def test_eight_workers_beside_a_tune_lose_no_count_and_no_miss(tmp_path, database_url):
    run_program(tmp_path, EIGHT_WORKERS)
    with Database() as database:
        counts = count_lookups(database)
        assert (counts.pop("cache"), sum(counts.values())) == (2401, 2400)
        assert sum(miss.count for miss in costliest_misses(database, 1000)) == 2400
        assert read_counters(database) == {"saved_us": 1200, "steps": 2401}
    assert sound_entries() == 31


SPAWN = """
def serve(cache):
    return cache.lookup(op(16), "910B2").source, id(cache)

if __name__ == "__main__":
    tune([16])
    with tilefwk.open_cache() as cache:
        pool = multiprocessing.get_context("spawn").Pool(1)
        ((source, _),) = set(pool.map(serve, [cache] * 3, 1))
        pool.close(); pool.join()
    print(source)
"""


def test_a_cache_that_is_sent_to_a_spawned_worker_opens_there_once(tmp_path):
    assert run_program(tmp_path, SPAWN) == "cache\n"
    with Database() as database:
        assert count_lookups(database) == {"cache": 3}
