"""Graphs of ops: lowering and fusion into kernels, and the task graph that calls those."""

from tilefwk.graph.execution import execute_graph
from tilefwk.graph.kernels import KernelGraph, fuse, unfused
from tilefwk.graph.record import FUSION_SETTINGS, Graph, parse_any_op
from tilefwk.graph.tasks import encode_graph, schedule_graph

__all__ = [
    "FUSION_SETTINGS",
    "Graph",
    "KernelGraph",
    "encode_graph",
    "execute_graph",
    "fuse",
    "parse_any_op",
    "schedule_graph",
    "unfused",
]
