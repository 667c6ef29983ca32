"""Naming a Python callable for a hash. Stored keys and runs hold these names, so none may change.

`fingerprint` is for a callable whose answer is reused, so it follows every value that the code can
reach. A timer or a check keeps state of its own, such as a count of runs, and must keep its name
meanwhile: `code_digest` and `code_text` look at its own code alone.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilefwk.base.errors import InputError
from tilefwk.cache.key import digest

_FINGERPRINT = re.compile(r"python:[^\s:]+:[0-9a-f]{16}")
_PLAIN = (type(None), type(...), int, float, complex, str, bytes, range, slice, Enum, PurePath)
_MOST_OBJECTS = 100_000


def fingerprint(function: Callable[..., Any]) -> str:
    """Returns a name that holds in one Python version, until the code or what it reads changes.

    Functions of the same module are followed; modules, and what other modules define, count by
    name. Raises InputError if it reads a value that cannot be described.
    """
    name = re.sub(r"[\s:]", "_", getattr(function, "__name__", type(function).__name__))
    inner = function.func if isinstance(function, partial) else function
    try:
        text = _Describer(getattr(inner, "__module__", None)).describe(function)
    except (TypeError, RecursionError) as error:
        fix = "let it read only plain values, or pass them in `shape`"
        raise InputError(f"the callable {name} cannot be hashed ({error})", fix) from None
    return f"python:{name}:{digest(text)}"


def is_fingerprint(text: str) -> bool:
    return _FINGERPRINT.fullmatch(text) is not None


def code_digest(function: Callable[..., Any]) -> str:
    """Returns a digest of its bytecode, which even a function without a source file has."""
    name = getattr(function, "__qualname__", type(function).__name__)
    if (code := getattr(function, "__code__", None)) is None:
        return digest(name)
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return digest(repr([name, code.co_code, code.co_names, constants]))


def code_text(function: Any) -> str:
    """Returns a function's or a lambda's text, which unlike bytecode is the same in any Python."""
    function = getattr(function, "func", function)
    with suppress(AttributeError, OSError, TypeError, SyntaxError):
        line, text = function.__code__.co_firstlineno, "".join(inspect.findsource(function)[0])
        return "\n".join(
            str(ast.get_source_segment(text, node))
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.Lambda | ast.FunctionDef)
            and [*getattr(node, "decorator_list", ()), node][0].lineno == line
        )
    return str(getattr(function, "__qualname__", type(function).__name__))


class _Describer:
    def __init__(self, module: str | None) -> None:
        self._module = module
        self._open: list[int] = []  # the objects being described, so that a cycle ends
        self._objects = 0

    def describe(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._open:
            return f"<cycle {self._open.index(id(value))}>"
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise TypeError("it reaches too many objects")
        self._open.append(id(value))
        parts = list(map(self.describe, self._parts(value)))
        self._open.pop()
        ordered = sorted(parts) if isinstance(value, set | frozenset) else parts
        return f"{type(value).__name__}({','.join(ordered)})"

    def _parts(self, value: Any) -> Any:
        match value:
            case list() | tuple() | set() | frozenset():
                return value
            case Mapping():
                return value.items()
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return str(value.dtype), value.shape, digest(value.tobytes().hex())
            case CodeType():  # without its file and lines, so that moving it changes nothing
                return value.co_code, value.co_consts, value.co_names
            case FunctionType() if value.__module__ == self._module:
                return value.__code__, value.__defaults__, value.__kwdefaults__, *_reads(value)
            case MethodType():
                return value.__func__, value.__self__
            case partial():
                return value.func, value.args, value.keywords
            case ModuleType():
                return (value.__name__,)
            case type() if value.__module__ == self._module:
                members = vars(value).items()
                own = {n: each for n, each in members if n == "__call__" or not n.startswith("__")}
                return own, value.__bases__
            case staticmethod() | classmethod():
                return (value.__func__,)
            case property():
                return (value.fget,)
        if callable(value) and hasattr(value, "__name__"):
            wrapped = getattr(value, "__wrapped__", None)
            return getattr(value, "__module__", None), value.__name__, wrapped
        if hasattr(value, "__dict__"):
            return type(value), vars(value)
        raise TypeError(f"it reads a {type(value).__name__}")


def _reads(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
