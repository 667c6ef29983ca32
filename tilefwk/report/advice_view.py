"""The terminal's view of the advice. Strings are to be printed without markup."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilefwk.report.notes import names_text
from tilefwk.report.text import long_time_text, printable, share_text, wrapped
from tilefwk.serving.plans.advice import BOUND, Advice
from tilefwk.serving.plans.routes import ROUTES, STOCK_ROUTES

_MOST_BOUNDS = 4


def advice_view(advice: Sequence[Advice], *, show_all: bool) -> Iterator[str]:
    """Show every action that is ready to apply, and the largest of the others."""
    others = [each for each in advice if each.topic not in ROUTES]
    hidden = [] if show_all else others[_MOST_BOUNDS:]
    for number, each in enumerate((each for each in advice if each not in hidden), 1):
        yield from action_lines(number, each)
    if hidden:
        yield f"... and {len(hidden)} more (--top 0 shows all)"


def ready_actions(advice: Sequence[Advice]) -> list[Advice]:
    """List the actions that take a route, with the stock routes first."""
    ready = [each for each in advice if each.topic in ROUTES]
    return sorted(
        ready, key=lambda each: (each.topic != "settings", each.topic not in STOCK_ROUTES)
    )


def saving_text(advice: Advice) -> str:
    """Describe a saving, so that a bound never reads as a gain. It is empty if none is known."""
    if not advice.saves_us:
        return ""
    share = share_text(advice.share)
    share += f" of step {advice.step[:60]}" * bool(advice.step)
    amount = f"{long_time_text(advice.saves_us)} ({share})"
    return f"at most {amount}, a bound" if advice.basis == BOUND else f"{amount}, {advice.basis}"


def action_lines(number: int, advice: Advice, *, is_brief: bool = False) -> Iterator[str]:
    yield wrapped(": ".join(filter(None, [f"{number}. {advice.action}", saving_text(advice)])))
    if not is_brief:
        yield wrapped(f"   {advice.evidence}")
    if advice.kernels and not is_brief:
        yield wrapped(f"   Kernels: {names_text(kernel.name for kernel in advice.kernels)}")
    if advice.command:
        start = "Use:" if advice.topic == "settings" else "$"  # those are flags, and no command
        yield printable(f"   {start} {from_here(advice.command)}")


def from_here(command: str) -> str:
    """Shorten the paths of a command. One that would start like an option stays whole."""
    return re.sub(f"( '?){re.escape(f'{Path.cwd()}{os.sep}')}(?!-)", r"\1", command)
