"""`tilefwk.autotune`, a drop-in for `triton.autotune`."""

import inspect
import logging
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from itertools import repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

from triton.runtime import autotuner as tritons

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.hardware import find_chip
from tilefwk.cache.fingerprint import code_text
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import QUANTILES, default_timer, is_interpreted
from tilefwk.integrations.triton.blocks import configs_under_hints
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.launch import OF_THE_CALL, TritonLaunch
from tilefwk.integrations.triton.problem import (
    KeyedLaunch,
    checked_buckets,
    problem_of,
    source_digest,
)
from tilefwk.integrations.triton.serving import ConfigChoice
from tilefwk.integrations.triton.source import (
    constexpr_names,
    heuristics_of,
    plain_value,
    python_function,
)

if TYPE_CHECKING:
    from tilefwk.integrations.triton.tuning import Tuned

_TRITONS_NAMES = list(inspect.signature(tritons.autotune).parameters)
# Those that only some versions of Triton take. The store does the work of `cache_results`.
_OTHER_NAMES = ("hints", "auto_profile_dir", "auto_prof_dir", "cache_results")
_OUR_NAMES = ("soc", "buckets", "check", "inputs")
_MOST_KEYS = 10_000  # of one kernel; past it they are looked up afresh, which bounds the memory
_DTYPE, _NONE = repeat("dtype"), repeat(None)
_FORKS_SUFFIX = (("compile_mode", "simd_simt_template"),)  # that triton-ascend 3.6 adds to a key
_IN_DOUBT = (
    "%s gets its safest config, since this launch cannot tell the configs apart (%s); a later "
    "launch, or the decorator's `inputs`, settles it"
)
_DISAGREEING = (
    "the configs of %s disagree, so only the safest are timed (%s); if the outputs depend on the "
    "config, `check` would settle it"
)
_UNSTORED = "%s is tuned for this process alone: %s"

Row: TypeAlias = tuple[Any, ...]
"""Triton's own key, under which callers read and write the tuner's `cache`."""
CallForm: TypeAlias = tuple[Callable[[Row], Hashable], dict[Hashable, tuple[ConfigChoice, Row]]]
"""For one way to pass the arguments: what reads the key from them, and each key's choice."""

autotuners: "WeakSet[Autotuner]" = WeakSet()

log = logging.getLogger(__name__)


def decorator(args: tuple[Any, ...], options: dict[str, Any]) -> Callable[[Any], "Autotuner"]:
    """Checks the arguments, whose positions are the installed Triton's: 3.2.0 has `hints` third."""
    given = dict(zip(_TRITONS_NAMES, args, strict=False))
    known = [*_TRITONS_NAMES, *_OTHER_NAMES, *_OUR_NAMES]
    for name in options.keys() - set(known):
        raise TypeError(f"autotune takes no argument {name!r}; {suggest(name, known)}")
    if len(given) < len(args) or given.keys() & options or {"configs", "key"} - {*given, *options}:
        raise TypeError("autotune takes `configs`, `key`, and each other argument at most once")
    return partial(Autotuner, **given, **options)


def pruned_configs(tuner: Any, launch: TritonLaunch) -> list[Any]:
    """Returns what the user's pruning leaves of any tuner's configs."""
    tuner.nargs = dict(zip(tuner.arg_names, launch.args, strict=False))  # Triton reads it there
    try:
        return list(tuner.prune_configs(launch.kwargs) if tuner.configs[1:] else tuner.configs)
    finally:
        tuner.nargs = None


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
        self.users_configs, self.users_timer = configs or (), options.get("do_bench")
        self.hints = dict(options.get("hints") or {})
        self.auto_profile_dir = options.get("auto_profile_dir") or options.get("auto_prof_dir")
        self.lock = threading.RLock()
        self._forms: dict[Hashable, CallForm] = {}
        self._choices: dict[str, ConfigChoice] = {}
        self._shown: dict[Row, Any] = {}  # what we wrote to `cache`; all else there is a pin
        self._warned: set[str] = set()
        autotuners.add(self)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def __deepcopy__(self, _: object) -> "Autotuner":
        """Returns itself, as for any function, so that a model's copies share their winners."""
        return self

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        values, form = (*args, *kwargs.values()), (len(args), *kwargs)
        try:
            read_key, choices = self._forms[form]
            choice, row = choices[(read_key(values), *map(getattr, values, _DTYPE, _NONE))]
        except (KeyError, TypeError):  # a new key, or a value that has no hash
            choice, row = self._new_choice(TritonLaunch(self.fn, args, kwargs), form, values)
        if (shown := self.cache.get(row)) is not self._shown.get(row):
            return self._follow_cache(row, args, kwargs)
        # With `warmup`, a launch only compiles.
        if not (choice.is_settled or kwargs.get("warmup")) and (
            tuned := choice.update(args, kwargs, shown is None)
        ):
            self._after_tuning(tuned, choice, TritonLaunch(self.fn, args, kwargs))
        config = self.best_config = choice.config
        if config is not shown:  # libraries read the choices from Triton's own table
            with self.lock:
                self.cache[row] = self._shown[row] = config
        try:
            if config.pre_hook:
                config.pre_hook(TritonLaunch(self.fn, args, kwargs).hook_arguments(config))
            return self.fn.run(*args, **kwargs, **choice.keywords)
        except Exception as error:  # noqa: BLE001 (it raises all but a failure to compile)
            result = choice.launch_another(error, TritonLaunch(self.fn, args, kwargs))
            self.best_config = choice.config
            return result

    @cached_property
    def source(self) -> str:
        """Returns the source's digest at the first launch, since a callee may stand below it."""
        return source_digest(self.fn)

    @cached_property
    def check_digest(self) -> str:
        return digest(code_text(self.check)) if self.check else ""

    def problem(self, launch: TritonLaunch) -> KeyedLaunch:
        with self.lock:
            if self.hints or not self.users_configs:
                self.configs = configs_under_hints(self, launch)
            listed, kept = self.configs, pruned_configs(self, launch)
        if not kept:
            problem = f"it leaves {self.base_fn.__name__} no config"
            raise InputError(problem, "keep at least one", "prune_configs_by")
        given = launch.arguments.keys() & self.arg_names
        if both := sorted({name for each in kept for name in each.kwargs} & given):
            problem = f"Conflicting meta-parameters: {', '.join(both)}"
            raise InputError(problem, "the configs set them, so leave them out of the launch")
        return problem_of(self, launch, listed, kept)

    def _new_choice(self, launch: TritonLaunch, form: Row, values: Row) -> tuple[ConfigChoice, Row]:
        """Finds a key's choice. A bucket's sizes share one, as do the ways to pass arguments."""
        if len(self._shown) >= _MOST_KEYS or len(self._choices) >= _MOST_KEYS:
            self._forget()
        read_key, choices = self._forms.get(form) or (None, {})
        places = self._key_places([*self.arg_names[: form[0]], *form[1:]])
        if self._has_derived_widths or not all(_is_plain(values[each]) for each in places):
            read_key = partial(self._slow_key, form, places)
        read_key = read_key or (itemgetter(*places) if places else len)
        if len(choices) >= _MOST_KEYS:
            choices.clear()
        self._forms[form], row, problem = (
            (read_key, choices),
            self._row(launch),
            self.problem(launch),
        )
        name = digest(canonical_json(problem.op.identity()))
        choice = self._choices.get(name) or self._choices.setdefault(
            name, ConfigChoice(problem, launch)
        )
        choices[(read_key(values), *map(getattr, values, _DTYPE, _NONE))] = choice, row
        return choice, row

    def _key_places(self, names: list[str]) -> list[int]:
        """Returns the places of all arguments whose values the key depends on."""
        flow = dataflow_of(self.fn)
        widths = (name for block in flow.covers for name in flow.widths[block])
        keyed = {*self.keys, *constexpr_names(self.fn), *widths}
        options = set(names) - {*self.arg_names, *OF_THE_CALL}
        return [place for place, name in enumerate(names) if name in keyed or name in options]

    @cached_property
    def _has_derived_widths(self) -> bool:
        """Tells whether a heuristic sets a row's width, which no argument's value then shows."""
        flow, derived = dataflow_of(self.fn), dict(heuristics_of(self.fn))
        return any(flow.widths[block] & derived.keys() for block in flow.covers)

    def _slow_key(self, form: Row, places: list[int], values: Row) -> Hashable:
        key: Row = tuple(_as_key(values[place]) for place in places)
        if not self._has_derived_widths:
            return key
        kwargs = dict(zip(form[1:], values[form[0] :], strict=True))
        return *key, *TritonLaunch(self.fn, values[: form[0]], kwargs).covers(
            self.configs[0]
        ).items()

    def _row(self, launch: TritonLaunch) -> Row:
        given = {name: each for name, each in launch.arguments.items() if name in self.arg_names}
        key = (given[name] for name in self.keys if name in given)
        dtypes = (str(each.dtype) for each in given.values() if hasattr(each, "dtype"))
        row = (*map(_as_key, key), *dtypes)
        return row + _FORKS_SUFFIX if row + _FORKS_SUFFIX in self.cache else row

    def _follow_cache(self, row: Row, args: Row, kwargs: dict[str, Any]) -> Any:
        """Launches the config that a caller has put in `cache`. If it removed ours, starts anew."""
        with self.lock:
            pinned, ours = self.cache.get(row), self._shown.get(row)
            if pinned is None:
                self._forget()
        if pinned is None or pinned is ours:  # another thread was between its two writes
            return self.run(*args, **kwargs)
        self.best_config = pinned
        return TritonLaunch(self.fn, args, kwargs).serve(pinned)

    def _forget(self) -> None:
        for row, config in list(self._shown.items()):
            if self.cache.get(row) is config:
                del self.cache[row]
        self._forms, self._choices, self._shown = {}, {}, {}

    def _after_tuning(self, tuned: "Tuned", choice: ConfigChoice, launch: TritonLaunch) -> None:
        """Warns once of each matter, and then does what Triton's autotuner does."""
        matters = {
            _IN_DOUBT: tuned.doubt,
            _DISAGREEING: tuned.disagreement,
            _UNSTORED: tuned.why_unstored,
        }
        for message, reason in matters.items():
            if reason and message not in self._warned:
                self._warned.add(message)
                log.warning(message, choice.label, reason)
        if not tuned.times_us:
            return
        config, self.bench_time = choice.config, tuned.seconds
        self.configs_timings = {
            each: [1e-3 * time_us] * len(QUANTILES) for each, time_us in tuned.times_us
        }
        if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
            print(
                f"Triton autotuning for function {self.base_fn.__name__} finished after "
                f"{tuned.seconds:.2f}s; best config selected: {config};"
            )
        if self.auto_profile_dir and not is_interpreted(self.fn):
            from tilefwk.integrations.triton.tuning import save_profile

            save_profile(self, launch, config)


def _is_plain(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not hasattr(value, "data_ptr")  # a tensor's hash is new at every launch


def _as_key(value: Any) -> Any:
    if _is_plain(value):
        return value
    return value.shape if hasattr(value, "data_ptr") else plain_value(value)
