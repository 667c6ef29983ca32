"""A model's config and a serving shape as a workload, with the memory that it needs."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.base.hardware.memory import Memory
from tilefwk.kinds.record import Skipped
from tilefwk.workload.document import Section
from tilefwk.workload.fields import choose_chip
from tilefwk.workload.model.config import language_model
from tilefwk.workload.model.served import ServedModel, served_model
from tilefwk.workload.model.serving_shape import MAX_CHIPS, Batch, ServingShape
from tilefwk.workload.record import Workload

logger = logging.getLogger(__name__)

_PREFILL_CHUNK_TOKENS = 8192  # servers feed a longer prompt in chunks


def read_model(document: Section, path: Path, soc: str | None, serving: ServingShape) -> Workload:
    if soc is None:
        language_model(document)  # a model that cannot be read needs no chip
        raise InputError("a model's config names no chip", "pass --soc, as in --soc 910B2")
    chip, soc_text = choose_chip(soc, None, path, "")
    model, batches = served_model(path, chip, serving, document), list(_batches(serving))
    steps = [model.step(name, batch, prefix) for name, prefix, batch in batches]
    ops = tuple(op for step in steps for op in step.ops)
    for warning in model.warnings:
        logger.warning("%s: %s", path, warning)
    skipped: dict[tuple[str, str], Skipped] = {}
    for each in (each for step in steps for each in step.skipped):
        earlier = skipped.get(key := (each.op, each.reason))
        skipped[key] = replace(earlier, steps=earlier.steps + each.steps) if earlier else each
    return Workload(
        chip=chip,
        ops=ops,
        skipped=(*skipped.values(), *model.left_out),
        path=str(path),
        places=tuple(op.name for op in ops),
        soc_text=soc_text,
        memory=_footprint(model, [batch for *_, batch in batches]),
    )


def _batches(serving: ServingShape) -> Iterator[tuple[str, str, Batch]]:
    """Yield a prefill and the decodes of each context, with the step's name and that of its ops."""
    contexts, q_len = tuple(dict.fromkeys(serving.context_lengths)), 1 + serving.draft_tokens
    for context in contexts:
        chunk = min(context, _PREFILL_CHUNK_TOKENS)
        name = f"prefill {context}" + " last chunk" * (chunk < context)
        yield name, name, Batch((chunk,), (context,))
    for size in dict.fromkeys(serving.batch_sizes):
        for context in contexts:
            name, suffix = f"decode b{size}", f" kv{context}" * (len(contexts) > 1)
            yield name + suffix, name, Batch((q_len,) * size, (max(context, q_len),) * size)


def _footprint(model: ServedModel, batches: list[Batch]) -> Memory:
    """Return the memory of the largest step, also at those larger parallel sizes that need less."""

    def kv_bytes(served: ServedModel, batch: Batch) -> int:
        return len(batch.q_lens) * served.request_bytes(batch.kv_lens[0], batch.q_lens[0])

    largest = max(batches, key=lambda batch: kv_bytes(model, batch))
    least_bytes, larger = model.weights_bytes + kv_bytes(model, largest), {}
    for tensor, expert in _larger_sizes(model):
        with suppress(InputError):  # the chips cannot share the model evenly
            sizes = replace(model.deployment, tensor_parallel=tensor, expert_parallel=expert)
            other = replace(model, deployment=sizes)
            if (needed := other.weights_bytes + kv_bytes(other, largest)) < least_bytes:
                larger[f"--tp {tensor}" + f" --ep {expert}" * (expert > 1)] = least_bytes = needed
    return Memory(model.weights_bytes, kv_bytes(model, largest), model.chip.memory_bytes, larger)


def _larger_sizes(served: ServedModel) -> list[tuple[int, int]]:
    """Return the fewest chips first, and among those the least change."""
    model, given = served.architecture, served.deployment
    tensors = list(_divisors(model.heads, given.tensor_parallel))
    experts = list(_divisors(model.experts.count if model.experts else 1, given.expert_parallel))
    return sorted(
        ((tensor, expert) for tensor in tensors for expert in experts),
        key=lambda sizes: (max(sizes), sizes[1] != given.expert_parallel, sizes),
    )


def _divisors(total: int, least: int) -> Iterator[int]:
    return (size for size in range(least, min(total, MAX_CHIPS) + 1) if total % size == 0)
