"""Stand-ins for a user's device, and a small custom op to tune on them."""

import math
import random

import tilefwk

SOC = "910B2"
CUSTOM = {
    "kind": "custom",
    "name": "scan",
    "source": "v1",
    "shape": {"n": 4096, "dtype": "fp16"},
    "parameters": {"block": [16, 32, 64, 128, 256, 512], "unroll": [1, 2, 4]},
    "default": {"block": 16, "unroll": 1},
    "constraints": ["n % block == 0"],
}
BEST = {"block": 256, "unroll": 2}


def bowl_us(run):
    """Least, 100 us, at BEST."""
    return 100 + 20 * sum(abs(math.log2(run["tiling"][name] / BEST[name])) for name in BEST)


class FakeDevice:
    """A callable for `measure=` that keeps its requests, and adds seeded noise."""

    def __init__(self, time_us=bowl_us, noise=0.0, seed=0):
        self.time_us, self.noise, self.random, self.runs = time_us, noise, random.Random(seed), []

    def __call__(self, run):
        self.runs.append(run)
        return self.time_us(run) * self.random.lognormvariate(0, self.noise)

    @property
    def tilings(self):
        return {tuple(run["tiling"].values()) for run in self.runs}


def workload_of(*ops):
    return tilefwk.make_workload([tilefwk.make_op(**fields) for fields in ops], SOC)


def tune(*ops, **options):
    return tilefwk.tune(workload_of(*ops), **{"direct": True} | options)


def script(folder, body, name="measure.sh"):
    """An executable shell script, which gets the request as $1."""
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)
