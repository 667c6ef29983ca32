"""A model on its chips: the ops of any step that it runs, and the memory that it needs."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tilefwk.base.errors import InputError, located
from tilefwk.base.hardware import ARCH_950, Chip
from tilefwk.base.limits import MAX_WORKLOAD_BYTES
from tilefwk.kinds.record import NoTimingsError, Op, Skipped
from tilefwk.workload.document import Section, parse_document
from tilefwk.workload.fields import checked, op_from_fields
from tilefwk.workload.model.architecture import Architecture, Layer
from tilefwk.workload.model.attention_layers import UNKNOWN_LAYER
from tilefwk.workload.model.config import language_model
from tilefwk.workload.model.layer_fields import read_architecture
from tilefwk.workload.model.layers import Schemes, add_drafts, add_layers
from tilefwk.workload.model.quantisation import Scheme, all_w8a8, read_quantisation
from tilefwk.workload.model.serving_shape import Batch, Deployment
from tilefwk.workload.model.step import Step
from tilefwk.workload.text import text_file

_REMEMBERED_OPS = 8192  # some hundred padded sizes, each with the ops of a step


class ModelStep(NamedTuple):
    """The counts are those of one step."""

    ops: tuple[Op, ...]
    skipped: tuple[Skipped, ...]


@dataclass
class ServedModel:
    """All figures are for one chip."""

    architecture: Architecture
    chip: Chip
    deployment: Deployment
    layers: Mapping[tuple[Layer, Schemes], int]  # how often each distinct one occurs
    draft_schemes: Schemes
    cache_note: str = ""
    family_note: str = ""

    def __post_init__(self) -> None:
        # One token's step holds every weight once, and fails where the chips cannot share a layer.
        self._smallest_step = self._filled(Batch((1,), (1,)))

    def step(
        self, name: str, batch: Batch, prefix: str | None = None, kinds: Collection[str] = ()
    ) -> ModelStep:
        """Return the kernels that this batch launches, or only those of some `kinds`.

        Their names start with the step's.
        """
        step, ops, start = self._filled(batch), [], name if prefix is None else prefix
        for (own_name, fields), count in step.ops.items():
            if kinds and json.loads(fields)["kind"] not in kinds:
                continue
            with located(place=(whole_name := f"{start} {own_name}".strip())):
                op = _checked_op(fields, self.chip)
            if isinstance(op, str):
                step.skipped[own_name, op] += count
                continue
            reads_cache = self.cache_note and "attention" in own_name and " kv" in own_name
            assumed = (*op.assumed, self.cache_note) if reads_cache else op.assumed
            own = {"name": whole_name, "step": name, "count": count, "assumed": assumed}
            ops.append(op.model_copy(update=own))
        skipped = (
            Skipped(op, count, 0.0, why, (name,)) for (op, why), count in step.skipped.items()
        )
        return ModelStep(tuple(ops), tuple(skipped))

    @property
    def weights_bytes(self) -> int:
        return self._smallest_step.weights_bytes

    @property
    def kv_bytes_per_token(self) -> float:
        """Return what each further token of a long request takes."""
        caches = self._smallest_step.caches.items()
        return sum(n * each.token_bytes for each, n in caches if not (each.reach or each.pooled))

    def request_bytes(self, tokens: int, q_len: int = 1) -> int:
        """Return the pages and states of a request, in a step that has `q_len` of its tokens."""
        caches = self._smallest_step.caches.items()
        return sum(count * cache.request_bytes(tokens, q_len) for cache, count in caches)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(filter(None, self._warnings()))

    @property
    def left_out(self) -> tuple[Skipped, ...]:
        """Return the parts of the checkpoint that are in no step, such as a vision encoder."""
        reason = "only the language model's own layers are in the times and the memory"
        parts = dict.fromkeys(self.architecture.other_parts)
        return tuple(Skipped(f"{part} model", 1, 0.0, reason) for part in parts)

    def _warnings(self) -> Iterator[str]:
        model, step = self.architecture, self._smallest_step
        yield from (self.family_note, *step.notes, self.cache_note)
        for (op, reason), count in step.skipped.items():
            if reason == UNKNOWN_LAYER:
                yield f"{op!r} is skipped in {count} of {len(model.layers)} layers: {reason}"
        if not model.vocabulary:
            yield "there is no `vocab_size`, so times and memory lack lm_head and the embedding"
        if self._has_drafts and not model.draft_layers:
            yield "the config has no MTP layer, so drafts come from one dense layer of its sizes"

    @property
    def _has_drafts(self) -> bool:
        return self.deployment.draft_layer and self.deployment.draft_tokens > 0

    def _filled(self, batch: Batch) -> Step:
        step = Step(self.architecture, self.deployment, self.chip, batch)
        add_layers(step, self.layers)
        if self._has_drafts:
            add_drafts(step, self.draft_schemes)
        return step


def served_model(
    path: Path, chip: Chip, deployment: Deployment, document: Section | None = None
) -> ServedModel:
    """Read a config.json, unless its `document` is given, and check that the chips can share it."""
    with located(file=str(path)):
        config = language_model(read_config(path) if document is None else document)
        model = read_architecture(config)
        if deployment.expert_parallel > 1 and model.experts is None:
            raise InputError("the model has no experts", "leave the expert-parallel size at 1")
        with located(place="quantization_config"):
            dtypes = all_w8a8() if deployment.w8a8 else read_quantisation(config, path.parent)

        def on_chip(scheme: Scheme) -> Scheme:
            if scheme.weights != "fp8" or chip.npu_arch == ARCH_950:
                return scheme
            cause = f"the weights are fp8, which {chip.name} cannot multiply"
            return Scheme(
                note=f"{cause}, so they are {model.dtype} here; import with --w8a8 for int8"
            )

        *schemes, draft = (
            tuple((op, on_chip(scheme)) for op, scheme in dtypes.of_layer(index))
            for index in range(len(model.layers) + 1)
        )
        layers = Counter(zip(model.layers, schemes, strict=True))
        return ServedModel(model, chip, deployment, layers, draft, dtypes.cache_note, config.note)


def read_config(path: Path) -> Section:
    (file := text_file(path)).require_at_most(MAX_WORKLOAD_BYTES)
    if not isinstance(document := parse_document(file.read()), Section):
        raise InputError("this is not a model's config.json", "use the model's own file")
    return document


@lru_cache(maxsize=_REMEMBERED_OPS)
def _checked_op(fields: str, chip: Chip) -> Op | str:
    """Return the op of these fields, or the reason why it has no time on this chip."""
    try:
        return checked(op_from_fields(json.loads(fields)), chip)
    except NoTimingsError as error:
        return str(error)
