"""A jitted function with all that it reads: its callees, its constants and its modules.

The result tells one version of a kernel from another, and lets another process compile it.
"""

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from tilefwk.cache.key import canonical_json, digest


@dataclass(frozen=True)
class SourceFunction:
    name: str
    text: str  # from `def` on, so neither its place in the file nor its decorators count
    names: dict[str, str] = field(default_factory=dict)
    """An expression for each outer name that it reads. `lowering.py` evaluates them."""


class Sources:
    """Collects jitted functions, each once, in the order in which they are met."""

    def __init__(self) -> None:
        self.functions: list[SourceFunction] = []
        self._numbers: dict[FunctionType, int] = {}

    def expression(self, value: Any) -> str:
        """Returns a text that is the same in every process, for equal values."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Enum):
            return f"attribute({type(value).__module__!r}, {_member_name(value)!r})"
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({''.join(f'{self.expression(each)},' for each in value)})"
        if isinstance(value, ModuleType):
            return f"module({value.__name__!r})"
        if is_triton(value, "constexpr"):
            return f"constexpr({self.expression(value.value)})"
        if is_triton(value, "dtype"):
            return f"dtype({value.name!r})"
        if is_users_function(value):
            is_evaluated = is_triton(value, "ConstexprFunction")  # while the kernel is compiled
            return f"function({self._number(value)}{', True' * is_evaluated})"
        named = python_function(value) or value
        if inspect.isroutine(named) or inspect.isclass(named):
            return f"attribute({named.__module__!r}, {named.__qualname__!r})"
        return repr(re.sub(r" at 0x\w+", "", repr(value)))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(function) for function in self.functions]

    def _number(self, jitted: Any) -> int:
        function = python_function(jitted)
        assert function is not None
        if function not in self._numbers:
            self._numbers[function] = len(self.functions)
            self.functions.append(own := SourceFunction(function.__name__, source_text(jitted)))
            for name, value in outer_values(jitted).items():
                own.names[name] = self.expression(value)
        return self._numbers[function]


def value_digest(value: Any) -> str:
    """Returns a digest that changes with an edit of any jitted function that the value reaches."""
    sources = Sources()
    return digest(canonical_json([sources.expression(value), sources.to_json()]))


def plain_value(value: Any) -> bool | int | float | str:
    """Returns a key's or a config's value as JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    if is_triton(value, "constexpr"):
        return plain_value(value.value)
    if function := python_function(value):
        return f"{function.__name__} {value_digest(value)}"
    if type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return cast(bool | int | float | str, value)
    return Sources().expression(value)


def jitted_by_value(values: Iterable[Any]) -> dict[str, Any]:
    return {str(plain_value(each)): each for each in values if python_function(each)}


def layers(kernel: Any) -> Iterator[Any]:
    """Yields a kernel's wrappers from the outside in. The last is the jitted function."""
    while not inspect.isfunction(kernel):
        yield kernel
        kernel = kernel.fn


def python_function(kernel: Any) -> FunctionType | None:
    """Returns what a jitted function wraps, under the compiler or the interpreter; else None."""
    if not any(_is_tritons(each.__module__) for each in type(kernel).__mro__):
        return None
    inner = vars(kernel).get("fn") if hasattr(kernel, "__dict__") else None
    return inner if isinstance(inner, FunctionType) else python_function(inner)


def is_users_function(value: Any) -> bool:
    """Tells a jitted function of the user's from one of Triton's own, and from any other value."""
    function = python_function(value)
    return function is not None and not _is_tritons(function.__module__)


def constexpr_names(kernel: Any) -> list[str]:
    *_, jitted = layers(kernel)
    annotations = jitted.fn.__annotations__
    return [name for name in jitted.arg_names if "constexpr" in str(annotations.get(name))]


def default_values(kernel: Any) -> dict[str, Any]:
    *_, jitted = layers(kernel)
    return dict(zip(jitted.arg_names[::-1], (jitted.fn.__defaults__ or ())[::-1], strict=False))


def heuristics_of(kernel: Any) -> list[tuple[str, Any]]:
    """Returns the names that `triton.heuristics` sets, each with its function, in their order."""
    *wrappers, _ = layers(kernel)
    return [each for wrapper in wrappers for each in getattr(wrapper, "values", {}).items()]


def source_text(kernel: Any) -> str:
    *_, jitted = layers(kernel)
    # The compiler's copy is from the time of the import, and the file may have changed since.
    text: str = getattr(jitted, "src", None) or textwrap.dedent(inspect.getsource(jitted.fn))
    return text[next(re.finditer(r"^def\s", text, re.MULTILINE)).start() :]


def syntax_tree(kernel: Any) -> ast.FunctionDef:
    (tree,) = ast.parse(source_text(kernel)).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def outer_values(kernel: Any) -> dict[str, Any]:
    """Returns the outer values that the source reads, by names such as `helpers.row_mean`."""
    function, tree = python_function(kernel), syntax_tree(kernel)
    assert function is not None
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    chains = [each for each in _dotted_names(tree) if each[0] not in local]
    chains += [each for default in tree.args.defaults for each in _dotted_names(default)]
    found = {}
    for name, *attributes in sorted(chains):
        if name not in scope:
            continue
        value, holder = scope[name], scope
        for attribute in attributes:
            if not isinstance(value, ModuleType) or not hasattr(value, attribute):
                break
            if _is_tritons(value.__name__):
                found[name] = value
                if not isinstance(getattr(value, attribute), ModuleType):
                    break
            name, value, holder = f"{name}.{attribute}", getattr(value, attribute), vars(value)
        found[name] = _as_annotated(value, holder, name.rpartition(".")[2])
    return found


def is_triton(value: Any, class_name: str) -> bool:
    """Tests a value's class by name, since Triton's versions keep it in different modules."""
    classes = type(value).__mro__
    return any(each.__name__ == class_name and _is_tritons(each.__module__) for each in classes)


def _as_annotated(value: Any, scope: dict[str, Any], name: str) -> Any:
    """Wraps a value like `LIMIT: tl.constexpr = 8`, which Triton 3.2 takes for a constexpr."""
    if "constexpr" in str(scope.get("__annotations__", {}).get(name)):
        from triton.language import constexpr

        return constexpr(value)
    return value


def _dotted_names(tree: ast.AST) -> Iterator[list[str]]:
    if isinstance(tree, ast.Name | ast.Attribute):
        parts = ast.unparse(tree).split(".")
        if all(part.isidentifier() for part in parts):
            yield parts
            return
    for child in ast.iter_child_nodes(tree):
        yield from _dotted_names(child)


def _member_name(member: Enum) -> str:
    return f"{type(member).__qualname__}.{member.name}"


def _is_tritons(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "triton"
