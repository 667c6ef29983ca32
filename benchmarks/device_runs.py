"""What measuring costs: runs for each new shape, false winners, and several devices."""

import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import tilefwk
from benchmarks.comparing import SOC, Row, ratio
from benchmarks.kernel_families import HELPFUL, MISLEADING, SIZES, KernelFamily, Point
from tilefwk.serving.plans.results import Report

_NOISE = 0.004
_SEEDS = range(3)


def _tune(ops: list[dict[str, Any]], **options: Any) -> Report:
    workload = tilefwk.make_workload([tilefwk.make_op(kind="custom", **op) for op in ops], SOC)
    return tilefwk.tune(workload, direct=True, **options)


def tune_shape(family: KernelFamily, step: int, seed: int, toolchain: str) -> tuple[int, float]:
    """Its runs, and the percentage by which its winner's true time exceeds the best."""
    parameters, chance = dict(sorted(family.parameters.items())), random.Random(f"{step} {seed}")

    def true_us(point: Point) -> float | None:
        slowdown = family.slowdown(point, step, seed)
        return slowdown and slowdown * SIZES[step] / 40

    def measure(run: dict[str, Any]) -> float | None:
        time_us = true_us(run["tiling"])
        return time_us and time_us * chance.gauss(1, _NOISE)

    default = {name: values[0] for name, values in parameters.items()}
    op = {"name": "k", "shape": {"n": SIZES[step]}, "parameters": parameters, "default": default}
    report = _tune([op], measure=measure, toolchain=toolchain, seed=seed)
    points = (
        dict(zip(parameters, each, strict=True)) for each in itertools.product(*parameters.values())
    )
    best_us, served_us = min(filter(None, map(true_us, points))), true_us(report.kernels[0].tiling)
    assert report.device and served_us
    return report.device.runs, 100 * (served_us / best_us - 1)


def later_shapes(
    name: str, family: KernelFamily, is_warm: bool, seeds: range = _SEEDS
) -> tuple[list[int], list[float]]:
    """Runs and losses of all but the first size. Under a tag of its own, a size starts cold."""
    results = [
        (step, *tune_shape(family, step, seed, f"{name} {seed} {'warm' if is_warm else step}"))
        for seed in seeds
        for step in range(0 if is_warm else 1, len(SIZES))
    ]
    return [runs for step, runs, _ in results if step], [loss for step, _, loss in results if step]


def warm_starts() -> Iterator[Row]:
    for name, family in HELPFUL.items():
        runs, losses = later_shapes(name, family, is_warm=True)
        is_target = name == next(iter(HELPFUL))
        what, spread = f"Runs for a new shape, where {name}", f"{min(runs)} to {max(runs)}"
        yield Row(what, spread, mean(runs), at_most=25 if is_target else None)
        what, usual = "The worst of those shapes, in % over its best", f"mean {mean(losses):.2f}"
        yield Row(what, usual, max(losses), at_most=2 if is_target else None)


def misleading_shapes() -> Iterator[Row]:
    for name, family in MISLEADING.items():
        (runs, warm), (cold_runs, cold) = (
            later_shapes(name, family, each) for each in (True, False)
        )
        times = [1 + mean(each) / 100 for each in (warm, cold)]
        measured = (
            f"{times[0]:.3f} in {mean(runs):.0f} runs / {times[1]:.3f} in {mean(cold_runs):.0f}"
        )
        what = f"Winner over the best, warm / cold, where {name}"
        yield Row(what, measured, times[0] / times[1], at_most=1)


def false_winners(tunes: int = 300) -> Iterator[Row]:
    op = {"name": "k", "parameters": {"block": list(range(7))}, "default": {"block": 0}}

    def has_winner(seed: int) -> bool:
        chance = random.Random(seed)
        clock = itertools.count(chance.randrange(840))
        report = _tune(
            [op],
            measure=lambda _: 100 * chance.gauss(1, 0.03) * (1.1 if next(clock) % 4 < 2 else 1),
            toolchain=f"drift {seed}",
        )
        return report.kernels[0].tiling != op["default"]

    wins = sum(map(has_winner, range(tunes)))
    what = "False winners when two runs in four are 10% slower, in %"
    yield Row(what, f"{wins} of {tunes}", 100 * wins / tunes, at_most=1)


def several_devices() -> Iterator[Row]:
    fields = {"parameters": {"block": [1, 2, 3]}, "default": {"block": 1}}
    ops = [fields | {"name": f"k{number}"} for number in range(8)]

    def seconds(command: Path, devices: list[str]) -> float:
        started = time.perf_counter()
        _tune(ops, measure=str(command), device=devices, toolchain=f"{len(devices)} devices")
        return time.perf_counter() - started

    with TemporaryDirectory() as folder:
        command = Path(folder, "sleep.sh")
        command.write_text(
            '#!/bin/sh\nsleep 0.1\ngrep -q "is_default.: true" "$1" && echo 9 || echo 5\n'
        )
        command.chmod(0o755)
        _tune(ops[:1], measure=lambda _: 1)  # so that neither pays for the imports
        devices = [f"benchmark-{number}" for number in range(4)]  # no real device is locked
        one, four = seconds(command, devices[:1]), seconds(command, devices)
    yield ratio("Eight kernels on one device / on four, 0.1 s a run", one, four, at_least=3.4)
