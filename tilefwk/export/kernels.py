"""What every format says about a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilefwk.plans.gains import gain_of, is_tie
from tilefwk.plans.kernel import MISSES, KernelPlan
from tilefwk.report.listing import Listed, leaves

UNTUNED = "untuned"
STATUS_NOTES = (
    "status is tuned, pinned (by the workload), or untuned (the default tiling, or one borrowed "
    "from a similar shape).",
    "timing says whether a kernel's times are simulated or measured. Confirm a simulated gain on "
    "a device.",
    "is_tie marks a gain inside the noise: such a tiling is not worth applying.",
)


@dataclass(frozen=True, eq=False)
class Exported:
    index: str
    name: str
    count: int
    plan: KernelPlan

    @property
    def status(self) -> str:
        source = self.plan.source
        return UNTUNED if source in MISSES else "pinned" if source == "pinned" else "tuned"

    def facts(self) -> dict[str, Any]:
        """As JSON values. A custom kernel that was never measured has no times."""
        plan = self.plan
        default_us = time_us = gain = None
        if plan.is_timed:
            default_us, time_us = plan.default_us, plan.time_us
            gain = gain_of(default_us, time_us)
        return {
            "index": self.index,
            "name": self.name,
            "kind": plan.op.kind,
            "hash": plan.hash,
            "count": self.count,
            "status": self.status,
            "source": plan.source,
            "timing": plan.timing,
            "default_us": default_us,
            "time_us": time_us,
            "gain": gain,
            "gain_range": plan.gain_range and list(plan.gain_range),
            "is_tie": plan.is_timed and is_tie(plan.default_us, plan.time_us, plan.gain_range),
            "baseline": plan.baseline,
            "apply": plan.apply,
            "tiling": dict(sorted(plan.tiling.items())),
            "tiling_key": plan.launch.tiling_key,
            "block_dim": plan.launch.block_dim,
            "workspace_bytes": plan.launch.workspace_bytes,
        }


def exported_kernels(listed: Sequence[Listed]) -> list[Exported]:
    return [Exported(each.index, each.op.label, each.count, plan) for each, plan in leaves(listed)]


def timing_text(kernels: Sequence[Exported]) -> str:
    return " and ".join(sorted({kernel.plan.timing for kernel in kernels}))
