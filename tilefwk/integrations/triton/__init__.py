"""Triton kernels in the pipeline: a drop-in for its autotuner, and the vendor's compiler.

The two functions here import Triton when they are called, and not before.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from tilefwk.base.errors import TilefwkError


def autotune(*args: Any, **options: Any) -> Callable[[Any], Any]:
    """A drop-in for `triton.autotune`. It takes all its arguments, and four more.

    `soc` names the chip, where Triton's driver cannot. `buckets` maps an argument of the key to a
    function that makes its value coarser. `check(arguments)` says whether a launch's outputs are
    right. `inputs(arguments)` gives values for a launch that a schedule has rebuilt.
    """
    decorator: Callable[[Any], Any] = _autotuner().decorator(args, options)
    return decorator


def patch_triton(soc: str | None = None) -> None:
    """Puts `autotune` in place of Triton's, for the kernels of modules that are imported later."""
    _autotuner()
    replacement = autotune if soc is None else partial(autotune, soc=soc)
    for name in ("triton", "triton.runtime", "triton.runtime.autotuner"):
        vars(import_module(name))["autotune"] = replacement


def _autotuner() -> Any:
    try:
        import_module("triton.runtime.autotuner")
    except ModuleNotFoundError as error:
        fix = "run `pip install triton-ascend pybind11`, or `pip install triton` for a GPU"
        raise TilefwkError(f"autotune needs Triton ({error}); {fix}") from error
    return import_module(f"{__name__}.autotuner")
