"""ATT, the vendor's auto-tiler, which gives vector kernels their baseline.

`solver` is the way in. `cases` lists the ways to cut a kernel, `model` joins one of them with the
vendor's `cost`, and `axes_reorder`, `high_perf` and `golden` each solve such a model.
"""

from tilefwk.kinds.vector.att.cases import Case, forced_cases, hashed_settings
from tilefwk.kinds.vector.att.figures import INSTRUCTIONS
from tilefwk.kinds.vector.att.problem import (
    RESERVED_UB_BYTES,
    Instruction,
    Solution,
    SolverProblem,
    Transfer,
)
from tilefwk.kinds.vector.att.profiling import StageTimes, take_profile
from tilefwk.kinds.vector.att.pruning import block_choices
from tilefwk.kinds.vector.att.solver import baseline_settings, core_select, solve

__all__ = [
    "INSTRUCTIONS",
    "RESERVED_UB_BYTES",
    "Case",
    "Instruction",
    "Solution",
    "SolverProblem",
    "StageTimes",
    "Transfer",
    "baseline_settings",
    "block_choices",
    "core_select",
    "forced_cases",
    "hashed_settings",
    "solve",
    "take_profile",
]
