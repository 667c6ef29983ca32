"""What runs the kernels of this process: an NPU, a GPU, or Triton's interpreter."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any

import triton

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.integrations.triton.source import is_triton, layers
from tilefwk.kinds.triton import INTERPRETER

_VISIBLE_DEVICES = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class Backend:
    device: str  # it is in the key beside the chip, which the user may have named wrongly
    chip: Chip
    version: str


def is_interpreted(kernel: Any) -> bool:
    return any(is_triton(layer, "InterpretedFunction") for layer in layers(kernel))


def backend_of(kernel: Any, chip: Chip | None) -> Backend:
    name = device = INTERPRETER
    if not is_interpreted(kernel):
        target = triton.runtime.driver.active.get_current_target()
        name = str(target.arch) if target.backend == "npu" else _gpu_name(target)
        device = f"{target.backend} {name}"
    if chip is None:
        with suppress(InputError):
            chip = find_chip(name)
    version = f"{triton.__version__}{_fork_version()}"
    # Of a chip that is not ours only the name is used, but every entry has a whole one.
    return Backend(device, chip or replace(find_chip("A2"), name=name), version)


def device_name(kernel: Any) -> str:
    """This rank's device, as the machine numbers it. Each rank may see its own as number 0."""
    if is_interpreted(kernel):
        return _plain(f"cpu{os.environ.get('LOCAL_RANK', '')}")
    driver = triton.runtime.driver.active
    number = driver.get_current_device()
    variable = _VISIBLE_DEVICES.get(driver.get_current_target().backend, "HIP_VISIBLE_DEVICES")
    visible = os.environ.get(variable, "").replace(",", " ").split()
    return _plain(visible[number] if number < len(visible) else str(number))


def default_timer(kernel: Any) -> Callable[..., Any]:
    """Asks for the driver only when it first times, so that kernels import without a device."""

    def do_bench(call: Callable[[], None], quantiles: Sequence[float]) -> Any:
        if not is_interpreted(kernel):
            return triton.runtime.driver.active.get_benchmarker()(call, quantiles=quantiles)
        start = time.perf_counter()
        call()
        return [1e3 * (time.perf_counter() - start)] * len(quantiles)

    return do_bench


def _gpu_name(target: Any) -> str:
    """GPUs of one architecture differ in their cores and memory, and so in their winners."""
    import torch

    return str(torch.cuda.get_device_name() if torch.cuda.is_available() else target.arch)


def _plain(name: str) -> str:
    return re.sub(r"[^\w.:-]", "", name, flags=re.ASCII)[:40]


@cache
def _fork_version() -> str:
    """The fork's releases share upstream's `__version__`."""
    try:
        import triton.backends.ascend  # noqa: F401

        return f", triton-ascend {metadata.version('triton-ascend')}"
    except ImportError:
        return ""
