"""A workload's kernels with the plans that the store serves, and how a user names one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError, suggest
from tilefwk.base.grouping import in_groups
from tilefwk.cache.key import MEASURED
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.results import KernelResult, result_of
from tilefwk.serving.replay import served_plans
from tilefwk.serving.toolchains import ToolchainCheck
from tilefwk.storage.database import Database
from tilefwk.workload import Workload
from tilefwk.workload.record import BusiestPipe

_SHORTEST_HASH = 4
_MOST_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Listed:
    """An op or one task of a graph, with its plan. Its result is timed when first read."""

    index: str  # `3` for ops[3]; `3.1` for the second fused kernel of that graph
    op: Op  # equal kernels of a graph share a plan, which has the name of the first
    plan: Plan
    children: tuple["Listed", ...] = ()  # one for each task of a graph
    caller: "Listed | None" = None
    pipe: BusiestPipe | None = None  # as the profiler recorded it

    @cached_property
    def result(self) -> KernelResult:
        if not self.caller:
            return result_of(self.op, self.plan, index=self.index, pipe=self.pipe)
        graph = self.caller.result
        shared = next(each for each in graph.children if each.hash == self.plan.hash)
        return replace(shared, name=self.op.label, index=self.index, count=graph.count)


def list_kernels(workload: Workload, target: Target, database: Database) -> list[Listed]:
    """List each op. Unlike a replay, this records no hit and queues no miss."""
    listed = []
    pipes = dict(enumerate(workload.profile.busiest_pipes)) if workload.profile else {}
    plans = served_plans(workload, target, database)
    for index, (op, plan) in enumerate(zip(workload.ops, plans, strict=True)):
        whole = Listed(str(index), op, plan.reported, pipe=pipes.get(index))
        children = tuple(
            Listed(f"{index}.{task}", kernel, child.reported, caller=whole)
            for task, (kernel, child) in enumerate(zip(plan.child_ops, plan.children, strict=True))
        )
        listed.append(replace(whole, children=children) if children else whole)
    toolchains = ToolchainCheck(database)
    for _, plan in leaves(listed):
        if plan.timing != MEASURED and not plan.op.tiling:
            toolchains.add(plan.key, target)
    toolchains.check()
    return listed


def results_of(listed: Sequence[Listed]) -> list[KernelResult]:
    return in_groups(lambda _, each: each.result, listed, lambda each: each.op.kind)


def leaves(listed: Sequence[Listed]) -> Iterator[tuple[Listed, KernelPlan]]:
    """List the kernels, with each graph replaced by its tasks."""
    for each in listed:
        if isinstance(each.plan, KernelPlan):
            yield each, each.plan
        else:
            yield from leaves(each.children)


def find_kernel(listed: Sequence[Listed], selector: str) -> Listed:
    """Find a kernel by index, else by name, else by the start of a hash or a part of a name."""
    everything = [each for parent in listed for each in (parent, *parent.children)]
    text, may_be_hash = selector.lower(), len(selector) >= _SHORTEST_HASH
    may_be_part = bool(text) and not text.replace(".", "").lstrip("-").isdigit()
    found = (
        [each for each in everything if each.index == selector]
        or [each for each in everything if each.op.label == selector]
        or [each for each in everything if may_be_hash and each.plan.hash.startswith(text)]
        or [each for each in everything if may_be_part and text in each.op.label.lower()]
    )
    if not found:
        fix = f"give an index from 0 to {len(listed) - 1}, a hash or a name"
        if may_be_part:
            fix += f"; {suggest(selector, (each.op.label[:60] for each in everything))}"
        problem = f"no kernel matches {selector[:60]!r}"
        raise InputError(problem, fix if listed else "the input has none", "--kernel")
    if len({each.plan.hash for each in found}) > 1:
        shown = [f"{each.index} ({each.op.summary()[:60]})" for each in found[:_MOST_SHOWN]]
        fix = f"give an index: {', '.join(shown)}{', ...' * (len(found) > _MOST_SHOWN)}"
        raise InputError(f"{len(found)} kernels match {selector[:60]!r}", fix, "--kernel")
    return found[0]
