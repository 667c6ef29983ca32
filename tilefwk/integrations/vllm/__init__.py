"""A plugin for stock vLLM, which records a server's steps and orders each step's decodes.

vLLM calls `register` in every process, so nothing heavy is imported unless a variable asks for it.
`engine.py` wraps the scheduler, and `ranks.py` is all that runs in a worker.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Literal, NamedTuple

log = logging.getLogger("vllm.tilefwk")  # under vLLM's name, so that its settings show our lines

_ENGINE_CORE = "vllm.v1.engine.core"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Wishes(NamedTuple):
    records: bool
    order: Literal["", "always", "auto"]


def register() -> None:
    order = _variable("TILEFWK_ORDER", "auto")
    records = order == "auto" or bool(_variable("TILEFWK_RECORD"))
    wishes = Wishes(records, "auto" if order == "auto" else "always" if order else "")
    if any(wishes):
        _once_imported(_ENGINE_CORE, partial(_wrap_engine_core, wishes))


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


def _wrap_engine_core(wishes: Wishes, module: ModuleType) -> None:
    """Attaches at the first request, since a spawned engine loads its plugins inside `__init__`."""
    try:
        from tilefwk.integrations.vllm.engine import attach  # now, so that no request waits for it

        add_request = module.EngineCore.add_request
    except Exception as error:  # noqa: BLE001  # nothing of ours may stop the server
        give_up(error)
        return

    @wraps(add_request)
    def wrapper(core: Any, request: Any, *others: Any, **named: Any) -> Any:
        if "_tilefwk" not in vars(core):
            core._tilefwk = attach(core, wishes)
        result = add_request(core, request, *others, **named)
        if core._tilefwk:
            core._tilefwk.note_request(request)
        return result

    if not hasattr(add_request, "is_tilefwks"):
        vars(wrapper)["is_tilefwks"] = True
        module.EngineCore.add_request = wrapper


def _once_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Waits for vLLM's own import. Ours would bind names before vllm-ascend has patched them."""
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, act))


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._act(module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec
