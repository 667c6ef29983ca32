"""Arithmetic from a workload file: a small part of Python's syntax, which is never executed.

There are no loops, attributes or growing sequences, and numbers are bounded, so the cost of a
formula is bounded by its length.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_FORMULA_BITS, MAX_FORMULA_CHARACTERS

Values: TypeAlias = Mapping[str, Any]
Formula: TypeAlias = Callable[[Values], Any]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "ceil_div": ceil_div,
    "round_up": round_up,
    "gcd": math.gcd,
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base ** _small(exponent),
    ast.LShift: lambda number, bits: number << _small(bits),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda value, choices: value in choices,
    ast.NotIn: lambda value, choices: value not in choices,
}
_TRUTHS = {"true": True, "false": False}  # as YAML and JSON spell them
_ALLOWED = f"use arithmetic, comparisons, and, or, not, if-else, and {', '.join(FUNCTIONS)}"


def normal_form(text: str) -> str:
    """The same for formulas that differ only in spaces and brackets."""
    parse_formula(text)
    return ast.unparse(_tree(text))


def require_known_names(text: str, known: Collection[str]) -> None:
    tree = _tree(text)
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node not in called and node.id not in {*known, *_TRUTHS}:
            raise InputError(f"unknown name {node.id!r} in {text!r}", suggest(node.id, known))


@lru_cache(maxsize=1024)
def parse_formula(text: str) -> Formula:
    try:
        return _compile(_tree(text))
    except RecursionError:
        raise InputError("the formula is nested too deeply", "simplify it") from None


def _tree(text: str) -> ast.expr:
    if len(text) > MAX_FORMULA_CHARACTERS:
        raise InputError(f"the formula has over {MAX_FORMULA_CHARACTERS} characters", "split it")
    try:
        return ast.parse(text.strip().replace("\n", " "), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise InputError(f"{text[:60]!r} is not a formula", _ALLOWED) from None


def _compile(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(int() | float() | str() as constant):
            return lambda _: constant
        case ast.Name(name):
            return (lambda _: _TRUTHS[name]) if name in _TRUTHS else operator.itemgetter(name)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _on_numbers(_ARITHMETIC[type(sign)], [left, right])
        case ast.UnaryOp(ast.Not(), operand):
            negated = _compile(operand)
            return lambda values: not negated(values)
        case ast.UnaryOp(prefix, operand) if type(prefix) in _ARITHMETIC:
            return _on_numbers(_ARITHMETIC[type(prefix)], [operand])
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            return _on_numbers(FUNCTIONS[name], arguments)
        case ast.BoolOp(word, operands):
            parts, join = list(map(_compile, operands)), all if type(word) is ast.And else any
            return lambda values: join(part(values) for part in parts)
        case ast.IfExp(condition, body, other):
            test, yes, no = map(_compile, (condition, body, other))
            return lambda values: yes(values) if test(values) else no(values)
        case ast.Tuple(elements) | ast.List(elements):
            items = list(map(_compile, elements))
            return lambda values: [item(values) for item in items]
        case ast.Compare(left, signs, rights) if all(type(s) in _COMPARISONS for s in signs):
            sides = list(map(_compile, [left, *rights]))
            links = list(
                zip((_COMPARISONS[type(s)] for s in signs), sides, sides[1:], strict=False)
            )
            return lambda values: all(holds(a(values), b(values)) for holds, a, b in links)
    raise InputError(f"{ast.unparse(node)[:60]!r} is not allowed in a formula", _ALLOWED)


def _on_numbers(function: Callable[..., Any], operands: list[ast.expr]) -> Formula:
    parts = list(map(_compile, operands))
    return lambda values: _number(function(*[_number(part(values)) for part in parts]))


def _number(value: object) -> int | float:
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    if isinstance(value, int) and value.bit_length() > MAX_FORMULA_BITS:
        raise OverflowError("a number is too large")
    return value


def _small(exponent: Any) -> Any:
    if abs(exponent) > MAX_FORMULA_BITS:
        raise OverflowError("an exponent is too large")
    return exponent
