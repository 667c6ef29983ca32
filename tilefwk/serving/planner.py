"""Which plan an op gets, with a store and without one."""

from dataclasses import replace
from functools import partial

from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.key import MEASURED, FunctionKey
from tilefwk.errors import DamagedEntryError
from tilefwk.graph import Graph, fuse
from tilefwk.ops.record import Op
from tilefwk.ops.registry import template_for
from tilefwk.ops.target import Target
from tilefwk.serving.graph_plan import GraphPlan, Plan, plan_tasks, task_blobs
from tilefwk.serving.keys import function_key
from tilefwk.serving.neighbors import borrowed_plan
from tilefwk.serving.plan import MISSES, KernelPlan, Source, untuned_plan
from tilefwk.serving.shelf import Shelf


def unserved(op: Op, target: Target) -> Plan:
    """Default or pinned tilings."""
    if not isinstance(op, Graph):
        return untuned_plan(op, target)
    kernel_graph = fuse(op, target)
    children = plan_tasks(kernel_graph, target, untuned_plan)
    blobs = task_blobs(kernel_graph, children, target)
    return GraphPlan(op, target, function_key(op, target), "default", kernel_graph, children, blobs)


def serve(op: Op, target: Target, shelf: Shelf, key: FunctionKey | None = None) -> Plan:
    key = key or function_key(op, target)
    if isinstance(op, Graph):
        return _serve_graph(op, target, key, shelf)
    return _serve_kernel(op, target, key, shelf)


def _serve_kernel(op: Op, target: Target, key: FunctionKey, shelf: Shelf) -> KernelPlan:
    if op.tiling:
        return untuned_plan(op, target, key)
    return shelf.exact(op, target, key) or borrowed_plan(
        template_for(op, target), key, shelf.family(op, key)
    )


def _serve_graph(graph: Graph, target: Target, key: FunctionKey, shelf: Shelf) -> GraphPlan:
    kernel_graph = fuse(graph, target)
    children = plan_tasks(kernel_graph, target, partial(_serve_kernel, shelf=shelf))
    blobs = task_blobs(kernel_graph, children, target)
    pinned = {child.hash for child in children if child.source == "pinned"}
    source: Source = "neighbor"  # some of its kernels are known, but not the whole
    if all(child.source == "default" for child in children):
        source = "default"
    elif _is_stored_whole(graph, key, blobs, pinned, shelf) and not any(
        child.source in MISSES for child in children
    ):
        source = "cache"
    plan = GraphPlan(graph, target, key, source, kernel_graph, children, blobs)
    is_free = not pinned and all(child.timing != MEASURED for child in children)
    if is_free and plan.time_us > plan.default_us:  # faster kernels on more cores overlap less
        defaults = {child: child.default for child in children}
        return replace(plan, children=tuple(defaults[child] for child in children))
    return plan


def _is_stored_whole(
    graph: Graph, key: FunctionKey, blobs: CacheValue, pinned: set[str], shelf: Shelf
) -> bool:
    """Whether the stored function has exactly these tasks, and all that it calls is there."""
    entry = shelf.entry(graph, key)
    if entry is None:
        return False
    if entry.value != blobs:
        shelf.note_damage(graph, key.hash, DamagedEntryError("its tasks are not this graph's"))
        return False
    function = shelf.functions.get_function(key.hash)
    callees = function and shelf.functions.build_hash_dict(function)
    return bool(callees and not callees.cyclic and pinned.issuperset(callees.missing))
