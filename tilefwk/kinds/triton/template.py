"""A list of configs as a space: a parameter for each name, and only the listed points are legal."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilefwk.base.caching import cached_property
from tilefwk.kinds.protocols import ListedSpace
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.kinds.triton.record import INTERPRETER, TritonOp
from tilefwk.space import Candidates, Check, Parameter, Tiling, TilingFields

_UNSET = None  # the first label of each parameter, since a config need not set them all


class TritonTemplate(ListedSpace[TritonOp]):
    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        labels: dict[str, dict[Any, None]] = {}
        for config in self.op.configs:
            for name, value in config.items():
                labels.setdefault(name, {_UNSET: None})[value] = None
        named = sorted(labels.items())
        return tuple(Parameter(name, tuple(range(len(each))), tuple(each)) for name, each in named)

    @cached_property
    def tilings(self) -> list[Tiling]:
        """One for each of the op's configs."""
        return [
            tuple(each.labels.index(config.get(each.name, _UNSET)) for each in self.parameters)
            for config in self.op.configs
        ]

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        unlisted = [tuple(row) not in self.tilings for row in candidates.tolist()]
        yield Check("configs", np.array(unlisted, np.int64), 0, "it is not among the configs")

    def describe(self, tiling: Tiling) -> TilingFields:
        """Name a tiling as the config has it, so that the name stays when the list grows."""
        config: Mapping[str, Any] = self.op.configs[self.tilings.index(tiling)]
        return dict(sorted(config.items()))

    def listed(self) -> list[tuple[TilingFields, str | None]]:
        pruned: list[Any] = [(each, "pruned by prune_configs_by") for each in self.op.pruned]
        return [(self.describe(each), None) for each in self.tilings] + pruned

    @property
    def baseline(self) -> Baseline:
        return "user"

    @property
    def apply(self) -> Apply:
        return "autotune"

    @property
    def apply_note(self) -> str:
        note = "These times are the interpreter's: they say nothing of a device, which tunes anew."
        return note if self.op.device == INTERPRETER else ""

    def default_tiling(self) -> Tiling:
        return self.tilings[0]

    def complete(self, given: Mapping[str, int]) -> Tiling:
        return tuple(given.get(parameter.name, 0) for parameter in self.parameters)

    def quick_tiling(self) -> tuple[Tiling, float]:
        return self.default_tiling(), 0.0
