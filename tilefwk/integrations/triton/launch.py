"""One call of a tuned kernel, and what each config makes of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import triton

from tilefwk.base.hardware import Chip
from tilefwk.integrations.triton.backend import is_interpreted
from tilefwk.integrations.triton.source import layers, plain_value, source_text, syntax_tree

_INTERPRETED_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # it refuses the rest


def config_fields(config: Any) -> dict[str, Any]:
    """What names a config: its values, less the options that it leaves at Triton's defaults."""
    defaults = triton.Config({}).all_kwargs()
    fields = {
        name: plain_value(value)
        for name, value in config.all_kwargs().items()
        if name in config.kwargs or name not in defaults or value != defaults[name]
    }
    hook = config.pre_hook
    return fields | ({"pre_hook": getattr(hook, "__name__", type(hook).__name__)} if hook else {})


def config_keywords(kernel: Any, config: Any) -> dict[str, Any]:
    """What a launch gets from a config."""
    keywords: dict[str, Any] = config.all_kwargs()
    if not is_interpreted(kernel):
        return keywords
    known = {*kernel.arg_names, *_INTERPRETED_OPTIONS}
    return {name: value for name, value in keywords.items() if name in known}


@dataclass(frozen=True)
class Launch:
    kernel: Any  # what the tuner wraps: the jitted function, or heuristics around it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`
    grids: Mapping[int, list[int] | None] | None = None  # of a rebuilt launch, by a config's id

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """All that the caller passed, by name."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs

    def hook_arguments(self, config: Any) -> dict[str, Any]:
        return {**self.arguments, **config.all_kwargs()}

    def run(self, config: Any) -> Any:
        kwargs = self.kwargs | ({"grid": tuple(self.grid(config) or ())} if self.grids else {})
        return self.kernel.run(*self.args, **kwargs, **config_keywords(self.kernel, config))

    def serve(self, config: Any) -> Any:
        if config.pre_hook:
            config.pre_hook(self.hook_arguments(config))
        return self.run(config)

    def bound(self, config: Any) -> dict[str, Any]:
        """What the jitted function gets: with its heuristics' values, and its defaults."""
        *wrappers, jitted = layers(self.kernel)
        arguments = self.hook_arguments(config)
        for wrapper in wrappers:
            for name, heuristic in getattr(wrapper, "values", {}).items():
                arguments[name] = heuristic(dict(arguments))
        defaults = jitted.fn.__defaults__ or ()
        return dict(zip(jitted.arg_names[::-1], defaults[::-1], strict=False)) | arguments

    def grid(self, config: Any) -> list[int] | None:
        """None where the user's code fails for this config, whose launch then gives the reason."""
        if self.grids:
            return self.grids[id(config)]
        grid = self.kwargs["grid"]
        try:
            return list(map(int, grid(self.bound(config)) if callable(grid) else grid))
        except Exception:  # noqa: BLE001
            return None

    def likeliest_first(self, configs: Sequence[Any], chip: Chip) -> list[int]:
        """Positions: those with no more blocks than cores, the largest tile, the most blocks.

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
        """The arguments of `check_triton` but the chip, as a launch on an NPU would have them."""
        from triton.backends.ascend.compiler import NPUOptions
        from triton.runtime.jit import mangle_type

        *_, jitted = layers(self.kernel)
        given = jitted.rewriter.kwargs if is_interpreted(jitted) else vars(jitted)
        unspecialised, bound = given.get("do_not_specialize") or (), self.bound(config)
        signature, constants = {}, {}
        for position, parameter in enumerate(syntax_tree(jitted).args.args):
            if (name := parameter.arg) not in bound:
                continue
            value = bound.pop(name)
            if "constexpr" in str(jitted.fn.__annotations__.get(name)):
                constants[name] = value
                continue
            signature[name] = "*i8" if value is None else mangle_type(value)
            is_one = type(value) is int and value == 1
            if value is None or (is_one and not {name, position} & set(unspecialised)):
                constants[name] = value
        # Beside the options, what is left holds the grid, and may hold a heuristic's own values.
        options = {name: bound[name] for name in NPUOptions.__dataclass_fields__ if name in bound}
        options.pop("stream", None)
        return options | {"kernel": jitted, "signature": signature, "constants": constants}
