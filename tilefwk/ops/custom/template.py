"""The template of a custom op: legality, a default and launch bytes, but no cost and no program."""

import struct
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

from tilefwk.cache.launch import LaunchRecord
from tilefwk.errors import InputError
from tilefwk.ops.custom.record import CustomOp
from tilefwk.ops.custom.space import CustomSpace
from tilefwk.ops.languages import TileSetting, triton_config
from tilefwk.ops.pinning import parameter_values
from tilefwk.ops.record import Tensor
from tilefwk.ops.template import Apply, Baseline, Template
from tilefwk.space import Candidates, Check, Parameter, Tiling

_STAND_INS = 4  # tried in turn until one runs, where the user names no default
_WORD_RANGE = range(-(2**31), 2**31)


class CustomTemplate(Template[CustomOp]):
    @cached_property
    def space(self) -> CustomSpace:
        return CustomSpace(self.op, self.chip)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.space.parameters

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        return self.space.checks(candidates)

    def triton_setting(self, tiling: Tiling) -> TileSetting:
        """The user's parameters are their kernel's block sizes."""
        return triton_config(dict(sorted(self.describe(tiling).items())))

    # The baseline

    @property
    def baseline(self) -> Baseline:
        return "user" if self.op.default else "stand-in"

    @property
    def apply(self) -> Apply:
        return "own-kernel"

    def default_tiling(self) -> Tiling:
        return self.baselines[0]

    @cached_property
    def baselines(self) -> list[Tiling]:
        """The user's default; else the legal tilings nearest to the middle of every list.

        The first values would often be the smallest tiles, and flatter every gain.
        """
        if any(rule.function is None for _, rule in self.op.rules()):
            fix = "use it from the Python program that defines it, or write them as formulas"
            raise InputError("this op has Python callables, which cannot be stored", fix)
        given = parameter_values(self, self.op.default)
        wanted = 1 if len(given) == len(self.parameters) else _STAND_INS
        if found := list(islice(self.space.legal_near(given, self._middle), wanted)):
            return found
        default = self.complete(given)
        nearest = next(self.space.legal_near({}, default), None)
        if nearest is None:
            raise self.space.empty_error(default)
        problem = f"the default is illegal ({'; '.join(map(str, self.violations(default)))})"
        raise InputError(problem, f"the nearest legal one is {self.describe(nearest)}", "default")

    def complete(self, given: Mapping[str, int]) -> Tiling:
        wanted = parameter_values(self, self.op.default) | dict(given)
        pairs = zip(self.parameters, self._middle, strict=True)
        start = tuple(wanted.get(parameter.name, middle) for parameter, middle in pairs)
        return next(self.space.legal_near(given, start), start)

    @property
    def _middle(self) -> Tiling:
        return tuple((len(parameter.values) - 1) // 2 for parameter in self.parameters)

    # Tiling bytes: a word for each parameter, in the order of their names

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return ()

    def tiling_data(self, tiling: Tiling) -> bytes:
        pairs = zip(self._words, tiling, strict=True)
        return struct.pack(f"<{len(tiling)}i", *(words[index] for words, index in pairs))

    def block_dim(self, tiling: Tiling) -> int:
        """The parameter of that name; 0 where the kernel keeps it to itself."""
        value = self.describe(tiling).get("block_dim")
        return value if isinstance(value, int) and value > 0 else 0

    def workspace_bytes(self, tiling: Tiling) -> int:
        return 0

    def tiling_key(self, tiling: Tiling) -> int:
        return 0

    def faults(self, launch: LaunchRecord) -> list[str]:
        try:
            words = struct.unpack(f"<{len(self.parameters)}i", launch.tiling_data)
            tiling = tuple(all_.index(one) for all_, one in zip(self._words, words, strict=True))
        except (struct.error, ValueError):
            return ["the tiling data does not hold values of these parameters"]
        return list(map(str, self.violations(tiling)))

    @cached_property
    def _words(self) -> list[tuple[int, ...]]:
        """A parameter's values if they all fit a word, else their positions in its list."""
        return [
            each.labels
            if all(isinstance(value, int) and value in _WORD_RANGE for value in each.labels)
            else each.values
            for each in self.parameters
        ]

    # No model: callers ask `op.has_model` first

    def bound_us(self) -> float:
        return 0.0

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        problem = f"{self.op.label} is a custom kernel, which tilefwk cannot simulate"
        raise InputError(problem, "measure it with `tilefwk tune --measure COMMAND`")

    batch_time_us = program = run_untiled = run_tiled = _refuse
    tilings_for_cores = tiles_fit = tilings_for_tiles = _refuse
    core_count = tile_axes = property(_refuse)
