"""What runs the kernels of this process: an NPU, a GPU, or Triton's interpreter."""

import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import triton

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.integrations.triton.compiler import fork_version
from tilefwk.integrations.triton.source import is_triton, layers
from tilefwk.kinds.triton import INTERPRETER

QUANTILES = (0.5, 0.2, 0.8)
_MOST_OVER_EVENTS = 5  # a kernel's own time is at most that between two events, but for noise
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
    version = triton.__version__
    if fork_version():  # the fork's releases share upstream's number
        version += f", triton-ascend {fork_version()}"
    # Of a chip that is not ours only the name is used, but every entry has a whole one.
    return Backend(device, chip or replace(find_chip("A2"), name=name), version)


def device_name() -> str:
    """Returns this rank's device as the machine numbers it. Each rank may see its own as 0."""
    driver = triton.runtime.driver.active
    number = driver.get_current_device()
    variable = _VISIBLE_DEVICES.get(driver.get_current_target().backend, "HIP_VISIBLE_DEVICES")
    visible = os.environ.get(variable, "").replace(",", " ").split()
    name = visible[number] if number < len(visible) else str(number)
    return re.sub(r"[^\w.:-]", "", name, flags=re.ASCII)[:40]


def is_capturing() -> bool:
    """Tells whether a graph is being captured, which any copy or wait would break."""
    torch = sys.modules.get("torch")
    modules: list[Any] = [getattr(torch, name, None) for name in _VISIBLE_DEVICES]
    return any(
        hasattr(module, "is_current_stream_capturing")
        and module.is_initialized()  # the question itself would start the device
        and module.is_current_stream_capturing()
        for module in modules
    )


@cache
def exact_launches() -> Callable[[], AbstractContextManager[Any]]:
    """Returns what keeps triton-ascend 3.6 from launching another tile that it has compiled."""
    try:
        from triton.backends.ascend.reuse.context import exact_request_scope
    except ImportError:
        return nullcontext
    return exact_request_scope  # type: ignore[no-any-return]


def default_timer(kernel: Any) -> Callable[..., Any]:
    """Returns a `do_bench` that asks for the driver only when it times, and not at an import."""

    def do_bench(call: Callable[[], None], quantiles: Sequence[float]) -> Any:
        if not is_interpreted(kernel):
            return triton.runtime.driver.active.get_benchmarker()(call, quantiles=quantiles)
        start = time.perf_counter()
        call()
        return [1e3 * (time.perf_counter() - start)] * len(quantiles)

    return do_bench


def time_us(tuner: Any, call: Callable[[], None]) -> float:
    """Times a launch as the installed Triton's own tuner would."""
    is_profiled = os.environ.get("TRITON_BENCH_METHOD", "").lower() == "npu"
    is_profiled &= bool(fork_version()) and not is_interpreted(tuner.fn)
    timer = getattr(tuner.users_timer, "func", tuner.users_timer)
    if is_profiled and timer is None and not is_first_fork():
        return _profiled_us(tuner, call)
    reading = _median(tuner.do_bench(call, quantiles=QUANTILES))
    # Under that variable, the `do_bench` of 3.2.0 answers in microseconds.
    is_us = is_profiled and is_first_fork() and timer in (None, triton.testing.do_bench)
    return reading if is_us else 1e3 * reading


def is_first_fork() -> bool:
    return fork_version().startswith("3.2.0")


def _profiled_us(tuner: Any, call: Callable[[], None]) -> float:
    from triton.backends.ascend.testing import do_bench_npu

    taken = inspect.signature(do_bench_npu).parameters.keys() & {"clear_l2_cache"}
    reading = _median(do_bench_npu(call, **dict.fromkeys(taken, True)))
    # 3.6 answers in milliseconds. For 3.2.1 and 3.2.2, the plain timer shows the unit.
    is_us = fork_version().startswith("3.2.") and reading > _MOST_OVER_EVENTS * _median(
        tuner.do_bench(call, quantiles=QUANTILES)
    )
    return reading if is_us else 1e3 * reading


def _median(quantiles: Any) -> float:
    return float(np.ravel(quantiles)[0])


def _gpu_name(target: Any) -> str:
    """Returns the model's name, since GPUs of one architecture differ in their winners."""
    import torch

    return str(torch.cuda.get_device_name() if torch.cuda.is_available() else target.arch)
