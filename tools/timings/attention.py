"""The published attention timings, as observations of the default tiling."""

from pathlib import Path

from tilefwk.tuning.calibrate.fitting import Observation
from timings import PROFILE_CHIPS, observe, table

_FLOOR_US = 200  # below it, host dispatch dominates a timed loop
# The tables hold a few dozen profiled rows and a dense grid of timed loops: even them out.
_PROFILED_WEIGHT = 3.0
_LOOP_WEIGHTS = {"prefill": 2.0, "decode": 1.0}  # decode shows little but the memory constants
_TRAINING_SOURCES = ("p01", "p03")


def observations(reference: Path) -> list[Observation]:
    rows = [(row, _group_of(row)) for row in table(reference, "timings_attention")]
    return [_observation(row, group) for row, group in rows if group]


def _group_of(row: dict[str, str]) -> str | None:
    """None for rows of other kernels (sparse, hand-written) and for rows under the floor."""
    source, family = row["source"], row["family"]
    if source == "aic":
        return f"{family} 910B" if float(row["duration_us"]) >= _FLOOR_US else None
    if source in ("cb910", "cb950"):
        return f"attention {row['soc']}" if family != "sparse" else None
    return f"attention {source}" if source in _TRAINING_SOURCES else None


def _observation(row: dict[str, str], group: str) -> Observation:
    is_causal = row["causal"] == "1" or row["source"] == "aic"  # its vLLM masks decodes too
    fields = {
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
        "sparse_mode": "causal" if is_causal else "none",
        "page_size": int(row["page_size"] or 0),
        "training": row["source"] in _TRAINING_SOURCES,
        "backward": row["family"] == "backward",
        "l2": "warm" if row["cache"] == "warm" else "cold",
    }
    return observe(
        fields,
        PROFILE_CHIPS.get(row["source"], row["soc"]),
        float(row["duration_us"]),
        group=group,
        unit=f"{row['q_heads']}/{row['kv_heads']}x{row['head_dim_qk']}",
        weight=_PROFILED_WEIGHT if row["timer"] == "profiler" else _LOOP_WEIGHTS[row["family"]],
    )
