"""The published matmul timings that the matmul constants are fitted to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import sqrt
from pathlib import Path
from statistics import median
from typing import Any

from tilefwk.kinds.matmul import MatmulOp
from tilefwk.kinds.matmul.profile import as_in_a_model
from tilefwk.kinds.matmul.v3.knowledge import Knowledge
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.template import Template
from tilefwk.sim.memory import hbm_us
from tilefwk.space import Tiling
from tilefwk.tuning.calibrate.fitting import Observation
from timings import PROFILE_CHIPS, chip_named, observe, table

RANKED = "records 910B3"
_RANKING_WEIGHT = 2.0
_SHAPE = ("m", "n", "k", "dtype", "trans_a", "trans_b")
_TRANSPOSED_B = {"kind": "matmul", "trans_b": True, "operator": "a sample of Ascend C"}
_FLOOR_US = 30  # below it, host dispatch dominates a timed loop
_ROTATED_SETS = 6  # of operands, used in turn; small ones all stay in L2
# The int8 rows time a layer that first quantises its input, which is another kernel's work.
_QUANTISE_LAUNCH_US = 8  # the smallest int8 layer less the smallest bf16 one
_QUANTISE_BYTES_PER_ELEMENT = 3  # bf16 in, int8 out
_QUANTISE_HBM_EFFICIENCY = 0.8
_LARGEST_QUANTISE_SHARE = 0.2  # past it, that estimate would decide the row
_SWEEP_CHIPS = {"910B1": "910B1", "950PR": "950PR_9589"}
_COPY_CHIPS = {"A2/A3": "910B1", "950": "950PR_9589"}
_COPY_CASES = {  # columns, columns of a tile, times read, passes
    "1": (12288, 64, 1, 1),
    "2": (12288, 256, 1, 1),
    "3": (12287, 256, 1, 1),
    "4": (12288, 1024, 4, 1),
    "5": (12288, 1024, 4, 4),
}
_ONE_BLOCK_A_LOAD = {"step_ka": 1, "step_kb": 1, "l1_buffers": 1}
_SWEEP_LOADS = {
    ("910B1", "l1_multi_tile"): {"step_ka": 2, "step_kb": 2},
    ("910B1", "l1_full"): {"step_ka": 8, "step_kb": 4},
    ("950PR", "l1_multi_tile"): {"step_ka": 2, "step_kb": 2},
    ("950PR", "l1_full"): {"step_ka": 4, "step_kb": 4},
}


def observations(reference: Path) -> list[Observation]:
    return [*_shapes(reference), *_sweeps(reference), *_copies(reference), *_tilings(reference)]


def _shapes(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "timings_matmul"):
        m, n, k = (int(row[name]) for name in "mnk")
        fields = {"dtype": row["dtype"], "out_dtype": row["out_dtype"], "m": m, "n": n, "k": k}
        fields |= {name: row[name] == "1" for name in ("trans_a", "trans_b")}
        source, time_us = row["source"], float(row["duration_us"])
        if source in PROFILE_CHIPS:
            fields["operator"] = row["op"]
            fields["l2"] = as_in_a_model(MatmulOp.parse(fields)).l2
            soc, group, weight = PROFILE_CHIPS[source], f"matmul {source}", 2.0
        elif source == "aic":
            soc, group, weight = "910B2", "matmul 910B", 3.0
            chip = chip_named(soc)
            if row["dtype"] == "int8":
                moved_bytes = m * k * _QUANTISE_BYTES_PER_ELEMENT
                before_us = _QUANTISE_LAUNCH_US + hbm_us(
                    chip, moved_bytes, _QUANTISE_HBM_EFFICIENCY
                )
                if time_us < _FLOOR_US or before_us > _LARGEST_QUANTISE_SHARE * time_us:
                    continue
                group, weight, time_us = "int8 matmul 910B", 0.3, time_us - before_us
            elif time_us < _FLOOR_US:
                group, weight = "small matmul 910B", 0.2
                if _ROTATED_SETS * int(row["bytes"]) <= chip.l2_bytes:
                    fields["l2"] = "warm"
        else:
            continue
        fields["kind"] = "matmul"
        yield observe(fields, soc, time_us, group=group, unit=f"{n}x{k}", weight=weight)


def _tilings(reference: Path) -> Iterator[Observation]:
    """A 910B3's stock time for each shape that MatMulV3 ran, and the records' times beside it."""
    shapes = defaultdict(list)
    for row in table(reference, "matmul_tilings"):
        if row["kernel"] == "v3" and row["status"] == "ok" and row["role"] != "control":
            shapes[" ".join(row[name] for name in _SHAPE)].append(row)
    for shape, rows in shapes.items():
        fields = {name: int(rows[0][name]) for name in "mnk"} | {"dtype": rows[0]["dtype"]}
        fields |= {name: rows[0][name] == "1" for name in ("trans_a", "trans_b")}
        fields |= {"kind": "matmul", "l2": "warm", "operator": "MatMulV3"}
        stock_us = median(float(row["default_us"]) for row in rows)
        stock = observe(fields, rows[0]["soc"], stock_us, group="matmul 910B3", unit=shape)
        yield replace(stock, weight=0.5)
        if ratios := list(_safe_records(stock.template, rows)):
            ranked = replace(stock, group=RANKED, sweep=shape)
            yield replace(ranked, weight=_RANKING_WEIGHT)
            for tiling, ratio in ratios:
                # What matters is the order of the tilings that come close to the default.
                weight = _RANKING_WEIGHT / max(ratio, 1) ** 2 / sqrt(len(ratios))
                yield replace(ranked, tiling=tiling, measured_us=stock_us * ratio, weight=weight)


def _safe_records(
    template: Template[Any], rows: list[dict[str, str]]
) -> Iterator[tuple[Tiling, float]]:
    for row in rows:
        if row["role"] == "candidate" and row["tilingEnable"] in ("0", "3"):
            pin = {name: int(row[name]) for name in Knowledge._fields}
            tiling = template.complete(parameter_values(template, pin))
            if not template.violations(tiling):
                yield tiling, float(row["ratio"])


def _sweeps(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "timings_sweeps"):
        if row["op"] != "MatMul":
            continue
        sizes = {"m": int(row["rows"]), "n": int(row["cols"]), "k": int(row["k"])}
        pin = {
            "cores": int(row["blocks"]),
            "base_m": int(row["tile_rows"]),
            "base_n": int(row["tile_cols"]),
            "base_k": int(row["tile_k"]),
            "l0c_buffers": 1,
            **_SWEEP_LOADS.get((row["soc"], row["variant"]), _ONE_BLOCK_A_LOAD),
        }
        unit = f"{row['sweep']} {row['blocks']} {row['variant']}"
        fields = _TRANSPOSED_B | sizes | {"dtype": row["dtype"], "tiling": pin}
        labels = {"group": f"tilings {row['soc']}", "unit": unit, "weight": 2.0}
        yield observe(fields, _SWEEP_CHIPS[row["soc"]], float(row["duration_us"]), **labels)


def _copies(reference: Path) -> Iterator[Observation]:
    """A product with one fractal of B a block does little but copy A into L1."""
    for row in table(reference, "measured"):
        if not row["kernel"].startswith("copy GM->L1"):
            continue
        k, tile_k, reads, passes = _COPY_CASES[row["case"]]
        sizes = {"m": 12288, "n": 16 * reads, "k": k}
        base_k = min(tile_k, 256)
        pin = {"base_m": 64, "base_n": 16, "base_k": base_k, "l2_passes": passes, "split_k": 1}
        pin |= {"step_ka": tile_k // base_k, "step_kb": 1024 // base_k}
        fields = _TRANSPOSED_B | sizes | {"dtype": "fp16", "tiling": pin}
        labels = {"group": f"copies {row['soc']}", "unit": f"copy {row['case']}", "weight": 2.0}
        yield observe(fields, _COPY_CHIPS[row["soc"]], float(row["task_us"]), **labels)
