"""The published attention timings, as observations of the default tiling."""

import csv
from pathlib import Path

from tilefwk.calibrate.fitting import Observation
from tilefwk.hardware import find_chip
from tilefwk.ops.registry import parse_op, template_for
from tilefwk.ops.target import Target

CHIPS = {"910B-24c": "Ascend910B2", "950PR": "Ascend950PR_9579"}
FLOOR_US = 200  # below it, host dispatch dominates a timed loop
# The tables hold a few dozen profiled rows and a dense grid of timed loops: even them out.
PROFILED_WEIGHT = 3.0


def group_of(row: dict[str, str]) -> str | None:
    """None for rows of other kernels (sparse, hand-written) and for rows under the floor."""
    source, family = row["source"], row["family"]
    if source == "aic":
        return f"{family} 910B" if float(row["duration_us"]) >= FLOOR_US else None
    if source in ("cb910", "cb950"):
        return f"attention {row['soc']}" if family != "sparse" else None
    return "training profiles" if source in ("p01", "p03") else None


def observation(row: dict[str, str], group: str) -> Observation:
    op = parse_op(
        {
            "kind": "attention",
            "dtype": row["dtype"],
            "layout": row["layout"],
            "q_heads": int(row["q_heads"]),
            "kv_heads": int(row["kv_heads"]),
            "head_dim": int(row["head_dim_qk"]),
            "head_dim_v": int(row["head_dim_v"]),
            "batch": int(row["batch"]),
            "q_lens": int(row["q_len"]),
            "kv_lens": int(row["kv_len"]),
            "sparse_mode": "causal" if row["causal"] == "1" else "none",
            "page_size": int(row["page_size"] or 0),
            "backward": row["family"] == "backward",
            "l2": "warm" if row["cache"] == "warm" else "cold",
        }
    )
    template = template_for(op, Target(find_chip(CHIPS.get(row["soc"], row["soc"]))))
    heads = f"{row['q_heads']}/{row['kv_heads']}x{row['head_dim_qk']}"
    weight = PROFILED_WEIGHT if row["timer"] == "profiler" else 1.0
    measured_us = float(row["duration_us"])
    return Observation(template, template.default_tiling(), measured_us, group, heads, weight)


def observations(reference: Path) -> list[Observation]:
    with (reference / "data/timings/timings_attention.csv").open(newline="") as file:
        rows = [(row, group_of(row)) for row in csv.DictReader(file)]
    return [observation(row, group) for row, group in rows if group]
