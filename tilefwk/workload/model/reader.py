"""A model's config and a serving shape as a workload."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tilefwk.base.errors import InputError, located
from tilefwk.base.hardware import ARCH_950, Chip
from tilefwk.kinds.record import Op, Skipped
from tilefwk.workload.document import Section
from tilefwk.workload.fields import checked, choose_chip, op_from_fields
from tilefwk.workload.model.architecture import Architecture
from tilefwk.workload.model.attention_layers import UNKNOWN_LAYER
from tilefwk.workload.model.config import Config, language_model
from tilefwk.workload.model.footprint import footprint
from tilefwk.workload.model.layer_fields import read_architecture
from tilefwk.workload.model.layers import LayerCounts, model_steps
from tilefwk.workload.model.quantisation import W8A8, Quantisation, Scheme, read_quantisation
from tilefwk.workload.model.serving_shape import ServingShape
from tilefwk.workload.model.step import Step
from tilefwk.workload.record import Workload

logger = logging.getLogger(__name__)


def read_model(document: Section, path: Path, soc: str | None, serving: ServingShape) -> Workload:
    config = language_model(document)
    model = read_architecture(config)
    if soc is None:
        raise InputError("a model's config names no chip", "pass --soc, as in --soc 910B2")
    chip, soc_text = choose_chip(soc, None, path, "")
    if serving.expert_parallel > 1 and model.experts is None:
        raise InputError("the model has no experts", "leave the expert-parallel size at 1")
    quantisation = _quantisation(config, path, serving)
    layers = _layer_counts(model, quantisation, chip)
    steps = list(model_steps(model, layers, serving))
    ops = [op for step in steps for op in _ops(step, chip, quantisation.cache_note)]
    for warning in dict.fromkeys(_warnings(steps[0], quantisation.cache_note)):
        logger.warning("%s: %s", path, warning)
    return Workload(
        chip=chip,
        ops=tuple(ops),
        skipped=tuple(_left_out(steps[0])),
        path=str(path),
        places=tuple(op.name for op in ops),
        soc_text=soc_text,
        memory=footprint(steps, layers, chip),
    )


def _quantisation(config: Config, path: Path, serving: ServingShape) -> Quantisation:
    if serving.w8a8:
        return Quantisation(W8A8)
    with located(place="quantization_config"):
        return read_quantisation(config, path.parent)


def _layer_counts(model: Architecture, quantisation: Quantisation, chip: Chip) -> LayerCounts:
    def on_chip(scheme: Scheme) -> Scheme:
        if scheme.weights != "fp8" or chip.npu_arch == ARCH_950:
            return scheme
        cause = f"the weights are fp8, which {chip.name} cannot multiply"
        return Scheme(note=f"{cause}, so they are {model.dtype} here; import with --w8a8 for int8")

    return Counter(
        (layer, tuple((op, on_chip(scheme)) for op, scheme in quantisation.of_layer(index)))
        for index, layer in enumerate(model.layers)
    )


def _ops(step: Step, chip: Chip, cache_note: str) -> Iterator[Op]:
    needs_context = step.name.startswith("decode") and len(set(step.serving.context_lengths)) > 1
    name = step.name + f" kv{step.context}" * needs_context
    for fields in step.ops.values():
        notes = {"assumed": [cache_note]} if cache_note and fields["kind"] == "attention" else {}
        with located(place=fields["name"]):
            op = checked(op_from_fields(fields | notes | {"step": name}), chip)
        yield op


def _warnings(step: Step, cache_note: str) -> Iterator[str]:
    yield from filter(None, [*step.notes, cache_note])
    for (op, reason), count in step.skipped.items():
        if reason == UNKNOWN_LAYER:
            yield f"{op!r} is skipped in {count} of {len(step.model.layers)} layers: {reason}"
    if not step.model.vocabulary:
        yield "there is no `vocab_size`, so the times and the memory lack lm_head and the embedding"


def _left_out(step: Step) -> Iterator[Skipped]:
    """Counts are for one step."""
    for (op, reason), count in step.skipped.items():
        yield Skipped(op, count, 0.0, reason)
    reason = "only the language model's own layers are in the times and the memory"
    for part in dict.fromkeys(step.model.other_parts):
        yield Skipped(f"{part} model", 1, 0.0, reason)
    if step.model.draft_layers:
        yield Skipped("multi-token prediction", step.model.draft_layers, 0.0, reason)
