"""A constraint or a buffer size, written as a formula or as a Python callable."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.cache.fingerprint import fingerprint, is_fingerprint
from tilefwk.kinds.custom.formula import (
    Formula,
    Values,
    normal_form,
    parse_formula,
    require_known_names,
)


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
