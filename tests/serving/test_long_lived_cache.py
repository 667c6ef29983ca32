import subprocess
import sys
import time

import tilefwk
from support.cli import MATMUL, write_ops
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
from tilefwk.storage.inventory import count_lookups

SOC = "910B2"


def tune(folder, op, **options):
    tilefwk.tune(tilefwk.load(write_ops(folder, [op])), direct=True, trials=0, **options)


def test_a_store_that_is_swapped_for_one_with_as_many_changes_is_noticed(tmp_path, home):
    other = MATMUL | {"dtype": "fp16"}
    tune(tmp_path, MATMUL)
    tune(tmp_path, other, url=f"sqlite:///{tmp_path}/new.db")
    with tilefwk.open_cache(read_only=True) as cache:
        assert cache.lookup(tilefwk.make_op(**other), SOC).source == "default"
        (tmp_path / "new.db").replace(home / "tilefwk.db")
        time.sleep(0.06)
        assert cache.lookup(tilefwk.make_op(**other), SOC).source == "cache"


FORKING = """
import os, sys, time, tilefwk
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
(op,) = tilefwk.load(sys.argv[1]).ops
cache = tilefwk.open_cache(read_only=sys.argv[2] == "watch")
plan = cache.lookup(op, "910B2")
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
assert cache.lookup(op, "910B2").source == "cache"
if sys.argv[2] == "watch":
    with Database() as database, database.writing() as connection:
        remove_entries(connection, [plan.hash])
    deadline = time.monotonic() + 20
    while cache.lookup(op, "910B2").source == "cache":
        assert time.monotonic() < deadline, "the removed entry is still served"
        time.sleep(0.05)
"""


def fork_after_a_lookup(folder, task):
    tune(folder, MATMUL)
    command = [sys.executable, "-P", "-c", FORKING, write_ops(folder, [MATMUL]), task]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_worker_forked_from_a_warm_cache_follows_the_store(tmp_path):
    fork_after_a_lookup(tmp_path, "watch")


def test_a_lookup_before_a_fork_is_counted_once(tmp_path):
    fork_after_a_lookup(tmp_path, "count")
    with Database() as database:
        assert count_lookups(database) == {"cache": 2}


def test_another_layers_op_keeps_its_own_name_and_loses_a_removed_entry(tmp_path):
    tune(tmp_path, MATMUL)
    first, second, third = (tilefwk.make_op(**MATMUL | {"name": name}) for name in "abc")
    with tilefwk.open_cache(read_only=True) as cache:
        stored = cache.lookup(first, SOC)
        plan = cache.lookup(second, SOC)
        assert (plan.source, plan.op.name) == ("cache", "b")
        with Database() as database, database.writing() as connection:
            remove_entries(connection, [stored.hash])
        cache.refresh()
        assert cache.lookup(third, SOC).source == "default"
