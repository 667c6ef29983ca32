"""Many real processes at a store that does not exist yet."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from support.cli import ADD, MATMUL, write_ops
from support.processes import started
from support.stores import made_up_entry, sql, stored
from tilefwk.storage.database import Database
from tilefwk.upkeep.verification import verify_store

PROCESSES, KEYS = 16, 4
# Forked after the imports and held at a barrier, so that they really do arrive together.
RACE = f"""
import multiprocessing, sys
import psycopg, sqlalchemy.dialects.postgresql, sqlalchemy.dialects.sqlite, tilefwk.storage.schema
from support.stores import made_up_entry, store, stored

def write(rank):
    barrier.wait()
    for key in range({KEYS}):
        entry = made_up_entry(key, time_us=1.0 + (rank + 3 * key) % {PROCESSES})
        stored(entry)
        store(entry)
        assert stored(entry).time_us <= entry.time_us

context = multiprocessing.get_context("fork")
barrier = context.Barrier({PROCESSES})
writers = [context.Process(target=write, args=[rank]) for rank in range({PROCESSES})]
for writer in writers:
    writer.start()
for writer in writers:
    writer.join()
sys.exit(any(writer.exitcode for writer in writers))
"""


def test_sixteen_processes_open_a_missing_store_at_once_and_the_best_result_wins(database_url):
    done = subprocess.run(
        [sys.executable, "-c", RACE], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [stored(made_up_entry(key)).time_us for key in range(KEYS)] == [1.0] * KEYS
    assert len(sql(database_url, "SELECT * FROM tilefwk_revision")) == 1


def test_four_first_tunes_at_once_all_succeed_and_agree(database_url, tmp_path):
    command = ["tune", write_ops(tmp_path, [ADD, MATMUL]), "--direct", "--trials=0", "--json"]
    with ExitStack() as stack:
        tunes = [stack.enter_context(started(*command)) for _ in range(4)]
        outputs = [each.communicate(timeout=300) for each in tunes]
    assert [each.returncode for each in tunes] == [0] * 4, outputs
    assert len({json.loads(stdout)["time_us"] for stdout, _ in outputs}) == 1
    assert sql(database_url, "SELECT status FROM tilefwk_runs") == [("completed",)] * 4
    with Database() as database:
        found = verify_store(database)
    assert (found.checked, found.problems) == (2, ())
