"""One call of a tuned kernel, and what each config makes of it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import triton

from tilefwk.base.hardware import Chip
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import is_interpreted
from tilefwk.integrations.triton.compiler import fork_version
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.source import (
    constexpr_names,
    default_values,
    heuristics_of,
    layers,
    plain_value,
    source_text,
)

OF_THE_CALL = ("grid", "warmup", "stream")  # keywords of a launch that change no program
_INTERPRETED_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # it refuses the rest


def config_fields(config: Any) -> dict[str, Any]:
    """Returns what names a config: its values, less the options at Triton's defaults."""
    defaults = triton.Config({}).all_kwargs()
    fields = {
        name: plain_value(value)
        for name, value in config.all_kwargs().items()
        if name in config.kwargs or name not in defaults or value != defaults[name]
    }
    hook = config.pre_hook
    return fields | ({"pre_hook": getattr(hook, "__name__", type(hook).__name__)} if hook else {})


@cache
def npu_options() -> frozenset[str]:
    """Returns the names of triton-ascend's compiler options; none under upstream Triton."""
    if not fork_version():
        return frozenset()
    from triton.backends.ascend.compiler import NPUOptions

    return frozenset(NPUOptions.__dataclass_fields__) - set(OF_THE_CALL)


@dataclass(frozen=True)
class TritonLaunch:
    kernel: Any  # what the tuner wraps: the jitted function, or heuristics around it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    grids: Mapping[int, list[int] | None] | None = None  # of a rebuilt launch, by a config's id

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Returns all that the caller passed, by name."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs

    def with_arguments(self, arguments: Mapping[str, Any]) -> "TritonLaunch":
        args = tuple(arguments[name] for name in self.kernel.arg_names[: len(self.args)])
        return replace(self, args=args, kwargs={name: arguments[name] for name in self.kwargs})

    def keywords(self, config: Any) -> dict[str, Any]:
        """Returns what a config adds to this launch. An option that the caller gives stays."""
        keywords: dict[str, Any] = config.all_kwargs()
        if is_interpreted(self.kernel):
            known = {*self.kernel.arg_names, *_INTERPRETED_OPTIONS}
            keywords = {name: value for name, value in keywords.items() if name in known}
        elif "block_batching_factor" in npu_options():  # the fork's tuner switches it off too
            keywords.setdefault("block_batching_factor", 1)
        return {name: value for name, value in keywords.items() if name not in self.kwargs}

    def hook_arguments(self, config: Any) -> dict[str, Any]:
        return {**config.all_kwargs(), **self.arguments}

    def run(self, config: Any) -> Any:
        kwargs = self.kwargs | ({"grid": tuple(self.grid(config) or ())} if self.grids else {})
        return self.kernel.run(*self.args, **kwargs, **self.keywords(config))

    def serve(self, config: Any) -> Any:
        if config.pre_hook:
            config.pre_hook(self.hook_arguments(config))
        return self.run(config)

    def bound(self, config: Any) -> dict[str, Any]:
        """Returns what the jitted function gets, with its heuristics' values and its defaults."""
        arguments = self.hook_arguments(config)
        for name, heuristic in heuristics_of(self.kernel):
            with suppress(Exception):  # the launch itself gives the reason
                arguments[name] = heuristic(dict(arguments))
        return default_values(self.kernel) | arguments

    def grid(self, config: Any) -> list[int] | None:
        """Returns None where the user's code fails for this config; its launch gives the reason."""
        if self.grids:
            return self.grids[id(config)]
        grid = self.kwargs["grid"]
        try:
            return list(map(int, grid(self.bound(config)) if callable(grid) else grid))
        except Exception:  # noqa: BLE001
            return None

    def effect(self, config: Any, program: Any) -> str:
        """Returns a digest of a program with all else that a config decides about its launch."""
        bound, hook = self.bound(config), config.pre_hook
        decided = (bound.get(name) for name in self.kernel.arg_names if name not in self.arguments)
        return digest(
            canonical_json([program, *map(plain_value, decided), self.grid(config), id(hook)])
        )

    def covers(self, config: Any) -> dict[str, tuple[int, float]]:
        """Returns each block that must span a row, with the row's width, or infinity if unknown."""
        flow, bound = dataflow_of(self.kernel), self.bound(config)
        sizes = {name: each for name, each in bound.items() if type(each) is int}
        return {
            name: (
                sizes[name],
                max((sizes[each] for each in flow.widths[name] & sizes.keys()), default=math.inf),
            )
            for name in flow.covers & sizes.keys()
        }

    def reach(self, config: Any) -> float:
        """Returns how much of its rows a config spans. Of two that disagree, more is safer."""
        return math.prod(map(min, self.covers(config).values()))

    def safest_first(self, configs: Sequence[Any]) -> list[int]:
        """Returns the configs' positions in the user's order, but the widest reach first."""
        return sorted(range(len(configs)), key=lambda position: -self.reach(configs[position]))

    def likeliest_first(self, configs: Sequence[Any], chip: Chip) -> list[int]:
        """Returns positions: those with no more blocks than cores first, then by the largest tile.

        On published sweeps a cost model picked no better than this rule.
        """
        cores = chip.cube_cores if ".dot(" in source_text(self.kernel) else chip.vector_cores

        def rank(position: int) -> tuple[bool, int, int]:
            config = configs[position]
            blocks = math.prod(self.grid(config) or ())
            sizes = (config.kwargs.get(name) for name in self.kernel.arg_names)
            tile = math.prod(size for size in sizes if type(size) is int and size > 0)
            return blocks > cores, -tile, -blocks

        return sorted(range(len(configs)), key=rank)

    def specialised(self, config: Any) -> dict[str, Any]:
        """Returns the arguments of `check_triton` but the chip, as a launch on an NPU has them."""
        from triton.runtime.jit import mangle_type

        *_, jitted = layers(self.kernel)
        given = jitted.rewriter.kwargs if is_interpreted(jitted) else vars(jitted)
        unspecialised, bound = given.get("do_not_specialize") or (), self.bound(config)
        signature, constants, constexprs = {}, {}, constexpr_names(jitted)
        for position, name in enumerate(jitted.arg_names):
            if name not in bound:
                continue
            value = bound.pop(name)
            if name in constexprs:
                constants[name] = value
                continue
            signature[name] = "*i8" if value is None else mangle_type(value)
            is_one = type(value) is int and value == 1
            if value is None or (is_one and not {name, position} & set(unspecialised)):
                constants[name] = value
        # Beside the options, what is left holds the grid, and may hold a heuristic's own values.
        options = {name: each for name, each in bound.items() if name in npu_options()}
        return options | {"kernel": jitted, "signature": signature, "constants": constants}
