"""One key of a tuned kernel, as an op of the pipeline, beside the objects that launch it."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError, StoreError, TilefwkError, suggest
from tilefwk.base.hardware.chip import ARCH_950
from tilefwk.base.home import database_url
from tilefwk.cache.fingerprint import code_text
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import backend_of, is_first_fork
from tilefwk.integrations.triton.compiler import check_triton, compiler_version, fork_version
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.launch import OF_THE_CALL, TritonLaunch, config_fields
from tilefwk.integrations.triton.source import (
    constexpr_names,
    heuristics_of,
    layers,
    plain_value,
    value_digest,
)
from tilefwk.kinds.target import Target
from tilefwk.kinds.triton import INTERPRETER, RULES, TritonOp, TritonTemplate
from tilefwk.report.text import tiling_text
from tilefwk.serving.lookup import TilingCache
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.targets import Setup

# triton-ascend passes none of these to the compiler of an A2 or an A3.
_GPU_OPTIONS = {
    *("num_warps", "num_ctas", "maxnreg", "num_buffers_warp_spec", "num_consumer_groups"),
    *("reg_dec_producer", "reg_inc_consumer"),
}


log = logging.getLogger(__name__)


@cache
def _shared_cache(url: str, toolchain: str) -> TilingCache | None:
    """Opens one cache for all kernels of a process; none if the store can never be read."""
    try:
        return TilingCache(url, False, Setup(AutoFuseConfig(), None, toolchain))
    except StoreError as error:
        log.warning("no stored config can be served: %s", error)
        return None


@dataclass(frozen=True)
class KeyedLaunch:
    tuner: Any
    op: TritonOp
    target: Target
    configs: Sequence[Any]  # Triton's, one for each of the op's; others name them by position

    @cached_property
    def template(self) -> TritonTemplate:
        return TritonTemplate(self.op, self.target, {})

    @cached_property
    def cache(self) -> TilingCache | None:
        return _shared_cache(database_url(), self.target.toolchain)

    def stored_plan(self) -> KernelPlan | None:
        return self.cache.stored(self.op, self.target.chip) if self.cache else None

    def position_of(self, fields: Mapping[str, Any]) -> int:
        return self.op.configs.index(fields)

    def name_of(self, position: int) -> str:
        return f"config {position + 1} ({tiling_text(self.op.configs[position])})"

    def overflow_of(self, position: int, launch: TritonLaunch) -> str | None:
        """Asks the compiler what overflows a named chip, since the interpreter has no buffers."""
        if not (self.op.device == INTERPRETER and self._is_ascend and compiler_version()):
            return None
        verdict = check_triton(soc=self.target.chip, **launch.specialised(self.configs[position]))
        return verdict.message if verdict.verdict == "overflow" else None

    def program_of(self, position: int, launch: TritonLaunch) -> str:
        """Returns a name that configs share if they give one program, on one grid."""
        config, fields = self.configs[position], dict(self.op.configs[position])
        if self._is_ascend and self.target.chip.npu_arch != ARCH_950:
            stages = launch.hook_arguments(config).get("num_stages")
            # After 3.2.0, one stage means single buffers, and any other number double ones.
            fields["num_stages"] = stages == 1 and not is_first_fork()
            fields = {name: each for name, each in fields.items() if name not in _GPU_OPTIONS}
        return launch.effect(config, fields)

    @property
    def _is_ascend(self) -> bool:
        is_named = self.op.device == INTERPRETER != self.target.chip.name
        return bool(fork_version()) and (is_named or self.op.device.startswith("npu"))

    def all_out_error(self, reasons: Mapping[int, str]) -> TilefwkError:
        lines = (f"  {self.name_of(each)}: {reason}" for each, reason in sorted(reasons.items()))
        return TilefwkError("\n".join([f"every config of {self.op.label} is out:", *lines]))


def problem_of(
    tuner: Any, launch: TritonLaunch, listed: Sequence[Any], kept: Sequence[Any]
) -> KeyedLaunch:
    """Returns a launch's key. `kept` are the `listed` configs that the user's pruning has left."""
    backend, arguments = backend_of(tuner.fn, tuner.chip), launch.arguments
    names = (each for each in tuner.arg_names if each in arguments)
    tensors = {name: arguments[name] for name in names if hasattr(arguments[name], "data_ptr")}
    buckets = checked_buckets(tuner.buckets, tuner.keys)
    key = {name: arguments[name] for name in tuner.keys if name in arguments}
    key |= {name: tuple(key[name].shape) for name in key if name in tensors}
    key |= {name: buckets[name](key[name]) for name in key if name in buckets}
    # A performance model sorts the configs, but it is the user's first that others must beat.
    places = {name: place for place, name in enumerate(_by_name(listed))}
    configs = dict(
        sorted(_by_name(kept).items(), key=lambda each: places.get(each[0], len(places)))
    )
    op = TritonOp(
        op=tuner.base_fn.__name__,
        source=tuner.source,
        triton=backend.version,
        device=backend.device,
        key={name: plain_value(value) for name, value in key.items()},
        buckets=tuple(sorted(buckets)),
        constants=_constants(launch, list(configs.values()), key.keys(), buckets.keys()),
        dtypes={name: str(each.dtype).removeprefix("torch.") for name, each in tensors.items()},
        configs=tuple(map(config_fields, configs.values())),
        pruned=tuple(
            config_fields(c) for name, c in _by_name(listed).items() if name not in configs
        ),
        check=tuner.check_digest,
        rules=RULES,
    )
    target = Target(backend.chip, toolchain=os.environ.get("TILEFWK_TOOLCHAIN", ""))
    return KeyedLaunch(tuner, op, target, list(configs.values()))


def _constants(
    launch: TritonLaunch, configs: Sequence[Any], keys: Set[str], buckets: Set[str]
) -> dict[str, Any]:
    """Returns what Triton's key leaves out, though another value makes it another program."""
    kernel, bound = launch.kernel, [launch.bound(each) for each in configs]
    given = {*launch.arguments, *dict(heuristics_of(kernel))} - keys - set(OF_THE_CALL)
    run_time = set(kernel.arg_names) - set(constexpr_names(kernel))
    constants = {}
    for name in sorted(given - run_time):
        # A heuristic's value that differs between the configs is set by them.
        if len(values := {plain_value(each.get(name)) for each in bound}) == 1:
            constants[name] = values.pop()
    # For a row's width outside the key, it is enough to know which of the blocks span it.
    exact, covers = (keys - buckets) | constants.keys(), [launch.covers(each) for each in configs]
    for block, (_, width) in sorted(covers[0].items()):
        sizes = {each[block][0] for each in covers if block in each}
        if len(sizes) > 1 and dataflow_of(kernel).widths[block] - exact and width < math.inf:
            constants[f"least {block}"] = min((s for s in sizes if s >= width), default=0)
    return constants


def source_digest(kernel: Any) -> str:
    """Returns a digest of a kernel's source, with the heuristics that stand inside the tuner."""
    *_, jitted = layers(kernel)
    heuristics = [(name, code_text(function)) for name, function in heuristics_of(kernel)]
    return digest(canonical_json([value_digest(jitted), heuristics]))


def checked_buckets(buckets: Any, keys: Sequence[str]) -> Mapping[str, Callable[[Any], Any]]:
    if not isinstance(buckets, Mapping) or not all(map(callable, buckets.values())):
        fix = "map names to functions, as in {'rows': triton.next_power_of_2}"
        raise InputError(f"{buckets!r:.60} is not valid", fix, "buckets")
    for name in buckets.keys() - set(keys):
        fix = suggest(str(name), keys) if keys else "add it to `key`"
        raise InputError(f"{name!r} is not in the key", fix, "buckets")
    return buckets


def _by_name(configs: Sequence[Any]) -> dict[str, Any]:
    """Returns the configs by their names, so that one which is listed twice counts once."""
    named: dict[str, Any] = {}
    for config in configs:
        named.setdefault(canonical_json(config_fields(config)), config)
    return named
