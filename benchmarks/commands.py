"""Whole commands: a real profile beside bare imports, and 1,000 kernels in three ways."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import SOC, Row, in_turn, ratio
from benchmarks.kernels import distinct_kernels
from benchmarks.processes import P01, TILEFWK, Finished, first_tune, run, write_workload
from tilefwk.flows.server import starting_server

LIGHT_IMPORTS = "import sqlalchemy, numpy, pydantic"
PREFECT_IMPORTS = "import prefect.flows, prefect.tasks"


def profile() -> Iterator[Row]:
    p01 = (P01, "--soc", SOC)
    with TemporaryDirectory() as home:

        def seconds(*command: object) -> float:
            return run(*command, TILEFWK_HOME=home, PREFECT_HOME=home).seconds

        seconds(TILEFWK, "tune", *p01, "--direct")  # this also compiles the bytecode
        replay, cached, light = in_turn(
            lambda: seconds(TILEFWK, "replay", *p01, "--strict"),
            lambda: seconds(TILEFWK, "tune", *p01),
            lambda: seconds(sys.executable, "-c", LIGHT_IMPORTS),
            rounds=15,
        )
        yield ratio(f"`replay` of p01 / `{LIGHT_IMPORTS}`", replay, light, at_most=2.5)
        yield ratio("Fully cached `tune` of p01 / the same", cached, light, at_most=2.5)
        times = in_turn(
            lambda: first_tune(*p01, "--direct").seconds,
            lambda: seconds(sys.executable, "-c", PREFECT_IMPORTS),
            rounds=3,
        )
        yield ratio(f"First `tune --direct` of p01 / `{PREFECT_IMPORTS}`", *times, at_most=10)


def parallel(count: int = 1000) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        kernels = distinct_kernels(count)
        path = write_workload(Path(folder, "kernels.json"), kernels)
        few = write_workload(Path(folder, "few.json"), kernels[:20])
        with starting_server(is_private=False) as server:  # the one that `serve` runs
            url = server.api_url_once_started()
            first_tune(few, PREFECT_API_URL=url)  # warms the server and the bytecode
            flow = first_tune(path, "--json", PREFECT_API_URL=url)
        one = first_tune(path, "--json", "--direct")
        two = first_tune(path, "--json", "--direct", "--workers", 2)
    if not _winners(flow) == _winners(one) == _winners(two):
        raise RuntimeError("the winners depend on how the tune is run")
    what = f"`tune` of {count:,} kernels through a running Prefect server / `--direct`"
    yield ratio(what, flow.seconds, one.seconds, at_most=1.3)
    what = f"`tune --direct` of {count:,} kernels, one worker / two"
    yield ratio(what, one.seconds, two.seconds, at_least=1.6)


def _winners(tune: Finished) -> list[tuple[object, float]]:
    return [(each["tiling"], each["time_us"]) for each in json.loads(tune.output)["kernels"]]
