"""An action for the user, with what it could save."""

from dataclasses import dataclass

BOUND = "bound"
RULE = "rule"  # the basis of a finding about settings, which has no saving


@dataclass(frozen=True)
class AdvisedKernel:
    name: str
    count: int
    total_us: float  # what all its launches take now
    saves_us: float | None  # its part of the action's; None where that cannot be shared out
    index: str | None  # for `explain --kernel`; None for a row that became no kernel
    hash: str | None


@dataclass(frozen=True)
class Advice:
    topic: str  # a route, or a word of docs/explaining.md
    action: str
    saves_us: float  # over the whole input, or in `step`
    share: float  # of that step, else of the wall clock, else of the sum of all times
    basis: str  # `measured` or `simulated` for a gain; `bound` for the most that could be saved
    evidence: str
    command: str | None
    kernels: tuple[AdvisedKernel, ...] = ()
    step: str = ""  # where the steps are alternatives, the one that it helps most
