"""What ATT's two thresholds do to the default tiling of one vector kernel."""

from dataclasses import dataclass, replace

from tilefwk.kinds.protocols import AutofuseTiled
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import model_for, template_for
from tilefwk.kinds.target import Target
from tilefwk.space import Tiling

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
    """None where the default is not from the solver that reads both thresholds."""
    own = template_for(op, target)
    if not (isinstance(own, AutofuseTiled) and own.follows_thresholds):
        return None
    times_us: dict[Tiling, float] = {}

    def time_us(ub_percent: int, core_percent: int) -> float:
        config = replace(
            target.config,
            att_enable_multicore_ub_tradeoff=True,
            att_ub_threshold=ub_percent,
            att_corenum_threshold=core_percent,
        )
        template = model_for(op, replace(target, config=config))
        tiling = template.default_tiling()
        if tiling not in times_us:
            times_us[tiling] = template.simulate(template.launch(tiling)).time_us
        return times_us[tiling]

    grid = [[time_us(ub, cores) for cores in _CORE_PERCENTS] for ub in _UB_PERCENTS]
    default_us = own.simulate(own.launch(own.default_tiling())).time_us
    return Landscape(_UB_PERCENTS, _CORE_PERCENTS, grid, default_us)
