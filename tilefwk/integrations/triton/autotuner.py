"""`tilefwk.autotune`, a drop-in for `triton.autotune`."""

import inspect
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias
from weakref import WeakSet

import triton
from triton.runtime import autotuner as tritons

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.hardware import find_chip
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import default_timer, is_interpreted
from tilefwk.integrations.triton.launch import Launch
from tilefwk.integrations.triton.problem import (
    KeyedLaunch,
    checked_buckets,
    problem_of,
    source_digest,
)
from tilefwk.integrations.triton.serving import Choice
from tilefwk.integrations.triton.source import code_text, python_function

_TRITONS_NAMES = list(inspect.signature(tritons.autotune).parameters)
# Those that only some versions of Triton take. The store does the work of `cache_results`.
_OTHER_NAMES = ("hints", "auto_profile_dir", "auto_prof_dir", "cache_results")
_OUR_NAMES = ("soc", "buckets", "check", "inputs")
_MOST_KEYS = 10_000  # of one kernel; past it they are looked up afresh, which bounds the memory
_DTYPE, _NONE = repeat("dtype"), repeat(None)

CallForm: TypeAlias = tuple[Callable[[tuple[Any, ...]], Hashable], dict[Hashable, Choice]]
"""For one way to pass the arguments: what reads the key from them, and the choice for each key."""

autotuners: "WeakSet[Autotuner]" = WeakSet()


def decorator(args: tuple[Any, ...], options: dict[str, Any]) -> Callable[[Any], "Autotuner"]:
    """Positions are those of the installed Triton: the fork has `hints` third."""
    given = dict(zip(_TRITONS_NAMES, args, strict=False))
    known = [*_TRITONS_NAMES, *_OTHER_NAMES, *_OUR_NAMES]
    for name in options.keys() - set(known):
        raise TypeError(f"autotune takes no argument {name!r}; {suggest(name, known)}")
    if len(given) < len(args) or given.keys() & options or {"configs", "key"} - {*given, *options}:
        raise TypeError("autotune takes `configs`, `key`, and each other argument at most once")
    return partial(Autotuner, **given, **options)


class _Generated(Exception):
    """Ends the fork's tuner once it has made its configs."""


class Autotuner(tritons.Autotuner):  # type: ignore[misc]
    """A subclass, since libraries that wrap a tuned kernel accept nothing else."""

    def __init__(self, fn: Any, configs: Sequence[Any], key: Sequence[str], **options: Any) -> None:
        if python_function(fn) is None:
            raise InputError("autotune needs a jitted function", "put @triton.jit below it")
        taken = inspect.signature(tritons.Autotuner.__init__).parameters
        passed = {"reset_to_zero": None, "restore_value": None}
        passed |= {name: value for name, value in options.items() if name in taken}
        passed |= {"do_bench": options.get("do_bench") or default_timer(fn)}  # type: ignore[dict-item]
        keys = list(key.values() if isinstance(key, dict) else key)
        super().__init__(fn, fn.arg_names, configs, keys, **passed)
        if is_interpreted(fn):
            self.do_bench = passed["do_bench"]  # `warmup` and `rep` would ask for a device
        with located(place="soc"):
            self.chip = find_chip(options["soc"]) if options.get("soc") is not None else None
        self.buckets = checked_buckets(options.get("buckets") or {}, keys)
        self.check, self.inputs = options.get("check"), options.get("inputs")
        for name in ("check", "inputs"):
            if not callable(options.get(name) or print):
                raise InputError("this is not a function", "give one of the arguments' dict", name)
        self._generates = bool((options.get("hints") or {}).get("enable_ascend_autotune"))
        self._user_configs = configs
        self.lock = threading.RLock()
        self._forms: dict[Hashable, CallForm] = {}
        self._choices: dict[str, Choice] = {}
        autotuners.add(self)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        values, form = (*args, *kwargs.values()), (len(args), *kwargs)
        read_key, choices = self._forms.get(form) or self._new_form(form, values)
        key = (read_key(values), *map(getattr, values, _DTYPE, _NONE))
        if (choice := choices.get(key)) is None:
            choice = self._new_choice(Launch(self.fn, args, kwargs), choices, key)
        if not choice.is_settled and not kwargs.get("warmup"):  # that only compiles
            choice.update(args, kwargs)
        config = self.best_config = choice.config
        try:
            if config.pre_hook:
                config.pre_hook(Launch(self.fn, args, kwargs).hook_arguments(config))
            return self.fn.run(*args, **kwargs, **choice.keywords)
        except Exception as error:  # noqa: BLE001 (it raises all but a failure to compile)
            return choice.launch_another(error, Launch(self.fn, args, kwargs))

    @cached_property
    def source(self) -> str:
        """Taken at the first launch, since a callee may stand further down the file."""
        return source_digest(self.fn)

    @cached_property
    def check_digest(self) -> str:
        return digest(code_text(self.check)) if self.check else ""

    def problem(self, launch: Launch) -> KeyedLaunch:
        with self.lock:  # Triton's pruning reads the arguments and the configs from the tuner
            if self._generates:
                self.configs = self._generated_configs(launch)
            self.nargs: Any = dict(zip(self.arg_names, launch.args, strict=False))
            try:
                kept = self.prune_configs(launch.kwargs) if self.configs[1:] else self.configs
            finally:
                self.nargs = None
        if not (kept := list(kept)):
            problem = f"it leaves {self.base_fn.__name__} no config"
            raise InputError(problem, "keep at least one", "prune_configs_by")
        if both := sorted(
            {name for each in kept for name in each.kwargs} & launch.arguments.keys()
        ):
            problem = f"Conflicting meta-parameters: {', '.join(both)}"
            raise InputError(problem, "the configs set them, so leave them out of the launch")
        return problem_of(self, launch, self.configs, kept)

    def after_tuning(self, config: Any, launch: Launch, seconds: float) -> None:
        """What Triton's autotuner does then."""
        self.bench_time = seconds
        if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
            print(
                f"Triton autotuning for function {self.base_fn.__name__} finished after "
                f"{seconds:.2f}s; best config selected: {config};"
            )
        if getattr(self, "auto_profile_dir", None) and not is_interpreted(self.fn):
            from tilefwk.integrations.triton.judging import kept_buffers

            self.nargs = dict(zip(self.arg_names, launch.args, strict=False))
            with kept_buffers(launch):
                self._profile(*launch.args, config=config, **launch.kwargs)

    def _new_form(self, form: tuple[Any, ...], values: tuple[Any, ...]) -> CallForm:
        names = [*self.arg_names[: form[0]], *form[1:]]
        places = [place for place, name in enumerate(names) if name in self.keys]
        read_key: Callable[[tuple[Any, ...]], Hashable] = itemgetter(*places) if places else len
        if any(hasattr(values[place], "data_ptr") for place in places):
            read_key = partial(_with_shapes, places)
        return self._forms.setdefault(form, (read_key, {}))

    def _new_choice(self, launch: Launch, choices: dict[Hashable, Choice], key: Hashable) -> Choice:
        """The sizes of a bucket share one, as do the ways to pass the same arguments."""
        if max(len(choices), len(self._choices)) >= _MOST_KEYS:
            choices.clear()
            self._choices.clear()
            self.cache.clear()
        problem = self.problem(launch)
        name = digest(canonical_json(problem.op.identity()))
        choices[key] = choice = self._choices.get(name) or Choice(problem)
        return self._choices.setdefault(name, choice)

    def _generated_configs(self, launch: Launch) -> list[Any]:
        """Those that triton-ascend reads off the source under its hint, then the user's."""
        if not hasattr(tritons.Autotuner, "_profile"):
            return list(self.configs)  # upstream Triton has no such hint
        from triton.runtime.autotiling_tuner import AutoTilingTuner

        def stop(_: object) -> None:
            raise _Generated

        jitted = triton.JITFunction(self.base_fn)
        generator = AutoTilingTuner(
            jitted, self.arg_names, self._user_configs, self.keys, None, None, do_bench=stop
        )
        generator.prune_configs = stop
        with suppress(_Generated):
            generator.run(*launch.args, **launch.kwargs)
        return list(generator.configs)


def _with_shapes(places: list[int], values: tuple[Any, ...]) -> Hashable:
    """A tensor in the key counts by its shape, since its identity is new at every launch."""
    return tuple(getattr(values[place], "shape", values[place]) for place in places)
