"""A function as the vendor's four blobs: header, topology, programs and ready list.

A function is a DAG of tasks. Each task runs a program, and tasks may share one. A program is
either a kernel's launch record or a call to another function by hash.
"""

import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, lru_cache
from heapq import heappop, heappush
from itertools import accumulate

from tilefwk.base.errors import DamagedEntryError

_HEADER = struct.Struct("<4Q")  # tasks, virtual nodes, ready entries, programs
_NODE = struct.Struct("<QIIQqQ")  # type, ext type, ext count, program, ready count, successors
_WORD_BYTES = 8
_NO_PROGRAM = 0xFFFFFFFF
_MIN_SHARED_SUCCESSORS = 10  # the vendor's threshold for a virtual node
_DISAGREE = "their sizes, offsets or counts disagree"

# A call has 20 bytes and a launch record at least 32, so neither can be read as the other.
_CALL = re.compile(rb"CALL([0-9a-f]{16})")


class CoreType(IntEnum):
    AIV = 0
    AIC = 1
    MIX = 2  # never stored: a kernel that uses both kinds of core is an AIC task
    AICPU = 3
    HUB = 4  # takes no core and no time
    VIRTUAL_PURE = 5
    VIRTUAL_MIX = 6


_READY_ORDER = (CoreType.AIC, CoreType.AIV, CoreType.AICPU)


@dataclass(frozen=True)
class Task:
    core_type: CoreType
    program: int
    successors: tuple[int, ...] = ()
    ext_type: int = 0  # the opcode and communication parameters of an AICPU task
    ext_params: tuple[int, ...] = ()


@dataclass(frozen=True)
class CacheValue:
    header: bytes
    topo: bytes
    bins: bytes
    ready: bytes


@dataclass(frozen=True)
class Function:
    """Decoded blobs. Node ids number the tasks, then the virtual nodes."""

    tasks: tuple[Task, ...]  # as stored: a successor may be a virtual node
    virtual_nodes: tuple[Task, ...]
    ready_counts: tuple[int, ...]  # minus the number of tasks that each node waits for
    programs: tuple[bytes, ...]
    ready: tuple[int, ...]  # the tasks that wait for nothing

    def successors_of(self, task_id: int) -> tuple[int, ...]:
        """The tasks that wait for this one, looking through a virtual node."""
        successors = self.tasks[task_id].successors
        if successors and successors[0] >= len(self.tasks):
            return self.virtual_nodes[successors[0] - len(self.tasks)].successors
        return successors

    def callees(self) -> list[str]:
        """The hash that each calling task names, in task order, with repeats."""
        called = [callee_of(program) for program in self.programs]
        return [callee for task in self.tasks if (callee := called[task.program])]


def call_program(function_hash: str) -> bytes:
    program = b"CALL" + function_hash.encode()
    if not _CALL.fullmatch(program):
        raise ValueError(f"a function hash is 16 lower-case hex digits, not {function_hash!r}")
    return program


def callee_of(program: bytes) -> str | None:
    """The hash that a program calls; None for a launch record."""
    call = _CALL.fullmatch(program)
    return call[1].decode() if call else None


def encode_function(tasks: Sequence[Task], programs: Sequence[bytes]) -> CacheValue:
    """The blobs of a task graph. Raises ValueError for a graph that could not run to its end."""
    tasks = [replace(task, successors=tuple(sorted(set(task.successors)))) for task in tasks]
    _check_tasks(tasks, len(programs))
    successors = [task.successors for task in tasks]
    waits = _predecessor_counts(successors)
    if len(run_order(successors)) < len(tasks):
        raise ValueError("the tasks wait for each other in a cycle")
    sources = [index for index, count in enumerate(waits) if count == 0]
    ready = [(i, kind) for kind in _READY_ORDER for i in sources if tasks[i].core_type == kind]
    if not ready or any(
        tasks[i].core_type == CoreType.HUB and tasks[i].successors for i in sources
    ):
        raise ValueError("a function must start with tasks that take a core")
    nodes, waits, slack_bytes = _with_virtual_nodes(tasks, waits)
    records = [_pack_node(node, count) for node, count in zip(nodes, waits, strict=True)]
    return CacheValue(
        header=_HEADER.pack(len(tasks), len(nodes) - len(tasks), len(ready), len(programs)),
        topo=_sized(_indexed(records) + bytes(slack_bytes)),
        bins=_bins(programs),
        ready=_sized(b"".join(_words(entry) for entry in ready)),
    )


def encode_kernel(core_type: CoreType, program: bytes) -> CacheValue:
    """Return the blobs of a function of one task."""
    graph = _one_task(core_type)
    return CacheValue(graph.header, graph.topo, _bins([program]), graph.ready)


@cache
def _one_task(core_type: CoreType) -> CacheValue:
    return encode_function([Task(core_type, program=0)], [b""])


def decode_function(value: CacheValue) -> Function:
    """Read blobs back. Only bytes that `encode_function` would write are accepted."""
    try:
        programs = _unpack_programs(value)
        if _bins(programs) != value.bins:
            raise ValueError(_DISAGREE)
        graph = _decode_graph(value.header, value.topo, value.ready)
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise DamagedEntryError(f"the stored blobs are damaged: {error}") from error
    return Function(graph.tasks, graph.virtual_nodes, graph.ready_counts, programs, graph.ready)


@lru_cache(maxsize=8)  # every kernel has one of two graphs
def _decode_graph(header: bytes, topo: bytes, ready: bytes) -> Function:
    """Read and check all but the programs, which it leaves empty."""
    graph = _unpack_graph(header, topo, ready)
    unmerged = [graph.successors_of(index) for index in range(len(graph.tasks))]
    # Checked first, so that a few damaged bytes cannot ask for a huge encoding.
    if sum(map(len, unmerged)) * _WORD_BYTES > len(topo):
        raise ValueError("more edges than the topology has room for")
    tasks = [
        replace(task, successors=successors)
        for task, successors in zip(graph.tasks, unmerged, strict=True)
    ]
    written = encode_function(tasks, graph.programs)
    if (written.header, written.topo, written.ready) != (header, topo, ready):
        raise ValueError(_DISAGREE)
    return graph


def run_order(successors: Sequence[Collection[int]]) -> list[int]:
    """Each node before its successors, else the lowest first. Leaves out what a cycle holds up."""
    waits = _predecessor_counts(successors)
    ready = [node for node, count in enumerate(waits) if count == 0]
    order = []
    while ready:
        order.append(heappop(ready))
        for successor in successors[order[-1]]:
            waits[successor] -= 1
            if waits[successor] == 0:
                heappush(ready, successor)
    return order


def _check_tasks(tasks: Sequence[Task], program_count: int) -> None:
    for index, task in enumerate(tasks):
        if task.core_type not in (*_READY_ORDER, CoreType.HUB):
            raise ValueError(f"task {index} cannot have core type {task.core_type.name}")
        if not 0 <= task.program < program_count:
            raise ValueError(f"task {index} names a program that does not exist")
        if not all(0 <= successor < len(tasks) for successor in task.successors):
            raise ValueError(f"task {index} names a successor that does not exist")


def _predecessor_counts(successors: Sequence[Collection[int]]) -> list[int]:
    counts = [0] * len(successors)
    for following in successors:
        for successor in following:
            counts[successor] += 1
    return counts


def _with_virtual_nodes(tasks: list[Task], waits: list[int]) -> tuple[list[Task], list[int], int]:
    """Route m tasks with the same k successors through one node: m + k edges, not m * k.

    The vendor's blob keeps the room of the edges removed; its size is the third result.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, task in enumerate(tasks):
        # The vendor's pass overwrites the parameters of a task that has any.
        if len(task.successors) >= _MIN_SHARED_SUCCESSORS and not task.ext_params:
            groups.setdefault(task.successors, []).append(index)
    nodes, waits, slack_bytes = list(tasks), list(waits), 0
    for successors, members in groups.items():
        for member in members:
            nodes[member] = replace(tasks[member], successors=(len(nodes),))
        pure = all(waits[successor] == len(members) for successor in successors)
        kind = CoreType.VIRTUAL_PURE if pure else CoreType.VIRTUAL_MIX
        nodes.append(Task(kind, _NO_PROGRAM, successors, tasks[members[0]].ext_type))
        waits.append(len(members))
        slack_bytes += _WORD_BYTES * len(members) * (len(successors) - 1)
    return nodes, waits, slack_bytes


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _sized(data: bytes) -> bytes:
    return _words([len(data)]) + data


def _indexed(records: Sequence[bytes]) -> bytes:
    """An offset table, then the records. Offsets count the size word that will precede them."""
    first = _WORD_BYTES * (1 + len(records))
    offsets = list(accumulate(map(len, records[:-1]), initial=first))
    return _words(offsets) + b"".join(records)


def _bins(programs: Sequence[bytes]) -> bytes:
    return _sized(_indexed([_sized(program) for program in programs]))


def _pack_node(node: Task, waits: int) -> bytes:
    counts = len(node.ext_params), node.program, -waits, len(node.successors)
    fixed = _NODE.pack(node.core_type, node.ext_type, *counts)
    return fixed + _words((*node.successors, *node.ext_params))


def _read_words(blob: bytes, offset: int, count: int) -> tuple[int, ...]:
    if count < 0 or offset + _WORD_BYTES * count > len(blob):
        raise ValueError("a blob is cut short")
    return struct.unpack_from(f"<{count}q", blob, offset)


def _unpack_programs(value: CacheValue) -> tuple[bytes, ...]:
    """Read records in turn, since they lie back to back. Offset tables are only compared."""
    count, programs = _HEADER.unpack(value.header)[-1], []
    offset = _WORD_BYTES * (1 + count)
    for _ in range(count):
        (size,) = struct.unpack_from("<Q", value.bins, offset)
        offset += _WORD_BYTES + size
        programs.append(value.bins[offset - size : offset])
    return tuple(programs)


def _unpack_graph(header: bytes, topo: bytes, ready: bytes) -> Function:
    task_count, virtual_count, ready_count, program_count = _HEADER.unpack(header)
    nodes, ready_counts = [], []
    offset = _WORD_BYTES * (1 + task_count + virtual_count)
    for _ in range(task_count + virtual_count):
        kind, ext_type, ext_count, program, count, edges = _NODE.unpack_from(topo, offset)
        words = _read_words(topo, offset + _NODE.size, edges + ext_count)
        nodes.append(Task(CoreType(kind), program, words[:edges], ext_type, words[edges:]))
        ready_counts.append(count)
        offset += _NODE.size + _WORD_BYTES * len(words)
    return Function(
        tasks=tuple(nodes[:task_count]),
        virtual_nodes=tuple(nodes[task_count:]),
        ready_counts=tuple(ready_counts),
        programs=(b"",) * program_count,
        ready=_read_words(ready, _WORD_BYTES, 2 * ready_count)[::2],
    )
