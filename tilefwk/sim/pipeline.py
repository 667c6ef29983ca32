"""The stages of a kernel's inner loop, and the closed forms that time many candidates at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilefwk.base.arithmetic import Numbers


@dataclass(frozen=True)
class Stage:
    """One stage of a step. A pipe runs its stages in order; different pipes overlap.

    A stage starts once its pipe is free, the stage before it has finished this step, and it has
    a free slot: step i waits until step i - `buffers` has left the stage `held_for` places on.
    """

    name: str
    pipe: str
    buffers: Numbers = 2
    held_for: Numbers = 1
    lag: int = 0  # steps by which the pipe's program issues it late (software pipelining)
    handoff_cycles: float = 0.0  # the wait after the stage before it, as between two cores


def fill_cycles(stages: Sequence[Stage], cycles: Sequence[Numbers]) -> Numbers:
    """One step alone, from the start of its first stage to the end of its last."""
    return sum(cycles) + sum(stage.handoff_cycles for stage in stages[1:])


def period_cycles(stages: Sequence[Stage], cycles: Sequence[Numbers]) -> Numbers:
    """The steady-state cycles per step: the busiest pipe, or the slowest round trip of a slot."""
    pipes: dict[str, Numbers] = {}
    limits = []
    for index, stage in enumerate(stages):
        pipes[stage.pipe] = pipes.get(stage.pipe, 0) + cycles[index]
        held = cycles[index]
        for later in range(index + 1, len(stages)):
            if (is_held := later - index <= stage.held_for) is False:
                break
            held = held + (cycles[later] + stages[later].handoff_cycles) * is_held
        limits.append(held / stage.buffers)
    limits += pipes.values()
    return max(limits) if np.ndarray not in map(type, limits) else reduce(np.maximum, limits)


def pipelined_cycles(stages: Sequence[Stage], cycles: Sequence[Numbers], steps: Numbers) -> Numbers:
    """`steps` equal steps on one core; at least one."""
    return fill_cycles(stages, cycles) + (steps - 1) * period_cycles(stages, cycles)
