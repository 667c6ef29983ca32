"""Each kernel's place under the roofline, in units of its own peak, so that one roof fits all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilefwk.kinds.registry import kernels_of, model_for
from tilefwk.kinds.target import Target
from tilefwk.report.listing import Listed
from tilefwk.serving.plans.results import KernelResult

_UNBOUNDED = 1e12
_MOST_POINTS = 300


@dataclass(frozen=True)
class RooflinePoint:
    index: str
    name: str
    intensity: float  # its arithmetic at peak over its traffic at peak: 1 is the ridge
    efficiency: float  # the roofline's time over its own
    total_us: float
    is_measured: bool


def roofline_points(listed: Sequence[Listed], target: Target) -> Iterator[RooflinePoint]:
    """Yield the points of the kernels that take the most time, the heaviest first."""
    # A chip with endless memory rates has the arithmetic's roofline alone, and the reverse.
    only_compute = replace(
        target, chip=replace(target.chip, hbm_tbps=_UNBOUNDED, l2_tbps=_UNBOUNDED)
    )
    only_memory = replace(target, chip=replace(target.chip, clock_mhz=_UNBOUNDED))
    bounded = [each for each in listed if each.result.bound_us and each.result.time_us]
    bounded.sort(key=lambda each: -each.result.count * _time_us(each.result))
    for each in bounded[:_MOST_POINTS]:
        result = each.result
        kernels = [op.model_copy(update={"tiling": None}) for op in kernels_of(each.op, target)]
        compute_us, memory_us = (
            sum(model_for(op, limit).bound_us() for op in kernels)
            for limit in (only_compute, only_memory)
        )
        time_us = _time_us(result)
        yield RooflinePoint(
            each.index,
            result.name,
            compute_us / memory_us if memory_us else _UNBOUNDED,
            result.bound_us / time_us,
            result.count * time_us,
            bool(result.measured_us) or result.timing == "measured",
        )


def _time_us(result: KernelResult) -> float:
    return result.measured_us or result.time_us
