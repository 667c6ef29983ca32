"""What a kernel's search is told. Importing this loads neither Optuna nor NumPy."""

import math
import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_SEARCH_EVALUATIONS, MAX_SEARCH_TRIALS
from tilefwk.search.sampler_choice import SamplerChoice, checked_sampler, copied, sampler_name

ALGORITHMS = ("core_select", "pruning")
DEFAULT_STEP_MAX = 16
LARGEST_STEP_MAX = 1024
LARGEST_SEED = 2**63 - 1
USUAL_TRIALS = 8  # the least that `trials=None` gives a kernel


@dataclass(frozen=True)
class SearchSettings:
    algo: str = "core_select"
    step_max: int = DEFAULT_STEP_MAX  # the largest stride between tile sizes under `pruning`
    trials: int | None = None  # Optuna trials a kernel; None: more where an evaluation is dearer
    seed: int = 0
    evaluations: int | None = None  # None: the space's own `evaluation_budget`
    seconds: float = 1800.0  # the vendor's timeout; a search cut short by it is not repeatable
    refine: bool | None = None  # None: unless `trials` is 0, which leaves the vendor's PGO alone
    sampler: SamplerChoice = None  # None: ours

    def __post_init__(self) -> None:
        if self.algo not in ALGORITHMS:
            fix = suggest(str(self.algo), ALGORITHMS)
            raise InputError(f"unknown algorithm {self.algo!r}", fix, "algo")
        require_integer("step_max", self.step_max, 1, LARGEST_STEP_MAX)
        if self.trials is not None:
            require_integer("trials", self.trials, 0, MAX_SEARCH_TRIALS)
        require_integer("seed", self.seed, 0, LARGEST_SEED)
        if self.evaluations is not None:
            require_integer("evaluations", self.evaluations, 1, MAX_SEARCH_EVALUATIONS)
        require_seconds(self.seconds)
        if not isinstance(self.refine, bool | None):
            raise InputError(f"{self.refine!r} is not allowed", "give True or False", "refine")
        object.__setattr__(self, "sampler", copied(checked_sampler(self.sampler)))
        self.sampler_name  # noqa: B018  (named now, since pickling an object may change its bytes)

    @property
    def refines(self) -> bool:
        return self.trials != 0 if self.refine is None else self.refine

    @cached_property
    def sampler_name(self) -> str | None:
        """The same in every process; None for ours."""
        return None if self.sampler is None else sampler_name(self.sampler)

    def new_sampler(self) -> SamplerChoice:
        """Each search gets its own, so that no winner depends on the kernels before it."""
        return copied(self.sampler)

    def require_portable(self) -> None:
        """Raises InputError unless it can be sent to workers."""
        try:
            pickle.dumps(self.sampler)
        except (pickle.PicklingError, AttributeError) as error:
            problem = f"it cannot be sent to other processes ({error})"
            fix = "define it at the top of a module, or use one worker"
            raise InputError(problem, fix, "sampler") from None

    @property
    def record(self) -> dict[str, Any]:
        """As JSON. `refine` and `sampler` stand in it only where they change the search."""
        record = {
            "algo": self.algo,
            "step_max": self.step_max,
            "trials": self.trials,
            "seed": self.seed,
            "evaluations": self.evaluations,
            "seconds": self.seconds,
        }
        if self.refines != (self.trials != 0):
            record["refine"] = self.refines
        if self.sampler_name:
            record["sampler"] = self.sampler_name
        return record


def require_integer(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        fix = f"give a whole number from {lowest} to {highest:,}"
        raise InputError(f"{value!r} is not allowed", fix, name)


def require_seconds(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{value!r} is not allowed", "give a number above 0", "seconds")
