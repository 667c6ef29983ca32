"""The user's choice of an Optuna sampler, by name or as an object. Optuna is imported on use."""

import copy
import hashlib
import io
import pickle
import warnings
from importlib.util import find_spec
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

from tilefwk.base.errors import InputError, suggest

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SamplerChoice: TypeAlias = "str | BaseSampler | None"
OURS = "surrogate"
# Each name's class in `optuna.samplers`, and the packages that it would miss only in mid-study.
_OPTUNAS: dict[str, tuple[str, tuple[str, ...]]] = {
    "tpe": ("TPESampler", ()),
    "random": ("RandomSampler", ()),
    "nsgaii": ("NSGAIISampler", ()),
    "nsgaiii": ("NSGAIIISampler", ()),
    "bruteforce": ("BruteForceSampler", ()),
    "qmc": ("QMCSampler", ("scipy",)),
    "gp": ("GPSampler", ("scipy", "torch")),
    "cmaes": ("CmaEsSampler", ("cmaes",)),
}
NAMES = (OURS, *_OPTUNAS)


def checked_sampler(given: object) -> SamplerChoice:
    """None for ours, a name in its usual spelling, or the object. Raises InputError."""
    if given is None:
        return None
    if isinstance(given, str):
        name = "".join(filter(str.isalnum, given.lower())).removesuffix("sampler")
        if name not in NAMES:
            raise InputError(f"unknown sampler {given!r}", suggest(name, NAMES), "sampler")
        if name == OURS:
            return None
        _require_packages(*_OPTUNAS[name])
        return name
    from optuna.samplers import BaseSampler

    if not isinstance(given, BaseSampler):
        fix = f"give an object such as optuna.samplers.TPESampler(), or one of {', '.join(NAMES)}"
        raise InputError(f"{given!r} is not an Optuna sampler", fix, "sampler")
    for class_name, packages in _OPTUNAS.values():
        if class_name == type(given).__name__:
            _require_packages(class_name, packages)
    return given


def make_sampler(given: SamplerChoice, seed: int) -> "BaseSampler | None":
    """None for ours, which is made once the space is known."""
    sampler = checked_sampler(given)
    if not isinstance(sampler, str):
        return sampler
    import optuna

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        made: BaseSampler = getattr(optuna.samplers, _OPTUNAS[sampler][0])(seed=seed % 2**32)
    return made


def copied(sampler: SamplerChoice) -> SamplerChoice:
    try:
        return copy.deepcopy(sampler)
    except TypeError as error:
        fix = "each kernel gets a copy of it, so keep locks and open files outside it"
        raise InputError(f"it cannot be copied ({error})", fix, "sampler") from None


def sampler_name(sampler: "str | BaseSampler") -> str:
    """An object is named by its class and a digest of its state, so another seed is another one."""
    if isinstance(sampler, str):
        return sampler
    state = io.BytesIO()
    _StatePickler(state, protocol=5).dump(sampler)
    return f"{type(sampler).__name__}:{hashlib.sha256(state.getvalue()).hexdigest()[:12]}"


class _StatePickler(pickle.Pickler):
    """Classes and functions count by name, so local ones do too. Its bytes are never loaded."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type | FunctionType):
            return f"{value.__module__}.{value.__qualname__}"
        return None


def _require_packages(class_name: str, packages: tuple[str, ...]) -> None:
    if missing := " ".join(package for package in packages if not find_spec(package)):
        raise InputError(f"{class_name} needs {missing}", f"run `pip install {missing}`", "sampler")
