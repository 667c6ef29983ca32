"""ATT, the vendor's auto-tiler, which gives vector kernels their baseline.

solve(problem, chip, config, op_name="") -> Solution
    The vendor's tiling. InputError if no tile fits the UB, or the op lacks a forced case.
core_select(problem, chip, config, core_limits, op_name="") -> list[Solution]
    The distinct tilings under five pairs of thresholds, each core limit and each case.
block_choices(tile_counts, core_count) -> (index, tiles_per_core, block_dim)
    Pruning's five-per-key rule, as three arrays; `index` points into `tile_counts`.
forced_cases(problem, config, op_name="") -> tuple[Case, ...]
    The cases that the forcing flags leave; `case.admits(tile_rows, tile_cols)` takes arrays.
hashed_settings(config, op_name), baseline_settings(config) -> dict
    For the methods of `Op` with the same names.
"""

from tilefwk.ops.vector.att.problem import (
    RESERVED_UB_BYTES,
    Instruction,
    Problem,
    Solution,
    Transfer,
)

__all__ = ["RESERVED_UB_BYTES", "Instruction", "Problem", "Solution", "Transfer"]
