"""ATT, the vendor's auto-tiler, which gives vector kernels their baseline.

`solver` is the way in. `cases` lists the ways to cut a kernel, `model` joins one of them with the
vendor's `cost`, and `axes_reorder`, `high_perf` and `golden` each solve such a model.
None of the solver is imported here, since serving a stored tiling does not need it.
"""

from tilefwk.kinds.vector.att.cases import Case, baseline_settings, forced_cases, hashed_settings
from tilefwk.kinds.vector.att.problem import (
    RESERVED_UB_BYTES,
    Instruction,
    Solution,
    SolverProblem,
    Transfer,
)
from tilefwk.kinds.vector.att.pruning import block_choices

__all__ = [
    "RESERVED_UB_BYTES",
    "Case",
    "Instruction",
    "Solution",
    "SolverProblem",
    "Transfer",
    "baseline_settings",
    "block_choices",
    "forced_cases",
    "hashed_settings",
]
