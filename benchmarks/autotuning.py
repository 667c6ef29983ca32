"""A hit of `tilefwk.autotune` beside one of Triton's own autotuner, in each Triton."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio

_TRITONS = {
    "triton-ascend": [],
    "triton-ascend 3.6": [str(Path(sys.prefix, "triton-ascend-3.6"))],
    "upstream Triton": [str(Path(sys.prefix, "upstream-triton"))],  # see the Makefile
}
_LAUNCHES = 2000


def run() -> Iterator[Row]:
    """Each Triton has a process of its own, since all import as `triton`."""
    for name, paths in _TRITONS.items():
        if not all(map(os.path.isdir, paths)):
            raise SystemExit(f"{name} is not installed; run `make bench`")
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
        output = subprocess.check_output([sys.executable, "-m", __name__], env=env)
        theirs, *ours = json.loads(output.splitlines()[-1])
        for mode, seconds in zip(("tune", "lookup"), ours, strict=True):
            yield ratio(
                f"An `autotune` hit in `{mode}` mode / {name}'s", seconds, theirs, at_most=0.6
            )


def _hit_seconds() -> list[float]:
    import torch
    import triton
    import triton.language as tl

    import tilefwk
    from tilefwk.base.hardware import find_chip
    from tilefwk.integrations.triton.stand_ins import StandInDriver

    @triton.jit
    def kernel(x, y, out, n, BLOCK: tl.constexpr):
        pass

    kernel.run = lambda *args, **kwargs: None  # so that only the autotuner is timed
    triton.runtime.driver.set_active(StandInDriver(find_chip(SOC)))
    configs = [triton.Config({"BLOCK": 2**power}) for power in range(8, 14)]
    x, y, out = torch.zeros(3, 4096)

    def launch(tuner, count: int) -> None:
        for _ in range(count):
            tuner[(8,)](x, y, out, 4096)

    tuners = []
    for decorator, mode in (
        (triton.autotune, ""),
        *((tilefwk.autotune, m) for m in ("tune", "lookup")),
    ):
        os.environ["TILEFWK_AUTOTUNE"] = mode
        tuners.append(decorator(configs, ["n"], do_bench=lambda *_, **__: [1.0] * 3)(kernel))
        launch(tuners[-1], 1)
    rounds = (partial(cpu_seconds, partial(launch, tuner, _LAUNCHES)) for tuner in tuners)
    return [seconds / _LAUNCHES for seconds in in_turn(*rounds, rounds=21)]


if __name__ == "__main__":
    print(json.dumps(_hit_seconds()))
