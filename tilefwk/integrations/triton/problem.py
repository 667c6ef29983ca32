"""One key of a tuned kernel, as an op of the pipeline, beside the objects that launch it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilefwk.base.errors import InputError, TilefwkError, suggest
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import backend_of
from tilefwk.integrations.triton.compiler import check_triton, compiler_version
from tilefwk.integrations.triton.launch import Launch, config_fields
from tilefwk.integrations.triton.source import code_text, layers, plain_value, value_digest
from tilefwk.kinds.target import Target
from tilefwk.kinds.triton import INTERPRETER, TritonOp, TritonTemplate
from tilefwk.report.text import tiling_text


@dataclass(frozen=True)
class KeyedLaunch:
    tuner: Any
    op: TritonOp
    target: Target
    configs: Sequence[Any]  # Triton's, one for each of the op's; others name them by position

    @cached_property
    def template(self) -> TritonTemplate:
        return TritonTemplate(self.op, self.target, {})

    def position_of(self, fields: Mapping[str, Any]) -> int:
        return self.op.configs.index(fields)

    def name_of(self, position: int) -> str:
        return f"config {position + 1} ({tiling_text(self.op.configs[position])})"

    def overflow_of(self, position: int, launch: Launch) -> str | None:
        """The interpreter has no buffers, so for a named chip the compiler says what overflows."""
        is_rehearsal = self.op.device == INTERPRETER != self.target.chip.name
        if not (is_rehearsal and compiler_version()):
            return None
        verdict = check_triton(soc=self.target.chip, **launch.specialised(self.configs[position]))
        return verdict.message if verdict.verdict == "overflow" else None

    def all_out_error(self, reasons: Mapping[int, str]) -> TilefwkError:
        lines = (f"  {self.name_of(each)}: {reason}" for each, reason in sorted(reasons.items()))
        return TilefwkError("\n".join([f"every config of {self.op.label} is out:", *lines]))


def problem_of(
    tuner: Any, launch: Launch, listed: Sequence[Any], kept: Sequence[Any]
) -> KeyedLaunch:
    """`kept` are the configs that the user's pruning has left of those that are `listed`."""
    backend, arguments = backend_of(tuner.fn, tuner.chip), launch.arguments
    names = (each for each in tuner.arg_names if each in arguments)
    tensors = {name: arguments[name] for name in names if hasattr(arguments[name], "data_ptr")}
    buckets = checked_buckets(tuner.buckets, tuner.keys)
    key = {name: arguments[name] for name in tuner.keys if name in arguments}
    key |= {name: tuple(key[name].shape) for name in key if name in tensors}
    key |= {name: buckets[name](key[name]) for name in key if name in buckets}
    # A performance model sorts the configs, but it is the user's first that others must agree with.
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
        dtypes={name: str(each.dtype).removeprefix("torch.") for name, each in tensors.items()},
        configs=tuple(map(config_fields, configs.values())),
        pruned=tuple(
            config_fields(c) for name, c in _by_name(listed).items() if name not in configs
        ),
        check=tuner.check_digest,
    )
    target = Target(backend.chip, toolchain=os.environ.get("TILEFWK_TOOLCHAIN", ""))
    return KeyedLaunch(tuner, op, target, list(configs.values()))


def source_digest(kernel: Any) -> str:
    """Heuristics inside the tuner are part of what each config runs."""
    *wrappers, jitted = layers(kernel)
    values = (each for wrapper in wrappers for each in getattr(wrapper, "values", {}).items())
    heuristics = [(name, code_text(function)) for name, function in values]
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
    """A config that is listed twice counts once."""
    named: dict[str, Any] = {}
    for config in configs:
        named.setdefault(canonical_json(config_fields(config)), config)
    return named
