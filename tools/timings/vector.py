"""Vector kernels: cann-bench cases, tiling sweeps, and the rows of three profiles."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefwk import workload
from tilefwk.base.errors import InputError
from tilefwk.tuning.calibrate.fitting import Observation
from timings import PROFILE_CHIPS, observe, profile, table

_NAMES = {
    "ExpAffine": "Exp",
    "GeluTanh": "Gelu",
    "DivBroadcastRow": "RealDiv",
    "SubBroadcastCol": "Sub",
}
_SHORT_ROWS = "cases/outside/short_rows.csv"  # two published rows of a vision encoder
_A2_BENCHMARK_WEIGHT = 4.0  # their L2 state is known; less lets the profiles pull them off
_PROFILE_WEIGHT = 0.3  # what they find in L2 is unknown, and their repeats spread by 12-22%
_SWEEP_TIME_WEIGHT = 0.5  # their timer is not stated
_SWEEP_WEIGHT = 2.0  # only sweeps say anything about tilings


def observations(reference: Path) -> list[Observation]:
    return [*_benchmarks(reference), *_sweeps(reference), *_profiles(reference)]


def _benchmarks(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "timings_vector"):
        if row["source"].startswith("cb") and row["op"] != "GroupNorm":
            shapes = [list(map(int, shape.split("x"))) for shape in row["in_shapes"].split(";")]
            fields = _op(row, shapes) | {"dtype": row["in_dtypes"].split(";")}
            fields["axis"] = int(row["axis"]) if row["axis"] else None
            labels = {"group": f"vector {row['soc']}", "unit": row["in_shapes"].split(";")[0]}
            weight = _A2_BENCHMARK_WEIGHT if row["soc"] == "910B2" else 1.0
            # It is scored as Exp, but also scales and shifts: small ones take three Sigmoids' time.
            weight *= (row["op"], row["soc"]) != ("ExpAffine", "910B2")
            yield observe(fields, row["soc"], float(row["duration_us"]), weight=weight, **labels)


def _sweeps(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "timings_sweeps"):
        is_add = row["op"] == "Add" and not row["variant"]
        if not (is_add or row["op"].startswith("Reduce") or "Broadcast" in row["op"]):
            continue
        rows, cols = int(row["rows"]), int(row["cols"])
        others = {"Add": [rows, cols], "DivBroadcastRow": [1, cols], "SubBroadcastCol": [rows, 1]}
        fields = _op(row, [[rows, cols]]) | {"l2": "cold" if is_add else "warm"}
        if row["op"] in others:
            fields["inputs"].append(others[row["op"]])
        else:
            fields["axis"] = int(row["reduce_axis"] != "rows")
        tiling = {name: int(row[name]) for name in ("tile_rows", "tile_cols")}
        fields["tiling"] = tiling | {"block_dim": int(row["blocks"])}
        if is_add:
            fields["tiling"]["buffers"] = 1 + int(row["double_buffer"])
        soc = "950PR_9589" if row["soc"] == "950" else row["soc"]
        group = "add samples" if is_add else "tiling rank"
        labels = {"group": group, "unit": row["sweep"], "weight": _SWEEP_WEIGHT}
        try:
            ranked = observe(fields, soc, float(row["duration_us"]), sweep=row["sweep"], **labels)
        except InputError:
            if is_add:  # the double-buffered samples fill the UB, reserve included
                continue
            raise
        yield ranked
        yield replace(ranked, sweep="", group="sweep times", weight=_SWEEP_TIME_WEIGHT)


def _profiles(reference: Path) -> Iterator[Observation]:
    files = [(name, profile(reference, name), soc) for name, soc in PROFILE_CHIPS.items()]
    for name, path, soc in (*files, ("short rows", reference / _SHORT_ROWS, "910B2")):
        for op in workload.load(path, soc).ops:
            if op.kind == "vector" and op.measured_us:
                weight = _PROFILE_WEIGHT if name in PROFILE_CHIPS else 1.0
                labels = {"unit": f"{name} {op.op}", "weight": weight}
                yield observe(op.identity(), soc, op.measured_us, group=f"vector {name}", **labels)


def _op(row: dict[str, str], inputs: list[list[int]]) -> dict[str, Any]:
    name = _NAMES.get(row["op"], row["op"])
    return {"kind": "vector", "op": name, "dtype": row["dtype"], "inputs": inputs}
