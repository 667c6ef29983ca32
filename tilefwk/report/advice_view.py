"""The terminal's view of the advice. Strings are to be printed without markup."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilefwk.report.text import printable, time_text, wrapped
from tilefwk.serving.plans.advice import BOUND, Advice

_MOST_BOUNDS = 4
_MOST_NAMES = 3
_LEAST_SHOWN_SHARE = 0.001


def advice_view(advice: Sequence[Advice], *, show_all: bool) -> Iterator[str]:
    """Every gain, and the largest bounds."""
    bounds = [each for each in advice if each.basis == BOUND]
    hidden = [] if show_all else bounds[_MOST_BOUNDS:]
    for number, each in enumerate((each for each in advice if each not in hidden), 1):
        yield from _action(number, each)
    if hidden:
        yield f"... and {len(hidden)} more (--top 0 shows all)"


def saving_text(advice: Advice) -> str:
    """A bound never reads as a gain."""
    share = f"{advice.share:.1%}" if advice.share >= _LEAST_SHOWN_SHARE else "under 0.1%"
    amount = f"{time_text(advice.saves_us)} us ({share})"
    return f"at most {amount}, a bound" if advice.basis == BOUND else f"{amount}, {advice.basis}"


def kernels_text(advice: Advice) -> str:
    names = list(dict.fromkeys(kernel.name[:60] for kernel in advice.kernels))
    return "; ".join(names[:_MOST_NAMES]) + "; and more" * bool(names[_MOST_NAMES:])


def _action(number: int, advice: Advice) -> Iterator[str]:
    yield wrapped(f"{number}. {advice.action}: {saving_text(advice)}")
    yield wrapped(f"   {advice.evidence}")
    if advice.kernels:
        yield wrapped(f"   Kernels: {kernels_text(advice)}")
    if advice.command:
        yield printable(f"   $ {_from_here(advice.command)}")


def _from_here(command: str) -> str:
    """A stored command has the whole path, so that it works from any folder."""
    folder = f"{Path.cwd()}{os.sep}"
    return command.replace(f" {folder}", " ").replace(f" '{folder}", " '")
