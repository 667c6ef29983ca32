"""A plugin for stock vLLM, which records a server's steps and orders each step's decodes.

vLLM calls `register` in every process, so nothing heavy is imported unless a variable asks for it.
`engine.py` wraps the scheduler, and `ranks.py` is all that runs in a worker.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tilefwk.integrations.vllm.wishes import Wishes, give_up, read_wishes

_ENGINE_CORE = "vllm.v1.engine.core"


def register() -> None:
    if any(wishes := read_wishes()):
        _once_imported(_ENGINE_CORE, partial(_wrap_engine_core, wishes))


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
