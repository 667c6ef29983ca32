"""Graphs of ops: lowering and fusion into kernels, and the task graph that calls those."""

from tilefwk.kinds.graph.composition import GraphComposition
from tilefwk.kinds.graph.profile import from_profile
from tilefwk.kinds.graph.record import Graph
from tilefwk.kinds.registry import OpKind

KIND = OpKind(
    Graph,
    from_profile=from_profile,
    compose=GraphComposition,
    child_kinds=("vector", "matmul", "attention", "sparse_indexer_grad"),
)
