import pytest

import tilefwk
from support.cli import GRAPH, write_ops
from tilefwk.cache.blobs import decode_function
from tilefwk.kinds.graph.kernels import fuse
from tilefwk.kinds.target import Target
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, remove_entries


@pytest.fixture
def workload(tmp_path):
    return tilefwk.load(write_ops(tmp_path, [GRAPH]))


def stored(function_hash):
    with Database() as database:
        return read_entries(database, [function_hash])[function_hash]


def test_a_graph_is_stored_as_a_function_that_calls_its_kernels(workload, database_url):
    (graph,) = tilefwk.tune(workload, direct=True).kernels
    assert graph.time_us < graph.default_us < graph.references_us["unfused"]
    callees = decode_function(stored(graph.hash).value).callees()
    assert list(callees) == [child.hash for child in graph.children]
    (replayed,) = tilefwk.replay(workload, strict=True, execute=True).kernels
    assert (replayed.time_us, replayed.executed) == (graph.time_us, "matches")
    assert tilefwk.tune(workload).evaluations == 0


def test_a_parent_is_rebuilt_when_a_child_is_retuned_on_its_own(workload, tmp_path):
    (graph,) = tilefwk.tune(workload, direct=True, trials=0, evaluations=1).kernels
    assert stored(graph.hash).time_us == graph.default_us
    kernels = [each.identity() for each in fuse(workload.ops[0], Target(workload.chip)).kernels]
    tilefwk.tune(tilefwk.load(write_ops(tmp_path, kernels, name="alone.json")), direct=True)
    assert stored(graph.hash).time_us == tilefwk.replay(workload).time_us < graph.time_us


def test_a_missing_child_is_a_miss_that_the_next_tune_heals(workload):
    (graph,) = tilefwk.tune(workload, direct=True, trials=0).kernels
    with Database() as database, database.writing() as connection:
        remove_entries(connection, [graph.children[0].hash])
    (broken,) = tilefwk.replay(workload).kernels
    assert broken.is_miss
    assert [child.source for child in broken.children] == ["default", "cache"]
    (healed,) = tilefwk.tune(workload, direct=True, trials=0).kernels
    assert [child.source for child in healed.children] == ["tuned", "cache"]


def test_fusion_settings_take_part_in_tuning(workload):
    (apart,) = tilefwk.tune(
        workload, direct=True, trials=0, settings={"max_fusion_size": 1}
    ).kernels
    assert len(apart.children) == 3
    assert tilefwk.replay(workload).kernels[0].is_miss
