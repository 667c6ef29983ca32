"""A kernel of the user's own: its parameters, its rules, and what tells it from other kernels."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from keyword import iskeyword
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, ClassVar

import numpy as np
from cachetools import FIFOCache, cached
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.limits import MAX_CUSTOM_PARAMETERS, MAX_CUSTOM_VALUES
from tilefwk.cache.fingerprint import fingerprint, is_fingerprint
from tilefwk.kinds.custom.formula import (
    Formula,
    Values,
    normal_form,
    parse_formula,
    require_known_names,
)
from tilefwk.kinds.record import Op

MEMORIES = ("ub", "l1", "l0a", "l0b", "l0c")
CHIP_FIGURES = ("cube_cores", "vector_cores", "l2_bytes", *(f"{each}_bytes" for each in MEMORIES))
"""What rules may read beside the parameters and the shape."""
_LONGEST_TEXT = 1000
_LARGEST_NUMBER = 2**63


@dataclass(frozen=True)
class Rule:
    text: str  # what is hashed and stored: the formula, or the callable's fingerprint
    function: Formula | None = field(compare=False, repr=False)
    """None for a callable that was read back from its fingerprint: code is never stored."""

    @classmethod
    def parse(cls, given: object) -> "Rule":
        if isinstance(given, Rule):
            return given
        if callable(given):
            return cls(fingerprint(given), given)
        if not isinstance(given, str | int):
            raise InputError(f"{str(given)[:60]!r} is not valid", "give a formula, as text")
        text = str(given)
        if is_fingerprint(text):
            return cls(text, None)
        return cls(normal_form(text), parse_formula(text))

    def require_names_among(self, known: Collection[str]) -> None:
        if not is_fingerprint(self.text):
            require_known_names(self.text, known)

    def value(self, values: Values) -> Any:
        """None where it divides by zero, which makes the tiling illegal."""
        try:
            return self.function(values) if self.function else None
        except ZeroDivisionError:
            return None
        except Exception as error:
            problem = f"{self.text!r} cannot be worked out ({type(error).__name__}: {error})"
            raise InputError(problem, "correct it for all of the parameters' values") from error


def _scalar(value: object) -> int | float | str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT and value.isprintable():
        return value
    if isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER:
        return value
    fix = "give a finite number, a short text, true or false"
    raise InputError(f"{str(value)[:60]!r} is not valid", fix)


def _choices(given: object) -> tuple[Any, ...]:
    """Numbers are put in order, so that the order of writing is no part of the hash."""
    if not isinstance(given, list | tuple | range | np.ndarray) or not len(given):
        raise InputError("this must be a list of values", "write it as [16, 32, 64]")
    if len(given) > MAX_CUSTOM_VALUES:
        raise InputError(f"more than {MAX_CUSTOM_VALUES:,} values", "use a coarser step")
    values = list(dict.fromkeys(map(_scalar, given)))
    return tuple(values if any(isinstance(each, str) for each in values) else sorted(values))


def _named_by_text(given: object) -> object:
    """A list of constraints, or a single one, is named by its own text."""
    if isinstance(given, Mapping):
        return given
    rules = map(Rule.parse, given if isinstance(given, list | tuple) else [given])
    return {rule.text: rule for rule in rules}


def _as_parts(given: object) -> object:
    return given if isinstance(given, Mapping) else {"total": given}


def _source_text(given: object) -> object:
    if not isinstance(given, Path):
        return given
    try:
        return blake2b(given.read_bytes(), digest_size=16).hexdigest()
    except OSError as error:
        raise InputError(f"{given} cannot be read ({error.strerror})", "check the path") from None


def _plain(value: object) -> object:
    if isinstance(value, range):
        return {"\0range": repr(value)}
    if isinstance(value, np.integer):
        return int(value)
    raise TypeError("a file or a callable may have changed since")


# Unlike a tuple of the values, this text tells 1, 1.0 and True apart.
_as_text = json.JSONEncoder(default=_plain, check_circular=False).encode


@cached(FIFOCache(4096), key=lambda kind, text, _parse: (kind, text), lock=Lock())
def _recent(_kind: type, _text: str, parse: Callable[[], Any]) -> Any:
    return parse()


_Few = Field(max_length=MAX_CUSTOM_PARAMETERS)
_Text = Annotated[str, Field(max_length=_LONGEST_TEXT, coerce_numbers_to_str=True)]
_Scalar = Annotated[Any, BeforeValidator(_scalar)]
_Rule = Annotated[Rule, PlainValidator(Rule.parse), PlainSerializer(lambda rule: rule.text)]
_Parts = Annotated[dict[_Text, _Rule], _Few, BeforeValidator(_as_parts)]


class CustomOp(Op):
    """It never names a command: what runs it is given to `tune`."""

    kind: ClassVar[str] = "custom"
    has_model: ClassVar[bool] = False

    op: _Text  # the kernel's name; `name` serves where it is left out
    source: Annotated[_Text, BeforeValidator(_source_text)] = ""  # its code's hash or version
    shape: Annotated[dict[str, _Scalar], _Few] = Field(default_factory=dict)
    parameters: Annotated[dict[str, Annotated[tuple[Any, ...], BeforeValidator(_choices)]], _Few]
    default: dict[str, _Scalar] = Field(default_factory=dict)
    constraints: Annotated[dict[_Text, _Rule], _Few, BeforeValidator(_named_by_text)] = Field(
        default_factory=dict
    )
    buffers: dict[str, _Parts] = Field(default_factory=dict)  # by memory: its parts' bytes
    tiling: dict[str, _Scalar] | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Check the fields once, since a kernel's wrapper gives the same ones at every launch."""
        try:
            text = _as_text(fields)
        except (TypeError, ValueError, RecursionError):
            return super().parse(fields)
        op: Self = _recent(cls, text, partial(super().parse, fields))
        return op

    @model_validator(mode="before")
    @classmethod
    def _take_name(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for key in ("command", "measure", "check"):
            if key in fields:
                fix = "give it to `tune`, as --measure or --check"
                raise InputError("an op never names what runs it", fix, key)
        return {"op": fields["name"]} | fields if fields.get("name") else fields

    @field_validator("shape", "parameters")
    @classmethod
    def _in_name_order(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The stored problem has its keys sorted, and must give the same sizes and bytes."""
        for name in fields:
            if not name.isidentifier() or iskeyword(name) or name in CHIP_FIGURES:
                fix = "use letters, digits and _, and not the name of a chip's figure"
                raise InputError(f"{name[:60]!r} cannot be a name", fix)
        return dict(sorted(fields.items()))

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.parameters:
            raise InputError("there are none", "map each name to a list of values", "parameters")
        if both := sorted(self.shape.keys() & self.parameters.keys()):
            raise InputError(f"{both[0]} is a parameter too", "rename one of them", "shape")
        for memory in self.buffers:
            if memory not in MEMORIES:
                problem = f"unknown memory {memory[:60]!r}"
                raise InputError(problem, suggest(memory, MEMORIES), "buffers")
        if both := sorted(self.constraints.keys() & self.buffers.keys()):
            raise InputError(f"{both[0]} names a buffer too", "rename it", "constraints")
        for place, rule in self.rules():
            with located(place=place):
                rule.require_names_among([*self.parameters, *self.shape, *CHIP_FIGURES])
        for name, value in self.default.items():
            if name not in self.parameters:
                problem = f"unknown parameter {name[:60]!r}"
                raise InputError(problem, suggest(name, self.parameters), "default")
            if value not in self.parameters[name]:
                problem = f"{value!r} is not among the values of {name}"
                raise InputError(problem, "add it to them", "default")
        return self

    def __hash__(self) -> int:
        return hash((self.op, self.source, *self.shape.values()))

    def rules(self) -> Iterator[tuple[str, Rule]]:
        """Each with the field that holds it."""
        yield from (("constraints", rule) for rule in self.constraints.values())
        for parts in self.buffers.values():
            yield from (("buffers", rule) for rule in parts.values())

    def summary(self) -> str:
        return " ".join([self.op, *(f"{name}={value}" for name, value in self.shape.items())])

    def size_meanings(self) -> dict[str, str]:
        return {name: f"shape.{name}" for name, value in self.shape.items() if _is_size(value)}

    def sizes(self) -> tuple[float, ...]:
        return tuple(math.fabs(value) for value in self.shape.values() if _is_size(value))

    def family(self, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Neighbours may differ in the shape's numbers, and in the space that was searched."""
        kept = {name: None if _is_size(value) else value for name, value in self.shape.items()}
        return self.measured_identity() | {"shape": kept, "parameters": list(self.parameters)}

    def measured_identity(self) -> dict[str, Any]:
        fields = {"op": self.op, "source": self.source, "shape": self.shape, "l2": self.l2}
        return {"kind": self.kind} | fields


def _is_size(value: object) -> bool:
    return not isinstance(value, str | bool)
