"""Options that are declared once, in a TypedDict, and taken by several functions.

Typer, Prefect and `help` all read a function's signature, so the options must show there.
"""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_type_hints

Function = TypeVar("Function", bound=Callable[..., Any])


class Help(NamedTuple):
    """What the command line says of an option. A switch has no `metavar`."""

    text: str
    metavar: str | None = None


def _plain_type(_name: str, value_type: Any, _help: Help) -> Any:
    return value_type


def takes(
    *groups: type, annotate: Callable[[str, Any, Help], Any] = _plain_type
) -> Callable[[Function], Function]:
    """Spell a function's `**options` out as the fields of these groups, all optional.

    Each field is `Annotated[type, Help(...)]`. The function gets only those that were given: None,
    or False for a plain switch, stands for an option that was left out.
    """
    added = {}
    for group in groups:
        for name, hint in get_type_hints(group, include_extras=True).items():
            value_type, described = get_args(hint)
            added[name] = Parameter(
                name,
                Parameter.KEYWORD_ONLY,
                default=False if value_type is bool else None,
                annotation=annotate(name, value_type, described),
            )

    def decorate(function: Function) -> Function:
        own = signature(function)
        *named, _options = own.parameters.values()
        spelled = Signature([*named, *added.values()], return_annotation=own.return_annotation)

        @wraps(function)
        def with_options(*arguments: Any, **keywords: Any) -> Any:
            given = spelled.bind(*arguments, **keywords).arguments
            left_out = {name for name, each in added.items() if given.get(name) is each.default}
            return function(**{name: given[name] for name in given if name not in left_out})

        cast(Any, with_options).__signature__ = spelled
        with_options.__annotations__ = {
            name: parameter.annotation for name, parameter in spelled.parameters.items()
        }
        return cast(Function, with_options)

    return decorate
