"""Today's commands beside those of earlier releases, on different ops of all kinds."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import yaml

import tilefwk
from benchmarks.comparing import SOC, Row, in_turn, ratio
from benchmarks.kernels import Fields, distinct_kernels
from benchmarks.processes import TILEFWK, Finished, run, write_workload

COMMIT, FIRST_COMMIT = "683dd29", "8c7465a"
OPS, YAML_OPS = 1500, 15_000
ROUNDS = 3
_REPOSITORY = Path(__file__).resolve().parents[1]


def install(folder: Path, commit: str = COMMIT) -> Path:
    """Install that commit with its own pins, and return its command."""
    uv, source, python = TILEFWK.with_name("uv"), folder / "source", folder / "venv/bin/python"
    run("/usr/bin/env", "git", "clone", "--quiet", "--no-checkout", _REPOSITORY, source)
    run("/usr/bin/env", "git", "-C", source, "checkout", "--quiet", commit)
    run(uv, "venv", "--python", sys.executable, folder / "venv")
    run(uv, "pip", "install", "--python", python, "-c", source / "constraints.txt", "-e", source)
    return python.with_name("tilefwk")


def run_all() -> Iterator[Row]:
    with TemporaryDirectory() as name:
        folder, kernels = Path(name), distinct_kernels(2 * OPS, seed=27)
        tuned = write_workload(folder / "tuned.json", kernels[:OPS])
        untuned = write_workload(folder / "untuned.json", kernels[OPS:])
        homes = {TILEFWK: folder / "today", install(folder): folder / "released"}
        tunes = []
        for command, home in homes.items():
            # Untimed, since it also has numba compile its loops, once for the installation.
            tunes.append(run(command, "tune", tuned, "--direct", "--json", TILEFWK_HOME=str(home)))
        times = in_turn(*(partial(_tune_seconds, each, tuned) for each in homes), rounds=ROUNDS)
        yield ratio(f"`tune --direct` of {OPS:,} ops / {COMMIT}'s", *times, at_most=0.5)
        yield _winners_row(kernels[:OPS], *tunes)
        yield from command_rows(homes, tuned, untuned)


def yaml_reading() -> Iterator[Row]:
    """Compare with the first release, which read YAML faster than the last one did."""

    def seconds(command: Path) -> float:
        code = "import sys, tilefwk; tilefwk.load(sys.argv[1])"
        return run(command.with_name("python"), "-P", "-c", code, path).cpu_seconds

    with TemporaryDirectory() as name:
        path, ops = Path(name, "large.yaml"), distinct_kernels(YAML_OPS, seed=27)
        path.write_text(yaml.safe_dump({"soc": SOC, "ops": json.loads(json.dumps(ops))}))
        measures = [partial(seconds, each) for each in (TILEFWK, install(Path(name), FIRST_COMMIT))]
        for measure in measures:
            measure()  # compiles the bytecode
        times = in_turn(*measures, rounds=ROUNDS)
    yield ratio(f"`load` of {YAML_OPS:,} ops in YAML / {FIRST_COMMIT}'s", *times, at_most=1)


def _tune_seconds(command: Path, workload: Path) -> float:
    with TemporaryDirectory() as home:
        return run(command, "tune", workload, "--direct", "--json", TILEFWK_HOME=home).cpu_seconds


def command_rows(homes: dict[Path, Path], tuned: Path, untuned: Path) -> Iterator[Row]:
    """Time each command in both releases, each on the store that it has tuned itself."""

    def seconds(words: Sequence[object], command: Path) -> float:
        home = homes[command]
        with TemporaryDirectory() as empty:
            if "import" in words:
                words, home = [*words, home / "all.bundle"], Path(empty)
            return run(command, *words, TILEFWK_HOME=str(home)).cpu_seconds

    for command, home in homes.items():
        run(command, "cache", "export", home / "all.bundle", TILEFWK_HOME=str(home))
    for name, arguments, most in (
        ("estimate", [tuned], 0.4),
        ("replay", [tuned, "--strict"], 0.4),
        ("explain", [tuned], 0.4),
        ("report", [tuned, "-o", tuned.with_suffix(".html")], 0.4),
        ("export", [tuned, "--strict"], 0.4),
        ("cache verify", [], 0.4),
        ("cache import", [], 0.4),
        ("cache why", [untuned], 0.15),
    ):
        measures = (partial(seconds, [*name.split(), *arguments], each) for each in homes)
        times = in_turn(*measures, rounds=1 if untuned in arguments else ROUNDS)  # `why` was slow
        yield ratio(f"`{name}` of {OPS:,} ops / {COMMIT}'s", *times, at_most=most)


def _winners_row(kernels: Sequence[Fields], today: Finished, released: Finished) -> Row:
    """Time the release's winners by today's model, where their template still tiles the op."""
    ratios = []
    results = (json.loads(each.output)["kernels"] for each in (today, released))
    for fields, ours, theirs in zip(kernels, *results, strict=True):
        if ours["tiling"].keys() == theirs["tiling"].keys():
            with suppress(tilefwk.InputError):
                pinned = tilefwk.make_op(**fields, tiling=theirs["tiling"])
                pinned_us = (
                    tilefwk.estimate(tilefwk.make_workload([pinned], SOC)).kernels[0].time_us
                )
                ratios.append(ours["time_us"] / pinned_us)
    measured = f"of {len(ratios):,} ops, {sum(each > 1.01 for each in ratios)} are over 1% slower"
    what = f"Simulated time of those winners / of {COMMIT}'s, geometric mean"
    return Row(what, measured, geometric_mean(ratios), at_most=1)
