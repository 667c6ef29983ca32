"""The iteration space that the nodes of a graph share, and how each node's shapes sit in it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilefwk.base.errors import InputError
from tilefwk.kinds.vector.shapes import Inferred, Shape, broadcast

Source: TypeAlias = tuple[int, int]
"""(node, which of its outputs), or (INPUT, which input of the kernel)."""
INPUT = -1

_SPLIT_FIX = "split the graph into two kernels there"


class GraphNode(NamedTuple):
    inferred: Inferred
    sources: tuple[Source, ...]


class Frames:
    """A reduction without `keep_dims` squeezes its axes out of every shape downstream.

    A node's frame is True if its shapes are squeezed in that way. A node that no reduction
    feeds takes the frames of its readers, so it may have both.
    """

    def __init__(self, nodes: Sequence[GraphNode]) -> None:
        reducing = [each.inferred for each in nodes if each.inferred.reduced_axes]
        choices = {tuple(axis - len(each.space) for axis in each.reduced_axes) for each in reducing}
        if len(choices) > 1:
            raise InputError("the nodes reduce over different axes", _SPLIT_FIX, "nodes")
        self._axes_from_end = choices.pop() if choices else ()
        self.of_node = _frames(nodes)
        self.space = broadcast(
            [
                self._unsqueezed(node.inferred.space, frame)
                for node, frames in zip(nodes, self.of_node, strict=True)
                for frame in frames
            ]
        )
        self.reduced_axes = tuple(axis + len(self.space) for axis in self._axes_from_end)
        self.kept_axes = tuple(a for a in range(len(self.space)) if a not in self.reduced_axes)
        for each in reducing:
            sums_across = any(result.extent == "across" for result in each.call.definition.results)
            fixed = range(len(self.space)) if sums_across else self.reduced_axes
            if any(self.aligned(each.space)[axis] != self.space[axis] for axis in fixed):
                problem = f"another node stretches an axis that {each.call.op} reduces"
                raise InputError(problem, _SPLIT_FIX, "nodes")

    def aligned(self, shape: Shape, squeezed: bool = False) -> Shape:
        """The shape at the rank of the space."""
        shape = self._unsqueezed(shape, squeezed)
        return (1,) * (len(self.space) - len(shape)) + shape

    def _unsqueezed(self, shape: Shape, squeezed: bool) -> Shape:
        sizes = list(reversed(shape))
        for axis in reversed(self._axes_from_end) if squeezed else ():
            sizes.insert(-axis - 1, 1)
        return tuple(reversed(sizes))


def _frames(nodes: Sequence[GraphNode]) -> list[set[bool]]:
    squeezed: dict[Source, bool] = {}  # for each output that comes after a reduction
    frames: list[set[bool]] = []
    for index, node in enumerate(nodes):
        inferred, axes = node.inferred, node.inferred.reduced_axes
        own = {squeezed[source] for source in node.sources if source in squeezed}
        own |= {False} if axes else set()
        if len(own) > 1:
            problem = f"{inferred.call.op} lines a reduced tensor up with other axes than it had"
            raise InputError(problem, f"reduce with keep_dims, or {_SPLIT_FIX}", "nodes")
        if any(_extent(nodes, source) == "across" for source in node.sources):
            raise InputError("the gradient of a weight is read again", _SPLIT_FIX, "nodes")
        frames.append(own)
        # Axes lost from the front need not be put back: broadcasting does that.
        loses_axes = not inferred.call.keep_dims and axes != tuple(range(len(axes)))
        for which in range(len(inferred.outputs)) if own else ():
            is_reduced = _extent(nodes, (index, which)) == "reduced"
            squeezed[index, which] = True in own or (is_reduced and loses_axes)
    for index in reversed(range(len(nodes))):
        frames[index] = frames[index] or {False}
        for source in nodes[index].sources:
            if source[0] != INPUT and source not in squeezed:
                frames[source[0]] |= frames[index]
    return frames


def _extent(nodes: Sequence[GraphNode], source: Source) -> str:
    index, which = source
    return "full" if index == INPUT else nodes[index].inferred.call.results[which].extent
