"""Triton kernels in the pipeline: a drop-in for its autotuner, and the vendor's compiler.

The functions here import Triton when they are called, and not before.
"""

import gc
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from typing import Any

from tilefwk.base.errors import TilefwkError

_FORKS_TUNER = "triton.backends.ascend.runtime.autotuner"
_MISSED = (
    "patch_triton() does not reach %s or other kernels under %s.%s, so their winners are neither "
    "checked nor stored; patch before the import, and have the library use triton.autotune"
)

log = logging.getLogger(__name__)


def autotune(*args: Any, **options: Any) -> Callable[[Any], Any]:
    """Replaces `triton.autotune`. It takes all its arguments, and four more.

    `soc` names the chip, where Triton's driver cannot. `buckets` maps an argument of the key to a
    function that makes its value coarser. `check(arguments)` says whether a launch's outputs are
    right. `inputs(arguments)` gives values for a launch that a schedule has rebuilt.
    """
    decorator: Callable[[Any], Any] = _autotuner().decorator(args, options)
    return decorator


def patch_triton(soc: str | None = None) -> None:
    """Puts `autotune` in place of Triton's, for the kernels of modules that are imported later.

    A warning names each kind of tuner that it cannot reach, such as a library's own subclass.
    """
    replacement, ours = partial(autotune, soc=soc) if soc else autotune, _autotuner().Autotuner
    with suppress(ImportError):  # from 3.2.1 on, its import puts the fork's own decorator in place
        import_module(_FORKS_TUNER)
    for name in ("triton", "triton.runtime", "triton.runtime.autotuner", _FORKS_TUNER):
        if name in sys.modules:
            vars(sys.modules[name])["autotune"] = replacement
    named: set[type] = set()

    def name_if_missed(tuner: Any) -> None:
        if not isinstance(tuner, ours) and type(tuner) not in named:
            named.add(kind := type(tuner))
            log.warning(_MISSED, tuner.base_fn.__name__, kind.__module__, kind.__qualname__)

    watch_tuners(name_if_missed)


def watch_tuners(on_tuner: Callable[[Any], None]) -> None:
    """Calls a function, in place of any earlier one, with each of Triton's tuners, old or new."""
    base = import_module("triton.runtime.autotuner").Autotuner
    original = inspect.unwrap(base.__init__)

    @wraps(original)
    def watched(tuner: Any, *args: Any, **options: Any) -> None:
        original(tuner, *args, **options)
        on_tuner(tuner)

    base.__init__ = watched
    for each in gc.get_objects():
        if issubclass(type(each), base) and hasattr(each, "base_fn"):
            on_tuner(each)


def _autotuner() -> Any:
    try:
        import_module("triton.runtime.autotuner")
    except ModuleNotFoundError as error:
        fix = "run `pip install triton-ascend pybind11`, or `pip install triton` for a GPU"
        raise TilefwkError(f"autotune needs Triton ({error}); {fix}") from error
    return import_module(f"{__name__}.autotuner")
