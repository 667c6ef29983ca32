"""What every format says about a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilefwk.report.listing import Listed, leaves, results_of
from tilefwk.serving.plans.kernel import MISSES, KernelPlan
from tilefwk.serving.plans.results import KernelResult

UNTUNED = "untuned"
_SHOWN = (
    *("index", "name", "kind", "hash", "count", "status", "source", "timing", "default_us"),
    *("time_us", "gain", "gain_range", "is_tie", "baseline", "apply", "is_refuted", "order"),
    "caveats",
)
STATUS_NOTES = (
    "status is tuned, pinned (by the workload), or untuned (the default tiling, or one borrowed "
    "from a similar shape).",
    "timing says whether a kernel's times are simulated or measured. Confirm a simulated gain on "
    "a device.",
    "is_tie marks a gain inside the noise, and is_refuted one that a profile or a device speaks "
    "against. Neither is worth applying.",
    "Under apply `order`, the tiling lists the requests' indices in their new order. Its gain is "
    "that of the attention call, and not of the step.",
)


@dataclass(frozen=True, eq=False)
class Exported:
    index: str
    result: KernelResult
    plan: KernelPlan

    @property
    def status(self) -> str:
        source = self.plan.source
        return UNTUNED if source in MISSES else "pinned" if source == "pinned" else "tuned"

    def facts(self) -> dict[str, Any]:
        """Give the kernel as JSON values. A custom kernel that was never measured has no times."""
        plan, shown = self.plan, self.result.to_json()
        shown |= {"index": self.index, "status": self.status}
        shown |= {name: shown.get(name) and list(shown[name]) for name in ("gain_range", "order")}
        shown["caveats"] = " ".join(self.result.caveats)
        return {name: shown[name] for name in _SHOWN} | {
            "tiling": dict(sorted(plan.tiling.items())),
            "tiling_key": plan.launch.tiling_key,
            "block_dim": plan.launch.block_dim,
            "workspace_bytes": plan.launch.workspace_bytes,
        }


def exported_kernels(listed: Sequence[Listed]) -> list[Exported]:
    results_of(listed)  # quicker for all at once; each keeps its own
    tiled = ((each, plan) for each, plan in leaves(listed) if plan.op.has_tiling)
    return [Exported(each.index, each.result, plan) for each, plan in tiled]


def timing_text(kernels: Sequence[Exported]) -> str:
    return " and ".join(sorted({kernel.plan.timing for kernel in kernels}))


def caveat_notes(kernels: Sequence[Exported]) -> list[str]:
    """Returns each caveat once, with the indices of its kernels."""
    indices: dict[str, list[str]] = {}
    for kernel in kernels:
        for caveat in kernel.result.caveats:
            indices.setdefault(caveat, []).append(kernel.index)
    return [f"Kernel {', '.join(each)}: {caveat}" for caveat, each in indices.items()]
