"""A graph with its names resolved, its shapes known and its views folded into the edges."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilefwk.kinds.record import Op, Tensor

if TYPE_CHECKING:
    from tilefwk.kinds.vector import Inferred

Buffer: TypeAlias = tuple[int, int]
"""(the node that writes it, which of its outputs), or (GRAPH_INPUT, which input)."""
GRAPH_INPUT = -1


class Value(NamedTuple):
    """A buffer as one reader sees it: a view gives the same buffer another shape."""

    buffer: Buffer
    tensor: Tensor


@dataclass(frozen=True)
class Operation:
    """A node that computes. It has `inferred` if it is a vector op, and else `cube_op`."""

    name: str
    attributes: dict[str, Any]  # with defaults filled in, `op` among them
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    inferred: "Inferred | None" = None
    cube_op: Op | None = None

    @property
    def lowers(self) -> bool:
        """Whether AutoFuse can make it part of a loop. Any other op keeps its stock kernel."""
        inferred = self.inferred
        return inferred is not None and inferred.fusible and inferred.call.definition.lowers

    @property
    def reduces(self) -> bool:
        return self.inferred is not None and bool(self.inferred.reduced_axes)


@dataclass(frozen=True)
class Dataflow:
    inputs: tuple[Value, ...]
    operations: tuple[Operation, ...]  # each after those that it reads
    outputs: tuple[Value, ...]


def reversed_edges(edges: Sequence[Collection[int]]) -> list[list[int]]:
    """Turn each node's predecessors into its successors, or back."""
    turned: list[list[int]] = [[] for _ in edges]
    for node, others in enumerate(edges):
        for other in others:
            turned[other].append(node)
    return turned


def reachable(edges: Sequence[Collection[int]], order: Sequence[int]) -> list[int]:
    """Give each node a bit for each one that its edges lead to. `order` visits those first."""
    masks = [0] * len(edges)
    for node in order:
        for other in edges[node]:
            masks[node] |= masks[other] | 1 << other
    return masks
