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
    )
    from tilefwk.base.errors import InputError, MissError, StoreError, TilefwkError
    from tilefwk.kinds.attention.order_requests import order_requests
    from tilefwk.search.discrete import minimize
    from tilefwk.search.sampler import SurrogateSampler
    from tilefwk.workload import load

__all__ = [
    "InputError",
    "MissError",
    "StoreError",
    "SurrogateSampler",
    "TilefwkError",
    "estimate",
    "fit_calibration",
    "load",
    "make_op",
    "make_workload",
    "minimize",
    "open_cache",
    "order_requests",
    "replay",
    "tune",
]
_MODULES = {"load": "workload", "minimize": "search.discrete", "SurrogateSampler": "search.sampler"}
_MODULES["order_requests"] = "kinds.attention.order_requests"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tilefwk' has no attribute {name!r}")
    module = _MODULES.get(name, "base.errors" if name.endswith("Error") else "api")
    return getattr(import_module(f"tilefwk.{module}"), name)


def __dir__() -> list[str]:
    return __all__
