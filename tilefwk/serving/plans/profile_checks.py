"""What a profile's durations say against a result. They can refute a gain, but never make one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from tilefwk.cache.key import SIMULATED
from tilefwk.serving.plans.kernel import UNCHANGED

if TYPE_CHECKING:
    from tilefwk.serving.plans.results import KernelResult

REFUTING_RATIO = 1.25  # past the cost model's usual error
_FAR_UNDER_RATIO = 2.0
_FAR_UNDER_US = 5.0  # kernels of a few microseconds vary by that ratio from launch to launch


def held_to_profile(result: "KernelResult") -> "KernelResult":
    """Without a route, where the profiled kernel is clearly faster than our winner already."""
    profiled_us = result.measured_us
    has_winner = result.source not in UNCHANGED
    if not (has_winner and profiled_us and result.time_us > REFUTING_RATIO * profiled_us):
        return result
    note = (
        f"The best tiling takes {result.time_us:,.1f} us ({result.timing}), "
        f"{result.time_us / profiled_us:.2f} times the {profiled_us:,.1f} us of the profiled "
        "kernel, so there is nothing to apply."
    )
    return refuted(result, note)


def refuted(result: "KernelResult", note: str) -> "KernelResult":
    """With the kernels that it calls."""
    return replace(
        result,
        apply="none",
        apply_note=f"{note} {result.apply_note}".strip(),
        is_refuted=True,
        is_worth_measuring=False,
        order=None,
        children=tuple(refuted(child, note) for child in result.children),
    )


def far_under_warnings(kernels: Iterable["KernelResult"]) -> list[str]:
    """For each baseline that is far under its profiled duration; the most time at stake first."""
    found = [
        (each.count * (profiled_us - each.default_us), _far_under(each, profiled_us))
        for each in kernels
        if each.timing == SIMULATED and each.default_us and (profiled_us := each.measured_us)
        if profiled_us > max(_FAR_UNDER_RATIO * each.default_us, each.default_us + _FAR_UNDER_US)
    ]
    return [warning for _, warning in sorted(found, reverse=True)]


def _far_under(kernel: "KernelResult", profiled_us: float) -> str:
    return (
        f"{kernel.name}: the default, {kernel.default_us:,.1f} us simulated, is "
        f"{profiled_us / kernel.default_us:.1f} times under the profile's {profiled_us:,.1f} us. "
        "Either the model or one of its assumptions is wrong, or the stock kernel leaves cores "
        "idle; `tune --measure` can tell which."
    )
