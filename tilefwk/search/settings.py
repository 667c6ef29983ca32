"""What a kernel's search is told. Importing this loads neither Optuna nor NumPy."""

import math
from dataclasses import dataclass

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_SEARCH_EVALUATIONS, MAX_SEARCH_TRIALS

ALGORITHMS = ("core_select", "pruning")
DEFAULT_STEP_MAX = 16
LARGEST_STEP_MAX = 1024
LARGEST_SEED = 2**63 - 1


@dataclass(frozen=True)
class SearchSettings:
    algo: str = "core_select"
    step_max: int = DEFAULT_STEP_MAX  # the largest stride between tile sizes under `pruning`
    trials: int = 8  # Optuna trials a kernel; 0 leaves the vendor's PGO alone
    seed: int = 0
    evaluations: int | None = None  # None: the space's own `evaluation_budget`
    seconds: float = 1800.0  # the vendor's timeout; a search cut short by it is not repeatable

    def __post_init__(self) -> None:
        if self.algo not in ALGORITHMS:
            fix = suggest(str(self.algo), ALGORITHMS)
            raise InputError(f"unknown algorithm {self.algo!r}", fix, "algo")
        require_integer("step_max", self.step_max, 1, LARGEST_STEP_MAX)
        require_integer("trials", self.trials, 0, MAX_SEARCH_TRIALS)
        require_integer("seed", self.seed, 0, LARGEST_SEED)
        if self.evaluations is not None:
            require_integer("evaluations", self.evaluations, 1, MAX_SEARCH_EVALUATIONS)
        require_seconds(self.seconds)


def require_integer(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        fix = f"give a whole number from {lowest} to {highest:,}"
        raise InputError(f"{value!r} is not allowed", fix, name)


def require_seconds(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{value!r} is not allowed", "give a number above 0", "seconds")
