"""Proof that a plan computes the right thing: run it in NumPy and compare with the untiled op."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_EXECUTED_ELEMENTS, MAX_EXECUTED_US
from tilefwk.cache.args_binding import bind_launch
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.protocols import Executable, agree

MATCHES, DIFFERS, TOO_LARGE = "matches", "differs", "too large"
NO_REFERENCE = "no reference"


def execution_verdict(run: Callable[[], bool], simulated_us: float) -> str:
    if simulated_us > MAX_EXECUTED_US:
        return TOO_LARGE
    try:
        return MATCHES if run() else DIFFERS
    except InputError:  # the only bad input left is a size past a limit
        return TOO_LARGE


def run_kernel(template: Executable[Any], launch: LaunchRecord) -> bool:
    """The kernel gets its inputs in the order of its argument block, as it would on a device."""
    shapes = [each.shape for each in template.inputs + template.outputs]
    # The other axes of an empty tensor count too: NumPy and the tile loops still span them.
    if sum(prod(max(size, 1) for size in shape) for shape in shapes) > MAX_EXECUTED_ELEMENTS:
        raise InputError("its tensors are too large to execute")
    slots = bind_launch(launch, template.inputs, template.outputs).slots
    inputs = template.sample_inputs(np.random.default_rng(0))
    bound = [inputs[slot.index or 0] for slot in slots if slot.holds == "input"]
    if [each.shape for each in bound] != [each.shape for each in inputs]:
        return False
    with np.errstate(all="ignore"):
        pairs = zip(template.run_tiled(launch, bound), template.run_untiled(inputs), strict=True)
        return all(agree(got, wanted) for got, wanted in pairs)
