"""A hit of `tilefwk.autotune` beside one of Triton's own autotuner, in each Triton."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.comparing import SOC, Median, Row, cpu_seconds, in_turn, ratio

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
        theirs, *ours = map(Median, json.loads(output.splitlines()[-1]))
        for mode, seconds in zip(("tune", "lookup"), ours, strict=True):
            yield ratio(
                f"An `autotune` hit in `{mode}` mode / {name}'s", seconds, theirs, at_most=0.6
            )


def idle_launcher(decorator: Callable, mode: str) -> Callable[[int, int], None]:
    """Return a function that launches a kernel at a size, so many times. Only its tuner works."""
    import torch
    import triton
    import triton.language as tl

    from tilefwk.base.hardware import find_chip
    from tilefwk.integrations.triton.stand_ins import StandInDriver

    @triton.jit
    def kernel(x, y, out, n, BLOCK: tl.constexpr):
        pass

    kernel.run = lambda *args, **kwargs: None
    triton.runtime.driver.set_active(StandInDriver(find_chip(SOC)))
    configs = [triton.Config({"BLOCK": 2**power}) for power in range(8, 14)]
    x, y, out = torch.zeros(3, 4096)
    os.environ["TILEFWK_AUTOTUNE"] = mode
    tuner = decorator(configs, ["n"], do_bench=lambda *_, **__: [1.0] * 3)(kernel)

    def launch(size: int, count: int) -> None:
        for _ in range(count):
            tuner[(8,)](x, y, out, size)

    launch(4096, 1)
    return launch


def _hit_seconds() -> list[list[float]]:
    import triton

    import tilefwk

    launchers = [idle_launcher(triton.autotune, "")]
    launchers += [idle_launcher(tilefwk.autotune, mode) for mode in ("tune", "lookup")]
    rounds = (partial(cpu_seconds, partial(each, 4096, _LAUNCHES)) for each in launchers)
    return [[s / _LAUNCHES for s in each.rounds] for each in in_turn(*rounds, rounds=21)]


if __name__ == "__main__":
    print(json.dumps(_hit_seconds()))
