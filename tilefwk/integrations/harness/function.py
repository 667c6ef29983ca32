"""A stock operator as it is. Nothing of ours changes it, so its output is not judged."""

from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any

import torch

from tilefwk.integrations.harness.tensors import torch_dtype
from tilefwk.integrations.harness.timing import Timer


def time_us(timer: Timer, **call: Any) -> float:
    return timer.time_us(prepared(timer.device, **call))


def prepared(
    device: str,
    *,
    function: str,
    inputs: list[tuple[list[int], str]],
    positional: list[Any],
    keywords: dict[str, Any],
) -> Callable[[], Any]:
    # From 1 to 3, where every function is defined, also in whole numbers.
    tensors = [(1 + 2 * torch.rand(shape)).to(torch_dtype(dtype)) for shape, dtype in inputs]

    def resolved(argument: Any) -> Any:
        match argument:
            case {"input": index}:
                return tensors[index].to(device)
            case {"dtype": name}:
                return torch_dtype(name)
            case list():
                return list(map(resolved, argument))
        return argument

    package, *names = function.split(".")
    called: Any = reduce(getattr, names, import_module(package))
    named = {name: resolved(each) for name, each in keywords.items()}
    return partial(called, *resolved(positional), **named)
