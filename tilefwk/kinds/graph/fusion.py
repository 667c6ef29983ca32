"""Fusion: rounds of greedy pairwise merges of the loops that lowering gave."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from tilefwk.base.hardware import ARCH_A2
from tilefwk.base.limits import MAX_FUSED_NODES
from tilefwk.kinds.graph.dataflow import Buffer, Dataflow, Value, reachable, reversed_edges
from tilefwk.kinds.graph.lowering import Loop, loads
from tilefwk.kinds.target import Target

_MAX_INPUTS_A2, _MAX_INPUTS_950 = 8, 14  # the vendor's, like the next two
_MAX_SIBLING_WRITE_BYTES = 13 * 2**30
_MAX_OPS_AFTER_REDUCE = 3
_UB_BYTES_PER_ROW_ELEMENT = 16  # an fp32 input and output, each double-buffered
_NEAREST_READERS = 64  # of one buffer, that each reader is paired with; keeps a round linear


@dataclass(eq=False)
class Group:
    """A kernel in the making. Masks have a bit for each loop."""

    members: frozenset[int]  # positions of operations
    reads: list[Value]
    writes: list[Value]  # only what the graph returns or another group reads
    space: tuple[int, ...]  # what it loops over
    fusible: bool
    reduced: tuple[int, ...] | None  # the shape that its reduction gives, if it has one
    ops_after_reduce: int
    loops: int
    ancestors: int
    descendants: int

    def __post_init__(self) -> None:
        self.first, self.last = min(self.members), max(self.members)
        self.size = len(self.members) + len(self.reads) + len(self.writes)
        self.buffers = {value.buffer: value.tensor.size_bytes for value in self.reads + self.writes}
        self.merged_into: Group | None = None

    def current(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def fuse_loops(flow: Dataflow, loops: Sequence[Loop], target: Target) -> list[Group]:
    """The groups, by the position of their first operation."""
    solver = _Solver(flow, loops, target)
    for _ in range(target.config.max_fuse_rounds):
        if not solver.run_round():
            break
    return solver.in_order()


def _proximity(one: Group, other: Group) -> int:
    return max(abs(one.first - other.last), abs(other.first - one.last))


def _shared_bytes(one: Group, other: Group) -> int:
    return sum(size for buffer, size in one.buffers.items() if buffer in other.buffers)


class _Solver:
    def __init__(self, flow: Dataflow, loops: Sequence[Loop], target: Target) -> None:
        self._operations, self._config = flow.operations, target.config
        self._max_inputs = _MAX_INPUTS_A2 if target.chip.npu_arch == ARCH_A2 else _MAX_INPUTS_950
        self._ub_bytes = target.chip.ub_bytes
        self._returned = {value.buffer for value in flow.outputs}
        roots = [flow.operations[loop.root] for loop in loops]
        reads = [loads(flow.operations, loop.members) for loop in loops]
        writers = {out.buffer: index for index, root in enumerate(roots) for out in root.outputs}
        before = [{writers[v.buffer] for v in each if v.buffer in writers} for each in reads]
        ancestors = reachable(before, range(len(loops)))
        descendants = reachable(reversed_edges(before), range(len(loops))[::-1])
        self._readers: dict[Buffer, int] = defaultdict(int)
        self._groups: set[Group] = set()
        for index, (loop, root) in enumerate(zip(loops, roots, strict=True)):
            for value in reads[index]:
                self._readers[value.buffer] |= 1 << index
            group = Group(
                members=loop.members,
                reads=reads[index],
                writes=list(root.outputs),
                space=root.inferred.space if root.inferred else (),
                fusible=loop.fusible,
                reduced=root.outputs[0].tensor.shape if root.reduces else None,
                ops_after_reduce=0,
                loops=1 << index,
                ancestors=ancestors[index],
                descendants=descendants[index],
            )
            self._groups.add(group)

    def in_order(self) -> list[Group]:
        return sorted(self._groups, key=lambda group: (group.first, group.loops))

    def run_round(self) -> bool:
        """Merge the legal pairs, those that share most first. Says whether there were any."""
        pairs = [pair for pair in dict.fromkeys(self._neighbours()) if self._is_legal(*pair)]
        pairs.sort(key=lambda pair: (-_shared_bytes(*pair), _proximity(*pair), pair[0].first))
        for one, other in pairs:
            one, other = one.current(), other.current()
            if one is not other and self._is_legal(one, other):
                self._merge(one, other)
        return bool(pairs)

    def _neighbours(self) -> Iterator[tuple[Group, Group]]:
        """Pairs that touch a common buffer."""
        users = defaultdict(list)
        for group in self.in_order():
            for buffer in group.buffers if group.fusible else ():
                users[buffer].append(group)
        for groups in users.values():
            for index, one in enumerate(groups):
                for other in groups[index + 1 : index + 1 + _NEAREST_READERS]:
                    yield one, other

    def _is_legal(self, one: Group, other: Group) -> bool:
        if one.size + other.size > min(self._config.max_fusion_size, MAX_FUSED_NODES):
            return False
        if one.ancestors & other.loops:
            one, other = other, one
        if one.descendants & other.ancestors:  # a third group would have to run between them
            return False
        is_chain = one.descendants & other.loops
        if not (self._may_feed(one, other) if is_chain else self._may_run_beside(one, other)):
            return False
        inputs = {*one.reads, *other.reads}.difference(one.writes)
        return len(inputs) <= self._max_inputs and _shared_bytes(one, other) > 0

    def _may_feed(self, producer: Group, consumer: Group) -> bool:
        written = {value.buffer: value for value in producer.writes}
        if any(written.get(value.buffer, value) != value for value in consumer.reads):
            return False  # read through a view, so the loop axes differ
        if producer.reduced is None:
            return producer.space == consumer.space
        after = producer.ops_after_reduce + len(consumer.members - producer.members)
        if consumer.reduced is not None or after > _MAX_OPS_AFTER_REDUCE:
            return False
        return consumer.space == producer.reduced or (
            consumer.space == producer.space and self._holds_rows(producer.space, producer.reduced)
        )

    def _holds_rows(self, space: tuple[int, ...], reduced: tuple[int, ...]) -> bool:
        """Whether a reduction's result can be spread back over its input without a second pass.

        That takes kept axes that lead, and room in UB for all that one result is made from.
        """
        return any(
            reduced == space[:kept] + (1,) * (len(space) - kept)
            and prod(space[kept:]) * _UB_BYTES_PER_ROW_ELEMENT <= self._ub_bytes
            for kept in range(len(space))
        )

    def _may_run_beside(self, one: Group, other: Group) -> bool:
        return (
            one.reduced is None
            and other.reduced is None
            and one.space == other.space
            and _proximity(one, other) <= self._config.max_proximity
            and sum(value.tensor.size_bytes for value in one.writes + other.writes)
            <= _MAX_SIBLING_WRITE_BYTES
        )

    def _merge(self, one: Group, other: Group) -> None:
        if one.ancestors & other.loops:
            one, other = other, one
        members, loops = one.members | other.members, one.loops | other.loops
        follows_reduce = 0 if one.reduced is None else len(other.members - one.members)
        merged = Group(
            members=members,
            reads=loads(self._operations, members),
            writes=[
                value
                for value in one.writes + other.writes
                if value.buffer in self._returned or self._readers[value.buffer] & ~loops
            ],
            space=one.space,
            fusible=True,
            reduced=other.reduced if one.reduced is None else one.reduced,
            ops_after_reduce=one.ops_after_reduce + other.ops_after_reduce + follows_reduce,
            loops=loops,
            ancestors=(one.ancestors | other.ancestors) & ~loops,
            descendants=(one.descendants | other.descendants) & ~loops,
        )
        one.merged_into = other.merged_into = merged
        self._groups -= {one, other}
        for group in self._groups:
            if group.loops & merged.descendants:
                group.ancestors |= loops | merged.ancestors
            elif group.loops & merged.ancestors:
                group.descendants |= loops | merged.descendants
        self._groups.add(merged)
