"""Illegal pinned tilings, as findings instead of errors."""

from dataclasses import dataclass, replace

from tilefwk.kinds.pinning import DEFAULT_PIN, nearest_legal, parameter_values
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.reporting import at_op
from tilefwk.space import TilingFields, Violation
from tilefwk.workload import Workload


@dataclass(frozen=True)
class IllegalPin:
    pinned: TilingFields  # with the fields that were left out filled in
    violations: tuple[Violation, ...]
    nearest: TilingFields

    @property
    def changes(self) -> str:
        return ", ".join(
            f"{name} from {self.pinned[name]} to {value}"
            for name, value in self.nearest.items()
            if value != self.pinned[name]
        )

    @property
    def text(self) -> str:
        return (
            f"The pinned tiling is illegal ({'; '.join(map(str, self.violations))}). The nearest "
            f"legal one is shown in its place; it changes {self.changes}."
        )


def with_legal_pins(workload: Workload, target: Target) -> tuple[Workload, dict[str, IllegalPin]]:
    """Each illegal pin gives way to the nearest legal tiling, and is listed by its op's index."""
    ops, illegal = list(workload.ops), {}
    for index, op in enumerate(workload.ops):
        if not op.tiling or op.tiling == DEFAULT_PIN:
            continue
        with at_op(workload, index):
            template = template_for(op, target)
            tiling = template.complete(parameter_values(template, op.tiling))
            if violations := tuple(template.violations(tiling)):
                nearest = template.describe(nearest_legal(template, tiling))
                illegal[str(index)] = IllegalPin(template.describe(tiling), violations, nearest)
                ops[index] = op.model_copy(update={"tiling": nearest})
    return replace(workload, ops=tuple(ops)), illegal
