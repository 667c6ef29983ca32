"""A graph behind the protocol of kinds that have children."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilefwk.base.caching import cached_property
from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.graph.execution import execute_graph
from tilefwk.kinds.graph.kernels import KernelGraph, fuse, unfused
from tilefwk.kinds.graph.lowering import vectorize_matmuls
from tilefwk.kinds.graph.record import Graph
from tilefwk.kinds.graph.tasks import encode_graph, schedule_graph
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.sim.program import Simulation
from tilefwk.sim.scheduler import Schedule


@dataclass(frozen=True)
class GraphComposition:
    """Fusion waits until the kernels are asked for: checking a file needs only the unfused ones."""

    _graph: Graph
    _target: Target
    _lower: Callable[[Graph, Target], KernelGraph] = fuse

    @cached_property
    def _kernel_graph(self) -> KernelGraph:
        return self._lower(self._graph, self._target)

    @property
    def kernels(self) -> tuple[Op, ...]:
        return self._kernel_graph.kernels

    @property
    def dependencies(self) -> tuple[tuple[int, ...], ...]:
        return self._kernel_graph.dependencies

    @property
    def fusion_passes(self) -> frozenset[str]:
        flow = self._graph.dataflow
        lowered = vectorize_matmuls(flow, self._target.config.max_k_for_vectorize_mm)
        has_products = len(lowered.operations) > len(flow.operations) and not self._graph.operator
        return frozenset(["matmul"] * has_products)

    def references(self) -> dict[str, "GraphComposition"]:
        if self._graph.operator:
            return {}
        return {"unfused": GraphComposition(self._graph, self._target, unfused)}

    def blobs(self, child_hashes: Sequence[str]) -> CacheValue:
        return encode_graph(self._kernel_graph, child_hashes)

    def schedule(self, blobs: CacheValue, simulations: Mapping[str, Simulation]) -> Schedule:
        return schedule_graph(blobs, simulations, self._target.chip)

    def execute(self, blobs: CacheValue, launches: Mapping[str, LaunchRecord]) -> None:
        execute_graph(self._graph, blobs, launches, self._target)
