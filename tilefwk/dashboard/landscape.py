"""What ATT's two thresholds do to the default tiling of one vector kernel."""

from dataclasses import dataclass

from tilefwk.kinds.protocols import AutofuseTiled
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.tuning.thresholds import DefaultTimes

_UB_PERCENTS = (0, 2, 5, 10, 20, 30, 40, 60, 80, 100)  # tiles change most at the low end
_CORE_PERCENTS = tuple(range(0, 101, 10))


@dataclass(frozen=True)
class Landscape:
    """Simulated, with att_enable_multicore_ub_tradeoff on: without it neither threshold acts."""

    ub_thresholds: tuple[int, ...]
    corenum_thresholds: tuple[int, ...]
    time_us: list[list[float]]  # [UB threshold][core-number threshold]
    default_us: float  # under the settings that the kernel was tuned with


def threshold_landscape(op: Op, target: Target) -> Landscape | None:
    """Time a grid of thresholds. None where the default's solver does not read both."""
    own = template_for(op, target)
    if not (isinstance(own, AutofuseTiled) and own.follows_thresholds):
        return None
    times = DefaultTimes([(op, 1)], target)

    def time_us(ub_percent: int, core_percent: int) -> float:
        thresholds = {"att_ub_threshold": ub_percent, "att_corenum_threshold": core_percent}
        return times.total_us(thresholds | {"att_enable_multicore_ub_tradeoff": True})

    grid = [[time_us(ub, cores) for cores in _CORE_PERCENTS] for ub in _UB_PERCENTS]
    return Landscape(_UB_PERCENTS, _CORE_PERCENTS, grid, times.total_us({}))
