"""A server's settings as an op: a space with no cost model, which `tune-server` measures."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from tilefwk.kinds.protocols import ListedSpace
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import OpKind
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.space import Candidates, Check, Parameter, Tiling, TilingFields

Label: TypeAlias = StrictBool | StrictInt | StrictFloat | StrictStr
CPU = "cpu"
ON_CPU = "This machine has no NPU: these times are the CPU's, and say nothing of a device."
_AS_IT_IS = None  # the first label of each setting


class SettingsOp(Op):
    """One script under one load. Its time is the microseconds for each output token of a replay.

    It holds only a digest of the script, so nothing in a store can start a program.
    """

    kind: ClassVar[str] = "settings"
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset({"choices", "limits_ms"})
    has_model: ClassVar[bool] = False
    measured_by_command: ClassVar[bool] = False

    model: str  # as the command names it
    config: str  # a digest of its config.json
    device: str  # as npu-smi names it, or `cpu`
    ranks: int
    release: str  # with the versions that are installed
    script: str  # a digest of its flags and variables
    traffic: str  # a digest of the lengths that are replayed
    clients: int
    choices: dict[str, tuple[Label, ...]]  # by setting, beside the script's own value
    limits_ms: dict[str, float] = Field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.script, self.traffic))

    def summary(self) -> str:
        on_cpu = " on the CPU" * (self.device == CPU)
        return f"vllm serve {self.model}, {self.clients} clients{on_cpu}"

    def sizes(self) -> tuple[float, ...]:
        return ()

    def family(self, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns what an earlier search must share for this one to start from its runs."""
        return {name: getattr(self, name) for name in ("kind", "config", "device", "ranks")}


class SettingsTemplate(ListedSpace[SettingsOp]):
    """A tiling has 0 for each setting that stays as the script has it."""

    is_whole_list = False

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(
            Parameter(name, tuple(range(1 + len(labels))), (_AS_IT_IS, *labels))
            for name, labels in sorted(self.op.choices.items())
        )

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        lengths = [len(parameter.values) for parameter in self.parameters]
        outside = np.sum((candidates < 0) | (candidates >= lengths), axis=1)
        yield Check("choices", outside, 0, "a value is not among those listed")

    def describe(self, tiling: Tiling) -> TilingFields:
        """Gives only what is changed, so that a run keeps its name when the space grows."""
        fields = super().describe(tiling).items()
        return {name: label for name, label in fields if label is not _AS_IT_IS}

    def spelled_out(self, fields: Mapping[str, int | str]) -> Mapping[str, Any]:
        return dict.fromkeys(self.op.choices, _AS_IT_IS) | dict(fields)

    def listed(self) -> list[tuple[TilingFields, str | None]]:
        return [({}, None)]

    @property
    def baseline(self) -> Baseline:
        return "user"

    @property
    def apply(self) -> Apply:
        return "settings"

    @property
    def apply_note(self) -> str:
        on_cpu = f" {ON_CPU}" * (self.op.device == CPU)
        return f"A server's time is that of a whole replay, for each output token.{on_cpu}"

    def default_tiling(self) -> Tiling:
        return (0,) * len(self.parameters)

    def quick_tiling(self) -> tuple[Tiling, float]:
        return self.default_tiling(), 0.0


KIND = OpKind(SettingsOp, {0: SettingsTemplate})
