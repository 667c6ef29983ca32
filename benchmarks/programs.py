"""Users' programs, for the interfaces that are no command. `features.py` starts each one."""

import os
import random
import re
import sys

import tilefwk


def replay(path: str) -> None:
    tilefwk.replay(tilefwk.load(path), strict=True).to_json()


def look_up(path: str) -> None:
    workload = tilefwk.load(path)
    with tilefwk.open_cache() as cache:
        for op in workload.ops:
            cache.lookup(op, workload.soc).launch.to_bytes()


def browse() -> None:
    """Open one page of each sort that links lead to from the first."""
    from fastapi.testclient import TestClient

    from tilefwk.dashboard.app import create_app

    client = TestClient(create_app(), base_url="http://localhost")
    waiting, seen = ["/", "/metrics"], set()
    while waiting:
        sort = re.sub(r"(?<=\w)/[^/?.]+(?=/|\?|$)|\?.*", "/", address := waiting.pop())
        if sort not in seen:
            seen.add(sort)
            page = client.get(address).raise_for_status().text
            waiting += re.findall(r'<a [^>]*href="(/[^"#]*)', page.replace("&amp;", "&"))


def serve(steps: str, seed: str) -> None:
    """Run the plugin in the tests' small engine, whose own time counts too."""
    from pytest import MonkeyPatch

    from support.vllm_engine import start

    core = start(MonkeyPatch(), seed=int(seed), TILEFWK_ORDER="1", TILEFWK_RECORD="1")
    for _ in range(int(steps) // 100):
        core.run(100)
    core.wait_for_the_store()


def launch(shapes: str, mode: str, seed: str) -> None:
    from benchmarks.autotuning import idle_launcher

    os.environ["TRITON_INTERPRET"] = "0"
    launch_with = idle_launcher(tilefwk.autotune, mode)
    for size in random.Random(seed).sample(range(1, 10**6), int(shapes)):
        launch_with(size, 100)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
