"""The stages of a kernel's inner loop, and the closed forms that time many candidates at once."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Numbers


class Stage(NamedTuple):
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
    for index, (_, pipe, buffers, held_for, _, _) in enumerate(stages):
        held = cycles[index]
        pipes[pipe] = pipes[pipe] + held if pipe in pipes else held
        for later in range(index + 1, len(stages)):
            if (is_held := later - index <= held_for) is False:
                break
            more = cycles[later] + stages[later].handoff_cycles
            held = held + (more if is_held is True else more * is_held)
        limits.append(held / buffers)
    limits += pipes.values()
    return max(limits) if np.ndarray not in map(type, limits) else reduce(np.maximum, limits)


def pipelined_cycles(stages: Sequence[Stage], cycles: Sequence[Numbers], steps: Numbers) -> Numbers:
    """`steps` equal steps on one core; at least one."""
    return fill_cycles(stages, cycles) + (steps - 1) * period_cycles(stages, cycles)
