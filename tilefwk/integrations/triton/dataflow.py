"""What a kernel's source does with its arguments: the tensors it reads and writes, and its blocks.

Each expression is traced back to the arguments that it comes from, through assignments and callees.
The order of statements is ignored, and a pointer that reaches an unknown call counts as written.
"""

import ast
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tilefwk.integrations.triton.source import (
    is_users_function,
    layers,
    outer_values,
    python_function,
    syntax_tree,
)

# Calls that neither read nor write through a pointer that they are given.
_HARMLESS = {
    *("multiple_of", "max_contiguous", "max_constancy", "where", "broadcast_to", "expand_dims"),
    *("reshape", "view", "trans", "ravel", "cast", "to", "static_assert", "compile_hint"),
}
_RANGES = {"range", "static_range", "parallel"}
_DEEPEST_CALL = 8


class _Origin(NamedTuple):
    """An `argument` as it is, or `derived` from it; `lanes` are its bare `arange`.

    What is `loaded` names the tensor that it is from.
    """

    kind: Literal[
        "argument", "derived", "lanes", "shifted lanes", "loop", "program", "memory", "loaded"
    ]
    name: str = ""


_Origins: TypeAlias = frozenset[_Origin]
_NONE: _Origins = frozenset()
_LOOP, _PROGRAM, _MEMORY = _Origin("loop"), _Origin("program"), _Origin("memory")


@dataclass
class Dataflow:
    """All sets hold names of the kernel's arguments."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    stores: set[frozenset[str]] = field(default_factory=set)  # what each store's pointer is made of
    addresses: set[tuple[frozenset[str], frozenset[str]]] = field(default_factory=set)
    """For each load or store: what its pointer is made of, and the tensors whose values move it."""
    widened: set[str] = field(default_factory=set)  # they are cast to 64-bit integers
    divisors: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)  # they set the shape of a tile
    in_arithmetic: set[str] = field(default_factory=set)
    loop_steps: set[str] = field(default_factory=set)
    grid_steps: set[str] = field(default_factory=set)  # they multiply a program's number
    axes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By block: the sizes that its masks compare it with."""
    widths: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those of its `axes` that are compared with its lanes as they count from 0."""

    @property
    def covers(self) -> set[str]:
        """Returns the blocks that nothing steps by, so that one of them must span a whole row."""
        return self.shapes - self.in_arithmetic


_flows: "WeakKeyDictionary[Any, Dataflow]" = WeakKeyDictionary()


def dataflow_of(kernel: Any) -> Dataflow:
    *_, jitted = layers(kernel)
    if jitted.fn not in _flows:
        tracer, names = _Tracer(), jitted.arg_names
        tracer.call(jitted, {name: frozenset({_Origin("argument", name)}) for name in names})
        _flows[jitted.fn] = tracer.flow
    return _flows[jitted.fn]


@dataclass
class _Scope:
    outer: dict[str, Any]
    names: dict[str, _Origins]  # what it returns is under the empty name


class _Tracer:
    def __init__(self) -> None:
        self.flow = self._kept = Dataflow()
        self._returned: dict[object, _Origins] = {}
        self._depth = 0

    def call(self, jitted: Any, arguments: dict[str, _Origins]) -> _Origins:
        """Traces a jitted function until no name gains an origin, and returns its result's."""
        signature = python_function(jitted), frozenset(arguments.items()), self.flow is self._kept
        if signature not in self._returned:
            tree, scope = syntax_tree(jitted), _Scope(outer_values(jitted), dict(arguments))
            self._depth += 1
            # Facts are noted only in a last pass, when every name has all its origins.
            flow, self.flow, before = self.flow, Dataflow(), None
            while before != (before := dict(scope.names)):
                self._all(tree.body, scope)
            self.flow = flow
            self._all(tree.body, scope)
            self._depth -= 1
            self._returned[signature] = scope.names.get("", _NONE)
        return self._returned[signature]

    def _all(self, nodes: Any, scope: _Scope) -> _Origins:
        return _NONE.union(*(self._trace(node, scope) for node in nodes))

    def _trace(self, node: ast.AST, scope: _Scope) -> _Origins:
        match node:
            case ast.Name():
                return scope.names.get(node.id, _NONE)
            case ast.Attribute(attr="dtype" | "type" | "shape"):
                return _NONE
            case ast.Call():
                return self._trace_call(node, scope)
            case ast.BinOp():
                sides = self._trace(node.left, scope), self._trace(node.right, scope)
                return self._arithmetic(node.op, *sides)
            case ast.Compare():
                sides = self._trace(node.left, scope), self._all(node.comparators, scope)
                if isinstance(node.ops[0], ast.Lt | ast.Gt):
                    self._note_mask(*(sides if isinstance(node.ops[0], ast.Lt) else sides[::-1]))
                return _NONE
            case ast.AugAssign():
                sides = self._trace(node.target, scope), self._trace(node.value, scope)
                _bind(node.target, self._arithmetic(node.op, *sides), scope)
            case ast.Assign(targets=[ast.Tuple() as names], value=ast.Tuple() as values):
                for target, value in zip(names.elts, values.elts, strict=False):
                    _bind(target, self._trace(value, scope), scope)
            case ast.Assign():
                _bind(ast.Tuple(node.targets), self._trace(node.value, scope), scope)
            case ast.AnnAssign() | ast.NamedExpr() if node.value:
                _bind(node.target, self._trace(node.value, scope), scope)
            case ast.Return() if node.value:
                _bind(ast.Name(""), self._trace(node.value, scope), scope)
            case ast.For() | ast.comprehension():
                _bind(node.target, self._trace(node.iter, scope), scope)
                self._all(getattr(node, "body", ()), scope)
            case _:
                return self._all(ast.iter_child_nodes(node), scope)
        return _NONE

    def _trace_call(self, node: ast.Call, scope: _Scope) -> _Origins:
        flow, called = self.flow, ast.unparse(node.func)
        name, callee = called.rpartition(".")[2], scope.outer.get(called)
        given: dict[int | str | None, ast.expr] = dict(enumerate(node.args))
        given |= {each.arg: each.value for each in node.keywords}
        traced = {place: self._trace(value, scope) for place, value in given.items()}
        is_spread = None in given or any(isinstance(each, ast.Starred) for each in node.args)
        is_traced = is_users_function(callee) and self._depth < _DEEPEST_CALL and not is_spread
        if is_traced and (function := python_function(callee)):
            names: dict[Any, str] = dict(enumerate(inspect.signature(function).parameters))
            return self.call(callee, {names.get(at, str(at)): each for at, each in traced.items()})
        owner = self._trace(node.func, scope)  # of a method, such as a descriptor's `store`
        every = owner.union(*traced.values())
        address = owner or traced.get(0) or traced.get("pointer") or every
        pointer = _arguments(address)
        if "load" in name or name == "store" or name.startswith("atomic_"):
            indices = frozenset(each.name for each in address if each.kind == "loaded")
            flow.addresses.add((frozenset(pointer), indices))
        if name in ("to", "cast") and any(ast.unparse(e).endswith("int64") for e in given.values()):
            flow.widened |= pointer
        if name in ("program_id", "num_programs"):
            return frozenset({_PROGRAM})
        if name in _RANGES:
            flow.in_arithmetic |= _arguments(every)
            flow.loop_steps |= _arguments(traced.get(2) or traced.get("step") or _NONE)
            return frozenset({_LOOP})
        if name in ("arange", "zeros", "full"):
            size = every if name == "arange" else traced.get(0) or traced.get("shape") or _NONE
            flow.shapes |= _arguments(size)
            lanes = (_Origin("lanes", e.name) for e in size if e.kind == "argument")
            return frozenset(lanes) if name == "arange" else _NONE
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            self._note_tile(given, scope)
            return owner or traced.get(0) or traced.get("base") or every
        if name in ("cdiv", "advance"):
            flow.in_arithmetic |= _arguments(every)
        elif "load" in name or (name == "gather" and owner):  # a descriptor's
            flow.read |= pointer
            return frozenset({_MEMORY, *(_Origin("loaded", each) for each in pointer)})
        elif name == "store" or name.startswith("atomic_"):
            flow.stores.add(frozenset(pointer))
            flow.written |= pointer
            flow.read |= set() if name == "store" else pointer
            return frozenset({_MEMORY})
        elif name not in _HARMLESS:
            flow.read |= _arguments(every)
            flow.written |= _arguments(every)
        return _derived(every)

    def _arithmetic(self, operator: ast.operator, left: _Origins, right: _Origins) -> _Origins:
        self.flow.in_arithmetic |= _arguments(left | right)
        if isinstance(operator, ast.FloorDiv | ast.Mod):
            self.flow.divisors |= _arguments(right)
        for factor, other in ((left, right), (right, left)) * isinstance(operator, ast.Mult):
            if _LOOP in other:
                self.flow.loop_steps |= _arguments(factor)
            elif _PROGRAM in other:
                self.flow.grid_steps |= _arguments(factor)
        return _derived(left | right)

    def _note_mask(self, index: _Origins, limit: _Origins) -> None:
        if [each.kind for each in limit] == ["argument"]:
            for block in (each.name for each in index if each.name and each.kind != "loaded"):
                self.flow.axes[block] |= _arguments(limit)
                if index == {_Origin("lanes", block)}:
                    self.flow.widths[block] |= _arguments(limit)

    def _note_tile(self, given: dict[int | str | None, ast.expr], scope: _Scope) -> None:
        """Notes a block pointer's or a descriptor's blocks, which its shape bounds like a mask."""
        shape = given.get(1) or given.get("shape")
        tile = given.get("block_shape") or given.get(4) or given.get(3)
        sizes, blocks = (getattr(each, "elts", ()) for each in (shape, tile))
        for size, block in zip(sizes, blocks, strict=False):
            for name in _arguments(self._trace(block, scope)):
                self.flow.shapes.add(name)
                self._note_mask(frozenset({_Origin("lanes", name)}), self._trace(size, scope))


def _bind(target: ast.expr, origins: _Origins, scope: _Scope) -> None:
    for node in ast.walk(target):
        if isinstance(node, ast.Name):
            scope.names[node.id] = scope.names.get(node.id, _NONE) | origins


def _arguments(origins: _Origins) -> set[str]:
    return {each.name for each in origins if each.kind in ("argument", "derived")}


def _derived(origins: _Origins) -> _Origins:
    kinds: dict[str, Any] = {"argument": "derived", "lanes": "shifted lanes"}
    return frozenset(_Origin(kinds.get(each.kind, each.kind), each.name) for each in origins)
