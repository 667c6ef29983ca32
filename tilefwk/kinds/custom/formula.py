"""Arithmetic from a workload file: a small part of Python's syntax, which is never executed.

There are no loops, attributes or growing sequences, and numbers are bounded, so the cost of a
formula is bounded by its length.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from threading import get_ident
from typing import Any, TypeAlias

from simpleeval import DEFAULT_OPERATORS, EvalWithCompoundTypes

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
_LOGIC = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn, ast.Not)
_SYNTAX = {
    *(ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.IfExp),
    *(ast.Tuple, ast.List, ast.Compare, *_LOGIC, *_ARITHMETIC),
}
_TRUTHS = {"true": True, "false": False}  # as YAML and JSON spell them
_ALLOWED = f"use arithmetic, comparisons, and, or, not, if-else, and {', '.join(FUNCTIONS)}"


def normal_form(text: str) -> str:
    """Return one text for all formulas that differ only in spaces and brackets."""
    try:
        parse_formula(text)
        return ast.unparse(_tree(text))
    except RecursionError:
        raise InputError("the formula is nested too deeply", "simplify it") from None


def require_known_names(text: str, known: Collection[str]) -> None:
    tree = _tree(text)
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node not in called and node.id not in {*known, *_TRUTHS}:
            raise InputError(f"unknown name {node.id!r} in {text!r}", suggest(node.id, known))


@lru_cache(maxsize=1024)
def parse_formula(text: str) -> Formula:
    """Check a formula's syntax, and return the function that simpleeval makes of it."""
    tree = _tree(text)
    for node in ast.walk(tree):
        if not _is_allowed(node):
            shown = ast.unparse(node) or text
            raise InputError(f"{shown[:60]!r} is not allowed in a formula", _ALLOWED)
    return partial(_value, text, tree)


def _tree(text: str) -> ast.expr:
    if len(text) > MAX_FORMULA_CHARACTERS:
        raise InputError(f"the formula has over {MAX_FORMULA_CHARACTERS} characters", "split it")
    try:
        return ast.parse(text.strip().replace("\n", " "), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise InputError(f"{text[:60]!r} is not a formula", _ALLOWED) from None


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Constant(int() | float() | str()):
            return True
        case ast.Call(ast.Name(name), _, []):
            return name in FUNCTIONS
    return type(node) in _SYNTAX


def _value(text: str, tree: ast.expr, values: Values) -> Any:
    evaluator = _evaluator(get_ident())
    evaluator.names = {**values, **_TRUTHS}
    return evaluator.eval(text, tree)


@lru_cache(maxsize=64)
def _evaluator(_thread: int) -> Any:
    """Make a thread's own evaluator, since one holds the names of the formula that it works on."""
    operators: dict[type, Any] = {sign: DEFAULT_OPERATORS[sign] for sign in _LOGIC}
    operators |= {sign: partial(_on_numbers, each) for sign, each in _ARITHMETIC.items()}
    functions = {name: partial(_on_numbers, each) for name, each in FUNCTIONS.items()}
    return EvalWithCompoundTypes(operators, functions)


def _on_numbers(function: Callable[..., Any], *operands: object) -> int | float:
    return _number(function(*map(_number, operands)))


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
