"""A plugin for stock vLLM on Ascend, which orders each step's decodes for the attention kernel.

vLLM calls `register` in every process, so nothing heavy is imported until a runner takes a step.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from types import ModuleType
from typing import Any, NamedTuple

log = logging.getLogger("vllm.tilefwk")  # under vLLM's name, so that its settings show our lines

OLDER_RUNNER, NEWER_RUNNER = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"


class Hook(NamedTuple):
    """A method of the module's `GPUModelRunner`, which vllm-ascend's runner inherits or calls."""

    module: str
    method: str
    is_before: bool = False  # the order is chosen before the method runs, and not after it


class Release(NamedTuple):
    hooks: tuple[Hook, ...]
    masks_decodes: bool  # else a step of single tokens has mask mode 0, and so another path
    sorts_by_drafts: bool


RELEASES = {
    "0.27": Release(
        (Hook(OLDER_RUNNER, "_may_reorder_batch"), Hook(NEWER_RUNNER, "update_requests")),
        masks_decodes=True,
        sorts_by_drafts=False,
    ),
    "0.35": Release(
        (Hook(NEWER_RUNNER, "gather_batch_req_state", is_before=True),),
        masks_decodes=False,
        sorts_by_drafts=True,
    ),
}


def register() -> None:
    if os.environ.get("TILEFWK_ORDER", "").strip() != "1":
        return
    try:
        release = _release(version("vllm"), version("vllm-ascend"))
        for hook in release.hooks:
            _once_imported(hook.module, partial(_wrap, hook, release))
    except Exception as error:  # noqa: BLE001  # nothing of ours may stop the server
        _give_up(error)


def _release(vllm: str, ascend: str) -> Release:
    """vllm-ascend for vLLM 0.27 is also built from source, where it bears an earlier number."""
    ours, theirs = (".".join(each.split(".")[:2]) for each in (vllm, ascend))
    if ours in RELEASES and (theirs == ours or (ours == "0.27" and ".dev" in ascend)):
        return RELEASES[ours]
    known = " and ".join(RELEASES)
    raise LookupError(f"it knows {known}, not vLLM {vllm} with vllm-ascend {ascend}")


def _give_up(error: Exception) -> None:
    reason = " ".join(str(error).split()) or type(error).__name__
    log.warning("tilefwk leaves the order of requests alone: %s", reason)


def _wrap(hook: Hook, release: Release, module: ModuleType) -> None:
    try:
        original = getattr(module.GPUModelRunner, hook.method)
    except AttributeError as error:
        _give_up(error)
        return

    @wraps(original)
    def wrapper(runner: Any, scheduler_output: Any, *others: Any, **named: Any) -> Any:
        is_dummy = any(others) or named.get("dummy_run")
        if hook.is_before and not is_dummy:
            _order(runner, scheduler_output, hook, release)
        result = original(runner, scheduler_output, *others, **named)
        if not hook.is_before:
            _order(runner, scheduler_output, hook, release)
        return result

    if not hasattr(original, "orders_requests"):
        vars(wrapper)["orders_requests"] = True
        setattr(module.GPUModelRunner, hook.method, wrapper)


def _order(runner: Any, scheduler_output: Any, hook: Hook, release: Release) -> None:
    """The first step reads the engine. After any failure, the runner keeps vLLM's own order."""
    try:
        if "_tilefwk_order" not in vars(runner):
            from tilefwk.integrations.vllm import engine, runners

            ordering = runners.OlderRunner if hook.module == OLDER_RUNNER else runners.NewerRunner
            runner._tilefwk_order = ordering(engine.Engine(runner.vllm_config, release))
        if runner._tilefwk_order and scheduler_output.num_scheduled_tokens:
            runner._tilefwk_order.step(runner, scheduler_output)
    except Exception as error:  # noqa: BLE001
        runner._tilefwk_order = None
        _give_up(error)


def _once_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Importing a runner ourselves would bind its names before vllm-ascend has patched them."""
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
