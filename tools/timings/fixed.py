"""Ops without a tiling: the layers of recent models, and collectives. All are of A2 and A3."""

from collections.abc import Iterator
from pathlib import Path

from tilefwk.kinds.fixed.record import FixedOp
from tilefwk.tuning.calibrate.fitting import Observation
from timings import observe, table

_SIZES = FixedOp.model_fields.keys() - {"op", "dtype"}
_CHIPS = {"A2": "910B2", "910B2": "910B2", "A3-20c": "Ascend910_9362,clock_mhz=1650"}
_GROUPS = {"VllmAscendQuantLightningIndexerV2": "LightningIndexer"}


def observations(reference: Path) -> list[Observation]:
    return [*_layers(reference), *_collectives(reference)]


def _layers(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "timings_layers", "models"):
        if row["use"] == "fit" and not row["soc"].startswith("950"):  # too few for a fit
            sizes = {name: round(float(row[name])) for name in _SIZES if row.get(name)}
            if row["op"] == "SparseFlashAttention":  # a length that is not known was at least topk
                sizes.setdefault("kv_len", max(sizes["topk"], sizes["tokens"]))
            fields = {"kind": "fixed", "op": row["op"], "dtype": row["dtype"], **sizes}
            labels = {"group": _GROUPS.get(row["op"], row["op"]), "unit": row["config"]}
            yield observe(fields, _CHIPS.get(row["soc"], "A3"), float(row["duration_us"]), **labels)


def _collectives(reference: Path) -> Iterator[Observation]:
    for row in table(reference, "collectives", "serving"):
        family, sizes = row["family"], {name: int(row[name]) for name in ("ranks", "buffer_bytes")}
        labels = {"group": f"collectives {family}", "unit": f"{row['ranks']} ranks of {family}"}
        fields = {"kind": "fixed", "op": row["op"], **sizes}
        yield observe(fields, _CHIPS.get(family, "A3"), float(row["duration_us"]), **labels)
