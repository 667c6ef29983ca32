"""Proof that a plan computes the right thing: run it in NumPy and compare with the untiled op."""

import logging
from math import prod

import numpy as np

from tilefwk.cache.args_binding import bind_launch
from tilefwk.errors import DamagedEntryError, InputError
from tilefwk.graph import execute_graph
from tilefwk.limits import MAX_EXECUTED_ELEMENTS, MAX_EXECUTED_US
from tilefwk.ops.proof import agree
from tilefwk.serving.graph_plan import GraphPlan, Plan, called_hash
from tilefwk.serving.plan import KernelPlan

MATCHES, DIFFERS, TOO_LARGE = "matches", "differs", "too large"
NO_REFERENCE = "no reference"

log = logging.getLogger(__name__)


def execute(plan: Plan) -> str:
    if not plan.has_simulation:
        return NO_REFERENCE
    if _simulated_us(plan) > MAX_EXECUTED_US:
        return TOO_LARGE
    try:
        return _execute_graph(plan) if isinstance(plan, GraphPlan) else _execute_kernel(plan)
    except InputError:  # the only bad input left is a size past a limit
        return TOO_LARGE


def _simulated_us(plan: Plan) -> float:
    kernels = plan.children if isinstance(plan, GraphPlan) else (plan,)
    return sum(kernel.simulation.time_us for kernel in kernels)


def _execute_graph(plan: GraphPlan) -> str:
    launches = {called_hash(child, plan.target): child.launch for child in plan.children}
    try:
        execute_graph(plan.op, plan.blobs, launches, plan.target)
    except DamagedEntryError as difference:
        log.warning("%s: %s", plan.op.label, difference)
        return DIFFERS
    return MATCHES


def _execute_kernel(plan: KernelPlan) -> str:
    """The kernel gets its inputs in the order of its argument block, as it would on a device."""
    template = plan.template
    shapes = [each.shape for each in template.inputs + template.outputs]
    # The other axes of an empty tensor count too: NumPy and the tile loops still span them.
    if sum(prod(max(size, 1) for size in shape) for shape in shapes) > MAX_EXECUTED_ELEMENTS:
        return TOO_LARGE
    slots = bind_launch(plan.launch, template.inputs, template.outputs).slots
    inputs = template.sample_inputs(np.random.default_rng(0))
    bound = [inputs[slot.index or 0] for slot in slots if slot.holds == "input"]
    if [each.shape for each in bound] != [each.shape for each in inputs]:
        return DIFFERS
    with np.errstate(all="ignore"):
        pairs = zip(
            template.run_tiled(plan.launch, bound), template.run_untiled(inputs), strict=True
        )
        return MATCHES if all(agree(got, wanted) for got, wanted in pairs) else DIFFERS
