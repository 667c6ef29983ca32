"""Tilings and times of fixed kernels: speeding the code up must not move them.

After a deliberate change, `make golden` runs this file to rewrite results.json.
"""

import json
import math
import sys
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

import tilefwk
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.composite import unserved

RESULTS = Path(__file__).with_name("results.json")
OPS = yaml.safe_load(Path(__file__).with_name("kernels.yaml").read_text())["ops"]
KERNELS = {
    f"{fields['name']} on {soc}": (fields, soc)
    for soc in ("910B2", "950PR")
    for fields in OPS
    if (fields["kind"], soc) != ("sparse_indexer_grad", "950PR")
}
TOLERANCE = 1e-9  # the last digits differ between machines


def plan_at(name, tiling=None):
    fields, soc = KERNELS[name]
    op = tilefwk.make_op(**fields, tiling=tiling or None)
    return unserved(op, Target(find_chip(soc), AutoFuseConfig()))


def result_of(name):
    fields, soc = KERNELS[name]
    with TemporaryDirectory() as folder:
        path, url = Path(folder, "op.json"), f"sqlite:///{folder}/golden.db"
        path.write_text(json.dumps({"soc": soc, "ops": [fields]}))
        workload = tilefwk.load(path)
        tilefwk.tune(workload, direct=True, trials=4, url=url)
        with tilefwk.open_cache(url, read_only=True) as cache:
            plan = cache.lookup(workload.ops[0], soc)
    launches = b"".join(each.launch.to_bytes() for each in plan.children or [plan])
    return {
        "hash": plan.hash,
        "default_tiling": plan_at(name).tiling,
        "default_us": plan.default_us,
        "tiling": plan.tiling,
        "time_us": plan.time_us,
        "bound_us": plan.bound_us,
        "launch_crc": zlib.crc32(launches),
    }


def is_stale_hit(name, recorded):
    """Whether an entry stored back then would still be served, with times that no longer hold."""
    default = plan_at(name)
    if default.hash != recorded["hash"]:
        return False
    times_us = [(default.time_us, recorded["default_us"])]
    if recorded["tiling"]:  # a graph has none
        times_us.append((plan_at(name, recorded["tiling"]).time_us, recorded["time_us"]))
    return not all(math.isclose(now, then, rel_tol=TOLERANCE) for now, then in times_us)


def stale_advice(names):
    return (
        f"times changed under the same hash ({', '.join(names)}), so stores would serve stale "
        "hits; raise the version of that kind's CostModel, then run `make golden`"
    )


def recorded_results():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


@pytest.mark.parametrize("name", KERNELS)
def test_tilings_and_times_are_the_recorded_ones(name):
    recorded = recorded_results()[name]
    assert not is_stale_hit(name, recorded), stale_advice([name])
    expected = {
        field: pytest.approx(value, rel=TOLERANCE) if isinstance(value, float) else value
        for field, value in recorded.items()
    }
    assert result_of(name) == expected, "if this change is meant, run `make golden`"


def test_a_time_that_moves_under_the_same_hash_is_a_stale_hit():
    name = "odd matmul on 910B2"
    result = result_of(name)
    moved = result | {"time_us": result["time_us"] * 1.001}
    assert not is_stale_hit(name, result)
    assert is_stale_hit(name, moved)
    assert not is_stale_hit(name, moved | {"hash": "of an older model"})


def rewrite():
    recorded = recorded_results()
    if stale := [
        name for name in KERNELS if name in recorded and is_stale_hit(name, recorded[name])
    ]:
        sys.exit(stale_advice(stale))
    lines = []
    for name in KERNELS:
        rounded = json.loads(json.dumps(result_of(name)), parse_float=_twelve_digits)
        lines.append(f"{json.dumps(name)}: {json.dumps(rounded)}")
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _twelve_digits(text):
    return float(f"{float(text):.12g}")


if __name__ == "__main__":
    rewrite()
