"""tilefwk: an autotuner for the tilings of Ascend NPU kernels.

The names below are the public interface; docs/python.md describes them. Each loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilefwk.api import (
        estimate,
        fit_calibration,
        make_op,
        make_workload,
        open_cache,
        replay,
        tune,
        tune_server,
    )
    from tilefwk.base.errors import InputError, MissError, StoreError, TilefwkError
    from tilefwk.integrations.triton import autotune, patch_triton
    from tilefwk.integrations.triton.compiler import check_triton
    from tilefwk.kinds.attention.order.order_requests import order_requests
    from tilefwk.search.discrete import minimize
    from tilefwk.search.sampler import SurrogateSampler
    from tilefwk.workload import load

__all__ = [
    "InputError",
    "MissError",
    "StoreError",
    "SurrogateSampler",
    "TilefwkError",
    "autotune",
    "check_triton",
    "estimate",
    "fit_calibration",
    "load",
    "make_op",
    "make_workload",
    "minimize",
    "open_cache",
    "order_requests",
    "patch_triton",
    "replay",
    "tune",
    "tune_server",
]
_MODULES = {
    "load": "workload",
    "minimize": "search.discrete",
    "SurrogateSampler": "search.sampler",
    "order_requests": "kinds.attention.order.order_requests",
    "autotune": "integrations.triton",
    "patch_triton": "integrations.triton",
    "check_triton": "integrations.triton.compiler",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tilefwk' has no attribute {name!r}")
    module = _MODULES.get(name, "base.errors" if name.endswith("Error") else "api")
    return getattr(import_module(f"tilefwk.{module}"), name)


def __dir__() -> list[str]:
    return __all__
