"""The template of a custom op: legality and a default, but no cost model."""

from collections.abc import Iterator, Mapping
from itertools import islice

from tilefwk.base.caching import cached_property
from tilefwk.base.errors import InputError
from tilefwk.kinds.custom.record import CustomOp
from tilefwk.kinds.custom.space import CustomSpace
from tilefwk.kinds.languages import TileSetting, triton_config
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import TritonForm, UserSpace
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.space import Candidates, Check, Parameter, Tiling

_STAND_INS = 4  # tried in turn until one runs, where the user names no default


class CustomTemplate(UserSpace[CustomOp], TritonForm[CustomOp]):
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
        return triton_config(dict(sorted(self.describe(tiling).items())), {})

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
