"""Whole commands: a real profile beside bare imports, and 1,000 kernels in three ways."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import SOC, Row, duration, in_turn, ratio
from benchmarks.kernels import distinct_kernels
from benchmarks.processes import P01, TILEFWK, Finished, first_tune, run, write_workload
from tilefwk.flows.address import new_login
from tilefwk.flows.server import listening, starting_server
from tilefwk.storage.database import WAIT_SECONDS, Database

LIGHT_IMPORTS = "import sqlalchemy, numpy, pydantic"
PREFECT_IMPORTS = "import prefect.flows, prefect.tasks"


def profile() -> Iterator[Row]:
    p01 = (P01, "--soc", SOC)
    with TemporaryDirectory() as home:

        def seconds(*command: object) -> float:
            return run(*command, TILEFWK_HOME=home, PREFECT_HOME=home).cpu_seconds

        seconds(TILEFWK, "tune", *p01, "--direct")  # this also compiles the bytecode
        replay, cached, light = in_turn(
            lambda: seconds(TILEFWK, "replay", *p01, "--strict"),
            lambda: seconds(TILEFWK, "tune", *p01),
            lambda: seconds(sys.executable, "-c", LIGHT_IMPORTS),
            rounds=15,
        )
        yield ratio(f"`replay` of p01 / `{LIGHT_IMPORTS}`", replay, light, at_most=2)
        yield ratio("Fully cached `tune` of p01 / the same", cached, light, at_most=2)
        times = in_turn(
            lambda: first_tune(*p01, "--direct").cpu_seconds,
            lambda: seconds(sys.executable, "-c", PREFECT_IMPORTS),
            rounds=3,
        )
        yield ratio(f"First `tune --direct` of p01 / `{PREFECT_IMPORTS}`", *times, at_most=10)


def parallel(count: int = 1000) -> Iterator[Row]:
    winners = []

    def seconds(*options: object, **variables: str) -> float:
        tune = first_tune(path, "--json", *options, **variables)
        winners.append(_winners(tune))
        return tune.seconds

    with TemporaryDirectory() as folder:
        kernels = distinct_kernels(count)
        path = write_workload(Path(folder, "kernels.json"), kernels)
        few = write_workload(Path(folder, "few.json"), kernels[:20])
        with starting_server(listening(0, "port"), new_login(), is_private=False) as starting:
            server = starting.once_started()  # the one that `serve` runs
            first_tune(few, **server.variables)  # warms the server and the bytecode
            flow, direct = in_turn(
                lambda: seconds(**server.variables), lambda: seconds("--direct"), rounds=5
            )
        one, two = in_turn(
            lambda: seconds("--direct"), lambda: seconds("--direct", "--workers", 2), rounds=5
        )
    if any(each != winners[0] for each in winners):
        raise RuntimeError("the winners depend on how the tune is run")
    what = f"`tune` of {count:,} kernels through a running Prefect server / `--direct`"
    yield ratio(what, flow, direct, at_most=1.3)
    what = f"`tune --direct` of {count:,} kernels, one worker / two"
    yield ratio(what, one, two, at_least=1.6)


def waiting() -> Iterator[Row]:
    """Time what must not wait: an exit after Ctrl-C, and a replay beside a writer."""
    with TemporaryDirectory() as home:
        path = write_workload(Path(home, "kernels.json"), distinct_kernels(1000))
        command = [TILEFWK, "tune", path, "--direct", "--workers", "2"]
        environment = os.environ | {"TILEFWK_HOME": home}
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.DEVNULL, start_new_session=True
        ) as tune:
            time.sleep(8)  # well into the searches
            pressed = time.perf_counter()
            os.killpg(tune.pid, signal.SIGINT)
            if tune.wait() != 130:
                raise RuntimeError("the tune was not interrupted")
            seconds = time.perf_counter() - pressed
        yield Row(
            "Seconds from Ctrl-C to the exit of a tune", duration(seconds), seconds, at_most=2
        )
        with Database(f"sqlite:///{home}/tilefwk.db") as database, database.writing():
            seconds = run(TILEFWK, "replay", P01, "--soc", SOC, TILEFWK_HOME=home).seconds
        what = "`replay` of p01 beside a writer / the time that another writer would wait"
        yield ratio(what, seconds, WAIT_SECONDS, at_most=0.5)


def _winners(tune: Finished) -> list[tuple[object, float]]:
    return [(each["tiling"], each["time_us"]) for each in json.loads(tune.output)["kernels"]]
