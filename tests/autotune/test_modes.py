"""TILEFWK_AUTOTUNE=lookup and strict."""

import pytest

import tilefwk
from support import triton_kernels as kernels
from support.processes import wait_until
from support.triton_kernels import best, by_rows, triton, tuned
from tilefwk.storage.database import Database
from tilefwk.storage.usage import costliest_misses


def queued():
    with Database() as database:
        return costliest_misses(database, 10)


@pytest.fixture
def mode(monkeypatch):
    return lambda name: monkeypatch.setenv("TILEFWK_AUTOTUNE", name)


def test_lookup_serves_the_first_that_compiles_then_the_winner(mode):
    by_rows(tuned(kernels.double, 4096, 512, 1024), 200)
    mode("lookup")
    server = tuned(kernels.double, 4096, 512, 1024)
    for _ in range(3):
        x, out = by_rows(server, 300)
    assert server.timer.launched == [4096, 512, 512, 512]
    assert out.equal(2 * x)
    (miss,) = wait_until(lambda: [each for each in queued() if each.count == 3])
    assert (miss.kind, miss.name) == ("triton", "double cols=300 float32 interpreted")
    by_rows(server, 200)
    assert best(server) == 1024

    mode("tune")
    by_rows(tuned(kernels.double, 4096, 512, 1024), 300)
    mode("lookup")
    wait_until(lambda: by_rows(server, 300) and best(server) == 1024)
    assert server.timer.timed == []


def test_lookup_and_strict_serve_a_buckets_winner(mode):
    options = {"buckets": {"cols": triton.next_power_of_2}}
    by_rows(tuned(kernels.double, 512, 1024, **options), 200)
    for name in ("lookup", "strict"):
        mode(name)
        by_rows(server := tuned(kernels.double, 512, 1024, **options), 150)
        assert server.timer.launched == [1024]
    with pytest.raises(tilefwk.MissError, match=r"double cols=512 .* was never tuned"):
        by_rows(server, 300)
    assert server.timer.launched == [1024]


def test_lookup_bears_a_store_that_cannot_be_read(mode, home, caplog):
    home.mkdir()
    (home / "tilefwk.db").write_text("not a database" * 100)
    mode("lookup")
    server = tuned(kernels.double, 256, 512)
    for cols in (100, 200):
        x, out = by_rows(server, cols)
        assert out.equal(2 * x)
    assert len(caplog.records) == 1


def test_an_unknown_mode_is_refused(mode):
    mode("look-up")
    with pytest.raises(tilefwk.InputError, match=r"TILEFWK_AUTOTUNE.*did you mean lookup"):
        by_rows(tuned(kernels.double, 256, 512))
