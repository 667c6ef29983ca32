"""Which plan an op gets from a store."""

from dataclasses import replace
from functools import partial

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.key import MEASURED, FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import composition_of, template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.neighbors import borrowed_plan
from tilefwk.serving.plans.composite import CompositePlan, Plan, composite_plan
from tilefwk.serving.plans.deferred import DeferredPlan
from tilefwk.serving.plans.kernel import MISSES, KernelPlan, Source, untuned_plan
from tilefwk.serving.plans.keys import function_key


def serve(op: Op, target: Target, entries: EntryReader, key: FunctionKey | None = None) -> Plan:
    key = key or function_key(op, target)
    if composition := composition_of(op, target):
        serve_child = partial(_serve_kernel, entries=entries)
        return _served_whole(composite_plan(op, target, key, composition, serve_child), entries)
    return _serve_kernel(op, target, key, entries)


def _serve_kernel(op: Op, target: Target, key: FunctionKey, entries: EntryReader) -> KernelPlan:
    wrong = entries.wrong
    if op.tiling or not op.has_tiling:
        plan = untuned_plan(op, target, key)
    else:
        plan = entries.exact(op, target, key) or _untuned_choice(op, target, key, entries)
        if wrong and wrong.of_plan(plan, target):
            plan = wrong.in_place_of(plan, target)
    # A graph's stored time is the model's alone.
    return wrong.judged(plan, target) if entries.measured else plan


def _untuned_choice(op: Op, target: Target, key: FunctionKey, entries: EntryReader) -> KernelPlan:
    template = template_for(op, target)
    if quick := template.quick_tiling():
        return DeferredPlan(template, key, *quick)
    return borrowed_plan(template, key, entries.family(op, key))


def _served_whole(plan: CompositePlan, entries: EntryReader) -> CompositePlan:
    children = plan.children
    pinned = {child.hash for child in children if child.source == "pinned"}
    source: Source = "neighbor"  # some of its kernels are known, but not the whole
    if all(child.source == "default" for child in children):
        source = "default"
    elif _is_stored_whole(plan, pinned, entries) and not any(
        child.source in MISSES for child in children
    ):
        source = "cache"
    plan = replace(plan, source=source)
    is_free = not pinned and all(child.timing != MEASURED for child in children)
    if is_free and plan.time_us > plan.default_us:  # faster kernels on more cores overlap less
        is_wrong = any(entries.wrong.of_plan(each, plan.target) for each in plan.default.children)
        return plan if is_wrong else plan.default
    return plan


def _is_stored_whole(plan: CompositePlan, pinned: set[str], entries: EntryReader) -> bool:
    """Whether the stored function has exactly these tasks, and all that it calls is there."""
    entry = entries.entry(plan.op, plan.key)
    if entry is None:
        return False
    if entry.value != plan.blobs:
        entries.note_damage(plan.op, plan.hash, DamagedEntryError("its tasks are not this graph's"))
        return False
    function = entries.functions.get_function(plan.hash)
    callees = function and entries.functions.build_hash_dict(function)
    return bool(callees and not callees.cyclic and pinned.issuperset(callees.missing))
