"""What the environment asks of the plugin, and the log in which the plugin answers."""

import logging
import os
from typing import Literal, NamedTuple

log = logging.getLogger("vllm.tilefwk")  # under vLLM's name, so that its settings show our lines

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Wishes(NamedTuple):
    records: bool
    order: Literal["", "always", "auto"]


def read_wishes() -> Wishes:
    order = _variable("TILEFWK_ORDER", "auto")
    records = order == "auto" or bool(_variable("TILEFWK_RECORD"))
    return Wishes(records, "auto" if order == "auto" else "always" if order else "")


def give_up(error: Exception) -> None:
    reason = " ".join(str(error).split())
    log.warning("tilefwk neither records nor orders: %s: %s", type(error).__name__, reason)


def _variable(name: str, *further: str) -> str:
    """Gives the variable's value if it switches something on."""
    value = os.environ.get(name, "").strip().lower()
    if value not in (*_ON, *_OFF, *further):
        choices = " or ".join(["1", *further])
        log.warning("tilefwk ignores %s=%.40s; set it to %s", name, value, choices)
    return value if value in (*_ON, *further) else ""
