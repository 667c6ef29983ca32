"""Stand-ins for an NPU, so that Ascend code runs unchanged as far as its launches.

Tensors stay on the CPU. They change Triton and torch for good, so they are for a command's process.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import ARCH_950

_MEMORY_BYTES = 64 * 2**30
_KNOWING_PACKAGES = ("torch", "triton", "tilefwk")


class _Device(str):
    """A text, since torch takes one for a device, and knows no type `npu` without torch_npu."""

    type, index = "npu", 0  # type: ignore[assignment]


_NPU = _Device("npu:0")


def required_chip(chip: Chip | None) -> Chip:
    if chip is None:
        raise InputError("the chip is not known", "give one such as 910B2", "--soc")
    return chip


class StandInDriver:
    """Answers what a host function asks of Triton's driver, such as the number of cores."""

    def __init__(self, chip: Chip | None) -> None:
        self._chip = chip
        self.utils = SimpleNamespace(
            get_device_properties=self._properties,
            get_arch=lambda: required_chip(chip).name,
            get_aicore_num=lambda: required_chip(chip).cube_cores,
            get_aivector_core_num=lambda: required_chip(chip).vector_cores,
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("npu", required_chip(self._chip).name, 0)

    def get_benchmarker(self) -> Callable[..., Any]:
        return lambda call, quantiles, **_: [call() or 1.0] * len(quantiles)

    def _properties(self, device: object) -> dict[str, int]:
        chip = required_chip(self._chip)
        return {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


def stand_in_for_npu(chip: Chip | None) -> None:
    from triton.backends import backends
    from triton.runtime import driver

    driver.set_active(StandInDriver(chip))
    for name, backend in backends.items():  # vLLM asks each, before it uses Triton at all
        backend.driver.is_active = staticmethod(lambda name=name: name == "ascend")
    _alias_cann_language()
    if find_spec("torch"):
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a real torch_npu would need CANN
        _stand_in_for_torch_npu(chip)


def _alias_cann_language() -> None:
    """Gives 3.2.0 the later name of the fork's own functions."""
    import triton.language as tl

    if not find_spec(name := "triton.language.extra.cann"):
        sys.modules[name] = tl.extra.cann = cann = ModuleType(name)
        libdevice = import_module("triton.language.extra.ascend.libdevice")
        for part, module in {"extension": tl, "libdevice": libdevice}.items():
            sys.modules[f"{name}.{part}"] = vars(cann)[part] = module


class _Lenient(ModuleType):
    """A module that has any name. Streams, events and graphs all do nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        error = NotImplementedError(f"{self.__name__}.{name} needs an NPU")
        stand_in = MagicMock(side_effect=error if name.startswith("npu_") else None)
        return vars(self).setdefault(name, stand_in)


class _Submodules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "torch_npu"
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Lenient(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Leaves the module empty."""


def _stand_in_for_torch_npu(chip: Chip | None) -> None:
    import torch

    def properties(device: object = None) -> Any:
        known = required_chip(chip)
        cores = {"cube_core_num": known.cube_cores, "vector_core_num": known.vector_cores}
        cores["multi_processor_count"] = known.vector_cores
        return SimpleNamespace(name=known.name, total_memory=_MEMORY_BYTES, **cores)

    def soc_version() -> int:
        """Returns the first of torch_npu's numbers for this family of chips."""
        known = required_chip(chip)
        return 260 if known.npu_arch == ARCH_950 else 250 if "910_93" in known.name else 220

    sys.meta_path.insert(0, _Submodules())
    sys.modules["torch.npu"] = torch.npu = npu = import_module("torch_npu.npu")
    answers = {"is_available": True, "is_initialized": True, "device_count": 1, "current_device": 0}
    for name, answer in (answers | {"is_current_stream_capturing": False}).items():
        vars(npu)[name] = lambda answer=answer: answer
    vars(npu).update(get_device_properties=properties, get_soc_version=soc_version)
    vars(npu)["get_device_name"] = lambda device=None: properties().name
    torch.Tensor.npu = torch.nn.Module.npu = torch.Tensor.pin_memory = lambda self, *_, **__: self
    torch.Tensor.is_npu = True
    if hasattr(torch, "accelerator"):
        torch.accelerator.synchronize = npu.synchronize
    _run_operators_on_host(torch)


def _run_operators_on_host(torch: Any) -> None:
    """Makes torch take the device `npu` for the CPU."""
    load_library, register = torch.ops.load_library, torch.library.Library.impl

    def register_for_host(
        library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
    ) -> None:
        if dispatch_key == "PrivateUse1" and isinstance(op_name, str):  # torch's name for the NPU
            name = op_name if "::" in op_name else f"{library.ns}::{op_name}"
            with suppress(RuntimeError):  # it is not defined yet
                if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
                    dispatch_key = "CPU"
        register(library, op_name, fn, dispatch_key, **options)

    def load_if_possible(path: str) -> None:
        with suppress(OSError):  # a library of Ascend C operators needs CANN
            load_library(path)

    class Generator(torch.Generator):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            return super().__new__(cls, _on_host(device))

    class OnTheHost(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = {name: _on_host(each) for name, each in (kwargs or {}).items()}
            kwargs.pop("pin_memory", None)
            if function is torch.device and args and _on_host(args[0]) is not args[0]:
                return _NPU
            result = function(*map(_on_host, args), **kwargs)
            if function == torch.Tensor.device.__get__ and result.type == "cpu":
                # Hosts assert that their tensors are on the NPU. torch itself must know better.
                caller = sys._getframe(1).f_globals.get("__name__", "")
                return result if caller.partition(".")[0] in _KNOWING_PACKAGES else _NPU
            return result

    torch.ops.load_library, torch.Generator = load_if_possible, Generator
    torch.library.Library.impl = register_for_host
    OnTheHost().__enter__()


def _on_host(value: Any) -> Any:
    return "cpu" if isinstance(value, str) and value.partition(":")[0] == "npu" else value
