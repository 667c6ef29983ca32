"""Refit the shipped constants to the published timings, and print the errors by group."""

import argparse
import json
import zlib
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from tilefwk.calibrate.fitting import Observation, fit, held_out_times_us, percent_errors
from tilefwk.ops.registry import kind_named

KINDS = ("vector", "matmul", "attention")


def thinned(observations: list[Observation], most: int) -> list[Observation]:
    """At most `most` rows of each group, the same ones every time, and whole sweeps."""
    groups = defaultdict(list)
    for index, each in enumerate(observations):
        groups[each.group].append((zlib.crc32(str(index).encode()), index))
    kept = {index for rows in groups.values() for _, index in sorted(rows)[:most]}
    return [each for index, each in enumerate(observations) if index in kept or each.sweep]


def scores(observations: list[Observation], times_us: list[float]) -> dict[str, str]:
    """Median and p90 error by group; for sweeps, the picked tiling's time over the best one's."""
    groups = defaultdict(list)
    for each, time_us in zip(observations, times_us, strict=True):
        groups[each.group].append((each, time_us))
    result = {}
    for group, rows in groups.items():
        if rows[0][0].sweep:
            sweeps = defaultdict(list)
            for each, time_us in rows:
                sweeps[each.sweep].append((time_us, each.measured_us))
            regrets = [min(pairs)[1] / min(us for _, us in pairs) for pairs in sweeps.values()]
            result[group] = f"pick/best {geometric_mean(regrets):.3f}"
        else:
            median, p90 = np.percentile(percent_errors(*zip(*rows, strict=True)), [50, 90])
            result[group] = f"{median:5.1f}% (p90 {p90:5.1f}%)"
    return result


def refit(kind: str, arguments: argparse.Namespace) -> None:
    model = kind_named(kind).model
    everything = import_module(f"timings.{kind}").observations(arguments.reference)
    fitted = {str(arch): values for arch, values in model.shipped.items()}
    for arch in arguments.arch or model.declared:
        own = [each for each in everything if each.template.chip.npu_arch == arch]
        if not own:
            continue
        declared, rows = model.declared[arch], thinned(own, arguments.rows)
        constants = fitted[str(arch)] = fit(rows, declared)
        in_sample = scores(own, [each.simulated_us(constants) for each in own])
        held_out = {}
        if arguments.folds:
            held_out = scores(rows, held_out_times_us(rows, declared, folds=arguments.folds))
        print(f"{kind}, NpuArch {arch}: {constants}")
        for group, score in in_sample.items():
            print(f"  {group:24} all rows {score}   cross-validated {held_out.get(group, '-')}")
    model.fitted_file.write_text(json.dumps(fitted, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--reference", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--arch", type=int, action="append", help="refit only this NpuArch")
    parser.add_argument("--rows", type=int, default=120, help="most rows of a group in a fit")
    parser.add_argument("--folds", type=int, default=3, help="0 skips the cross-validation")
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        refit(kind, arguments)


if __name__ == "__main__":
    main()
