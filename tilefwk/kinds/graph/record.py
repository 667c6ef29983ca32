"""The `graph` op as a workload file writes it."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator
from typing_extensions import Self

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.autofuse.settings import FUSION_SETTINGS
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_GRAPH_NODES
from tilefwk.kinds.graph.dataflow import Dataflow
from tilefwk.kinds.graph.resolving import GraphInput, Name, ResolvedGraph, ResolvedNode, resolve
from tilefwk.kinds.record import Op


class Graph(Op):
    kind: ClassVar[str] = "graph"

    inputs: dict[Name, GraphInput] = {}  # noqa: RUF012 (pydantic copies it)
    nodes: tuple[ResolvedNode, ...]
    outputs: tuple[Name, ...]
    operator: Annotated[str, Field(max_length=100)] = ""
    """The one stock operator that these steps stand for. AutoFuse then compiles none of them."""

    @model_validator(mode="before")
    @classmethod
    def _within_limits(cls, fields: Any) -> Any:
        for key in ("nodes", "inputs", "outputs"):
            given = fields.get(key) if isinstance(fields, Mapping) else None
            limit = MAX_GRAPH_NODES * (1 if key == "nodes" else 4)
            if isinstance(given, list | tuple | dict) and len(given) > limit:
                problem = f"{len(given)} {key} are over the limit of {limit}"
                raise InputError(problem, "give one layer, with a count", key)
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tiling is not None:
            fix = "list the kernel as an op of its own to pin it"
            raise InputError("a graph has no tiling of its own", fix, "tiling")
        if not self.dataflow.operations:
            raise InputError("the graph computes nothing", "name a node's result", "outputs")
        return self

    def __hash__(self) -> int:
        return hash(json.dumps(self.identity()))

    @cached_property
    def _resolved(self) -> ResolvedGraph:
        return resolve(self.inputs, self.nodes, self.outputs)

    @property
    def dataflow(self) -> Dataflow:
        return self._resolved.dataflow

    def identity(self) -> dict[str, Any]:
        """Names and spellings are left out. The order of the nodes stays: fusion depends on it."""
        operator = {"operator": self.operator} if self.operator else {}
        return {"kind": self.kind, "l2": self.l2, **self._resolved.fields, **operator}

    def summary(self) -> str:
        ops = [operation.attributes["op"] for operation in self.dataflow.operations]
        return f"Graph {', '.join(ops[:3])}{f' and {len(ops) - 3} more' if ops[3:] else ''}"

    def sizes(self) -> tuple[float, ...]:
        return (float(max(sum(value.tensor.elements for value in self.dataflow.inputs), 1)),)

    def hashed_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        from tilefwk.kinds.vector import att  # only a workload with a graph pays for it

        settings = {name: getattr(config, name) for name in FUSION_SETTINGS}
        forced_name = config.force_template_op_name
        forcing = att.hashed_settings(config, forced_name)
        if not forcing or not forced_name:
            return settings | forcing
        # A kernel is named after its nodes, so only a graph with such a node can be affected.
        operations = enumerate(self.dataflow.operations)
        named = [position for position, each in operations if each.name in forced_name]
        return settings | forcing | {"forced_nodes": named} if named else settings

    def baseline_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        from tilefwk.kinds.vector import att

        return dict(att.baseline_settings(config))
