"""Which arguments a kernel only stores through, by its source. In doubt, an argument is read."""

import ast
from collections.abc import Iterator
from typing import Any

from tilefwk.integrations.triton.source import outer_values, python_function, syntax_tree

# Calls that make a pointer from a pointer, and do not read through it.
_ADDRESSING = {
    *("make_block_ptr", "advance", "multiple_of", "max_contiguous", "where", "broadcast_to"),
    *("expand_dims", "reshape", "cast"),
}
_DEEPEST_CALL = 8


def write_only_arguments(kernel: Any) -> list[str]:
    return [name for name in kernel.arg_names if _uses(kernel, name, 0) == {"store"}]


def has_output(kernel: Any) -> bool:
    uses = (use for name in kernel.arg_names for use in _uses(kernel, name, 0))
    return any(use.startswith(("store", "atomic_")) for use in uses)


def _uses(kernel: Any, argument: str, depth: int) -> set[str]:
    """`store`, and whatever else is done with pointers that derive from the argument."""
    tree, outer = syntax_tree(kernel), outer_values(kernel)
    derived = _derived_names(tree, argument)
    uses = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Return) and node.value and derived & set(_names(node.value)):
            uses.add("return")
        if not isinstance(node, ast.Call):
            continue
        name, callee = ast.unparse(node.func), outer.get(ast.unparse(node.func))
        given: list[tuple[int | str | None, ast.expr]] = [*enumerate(node.args), (None, node.func)]
        given += [(each.arg, each.value) for each in node.keywords]
        for place in (place for place, value in given if derived & set(_names(value))):
            if python_function(callee) and place is not None and depth < _DEEPEST_CALL:
                parameter = dict(enumerate(callee.arg_names)).get(place, place)  # type: ignore[union-attr, arg-type]
                uses |= _uses(callee, str(parameter), depth + 1)
            else:
                uses.add(name.rpartition(".")[2])
    return uses - _ADDRESSING


def _derived_names(tree: ast.FunctionDef, argument: str) -> set[str]:
    assignments = [
        (set(_names(node.value)), {name for each in _targets(node) for name in _names(each)})
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
    ]
    derived, count = {argument}, 0
    while count < (count := len(derived)):
        derived = derived.union(*(made for read, made in assignments if read & derived))
    return derived


def _targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _names(node: ast.AST) -> Iterator[str]:
    """Asking for a pointer's type is no use of the pointer."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
