"""The memory that one chip needs, at the given parallel sizes and at larger ones."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.memory import Memory
from tilefwk.workload.model.architecture import Architecture
from tilefwk.workload.model.layers import LayerCounts, filled
from tilefwk.workload.model.serving_shape import MAX_CHIPS, ServingShape
from tilefwk.workload.model.step import Step


def footprint(steps: list[Step], layers: LayerCounts, chip: Chip) -> Memory:
    largest = max(steps, key=lambda step: step.kv_bytes)
    model, given = largest.model, largest.serving
    least_bytes, larger = largest.weights_bytes + largest.kv_bytes, {}
    for tensor, expert in _larger_sizes(model, given):
        with suppress(InputError):  # the chips cannot share the model evenly
            serving = replace(given, tensor_parallel=tensor, expert_parallel=expert)
            step = Step(model, serving, "", largest.batch, largest.q_len, largest.context)
            if (needed := filled(step, layers).weights_bytes + step.kv_bytes) < least_bytes:
                larger[f"--tp {tensor}" + f" --ep {expert}" * (expert > 1)] = least_bytes = needed
    return Memory(largest.weights_bytes, largest.kv_bytes, chip.memory_bytes, larger)


def _larger_sizes(model: Architecture, given: ServingShape) -> list[tuple[int, int]]:
    """The fewest chips first, and among those the least change."""
    tensors = list(_divisors(model.heads, given.tensor_parallel))
    experts = list(_divisors(model.experts.count if model.experts else 1, given.expert_parallel))
    return sorted(
        ((tensor, expert) for tensor in tensors for expert in experts),
        key=lambda sizes: (max(sizes), sizes[1] != given.expert_parallel, sizes),
    )


def _divisors(total: int, least: int) -> Iterator[int]:
    return (size for size in range(least, min(total, MAX_CHIPS) + 1) if total % size == 0)
