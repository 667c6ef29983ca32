"""A model's config and a serving shape as a workload."""

import logging
from dataclasses import replace
from pathlib import Path

from tilefwk.base.errors import InputError, located
from tilefwk.kinds.record import Skipped
from tilefwk.workload.document import Section
from tilefwk.workload.fields import checked, choose_chip, op_from_fields
from tilefwk.workload.model.architecture import Architecture, read_architecture
from tilefwk.workload.model.layers import model_fields
from tilefwk.workload.model.serving_shape import ServingShape
from tilefwk.workload.record import Workload

logger = logging.getLogger(__name__)


def read_model(document: Section, path: Path, soc: str | None, serving: ServingShape) -> Workload:
    model = read_architecture(document)
    if soc is None:
        raise InputError("a model's config names no chip", "pass --soc, as in --soc 910B2")
    chip, soc_text = choose_chip(soc, None, path, "")
    if serving.expert_parallel > 1 and model.experts is None:
        raise InputError("the model has no experts", "leave the expert-parallel size at 1")
    if model.quantisation.startswith("w8a8"):
        serving = replace(serving, w8a8=True)
    if model.quantisation and not serving.w8a8:
        logger.warning(
            "%s: the weights are %s, but the ops are %s, as W8A8 was not asked for",
            *(path, model.quantisation, model.dtype),
        )
    ops = []
    for fields in model_fields(model, serving):
        with located(place=fields["name"]):
            ops.append(checked(op_from_fields(fields), chip))
    return Workload(
        chip=chip,
        ops=tuple(ops),
        skipped=_left_out(model, serving),
        path=str(path),
        places=tuple(op.name for op in ops),
        soc_text=soc_text,
    )


def _left_out(model: Architecture, serving: ServingShape) -> tuple[Skipped, ...]:
    """Counts are for one step."""
    counts = {
        "KV cache write": model.layers,
        "all-reduce": 2 * model.layers if serving.tensor_parallel > 1 else 0,
        "expert dispatch and combine": model.experts.layers if model.experts else 0,
    }
    reason = "it moves data by index or between chips, and has no tiling template"
    return tuple(Skipped(name, count, 0.0, reason) for name, count in counts.items() if count)
