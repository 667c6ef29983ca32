"""The schedule results and tiling cases of a kernel, and the flags that choose among them.

Result 0 keeps a reduced axis on one core. Result 1 spreads it over cores and has a second group,
with the single case 0, that merges the partial results.
"""

from typing import Literal, NamedTuple, TypeAlias

from tilefwk.autofuse import AutoFuseConfig, ForcedCase, parse_forced_cases
from tilefwk.base.arithmetic import Numbers
from tilefwk.base.errors import InputError
from tilefwk.kinds.vector.att.problem import SPREAD_RESULT, Axis, SolverProblem

Cut: TypeAlias = Axis | Literal["both"]
"""A tile variable: the axis that it cuts, or both with one size."""


class Case(NamedTuple):
    schedule_result: int
    number: int
    cuts: tuple[Cut, ...]  # in the order in which they are solved
    fixed_rows: int | None = None  # the tile size on an axis that is not cut
    fixed_cols: int | None = None
    r_variant: bool = False

    @property
    def spreads(self) -> bool:
        return self.schedule_result == SPREAD_RESULT

    @property
    def name(self) -> str:
        return str(ForcedCase(None, self.number, self.r_variant))

    def admits(self, tile_rows: Numbers, tile_cols: Numbers) -> Numbers:
        """Whether tiles of these sizes belong to this case."""
        rows = tile_rows >= 1 if self.fixed_rows is None else tile_rows == self.fixed_rows
        cols = tile_cols >= 1 if self.fixed_cols is None else tile_cols == self.fixed_cols
        return rows & cols


def all_cases(problem: SolverProblem) -> tuple[Case, ...]:
    if problem.reduced_axis:
        return _reduction_cases(problem, problem.reduced_axis)
    by_rows = Case(0, 0, ("rows",), fixed_cols=problem.cols)
    by_cols = Case(0, 0, ("cols",), fixed_rows=1)
    if problem.rows == 1:
        return (by_cols,)
    if problem.cols == 1:
        return (by_rows,)
    if problem.transposed:
        return (Case(0, 0, ("both",)),)
    return by_rows, Case(0, 1, ("cols",), fixed_rows=1)


def _reduction_cases(problem: SolverProblem, reduced: Axis) -> tuple[Case, ...]:
    kept: Axis = "rows" if reduced == "cols" else "cols"
    if problem.stays_whole:
        sizes = (None, problem.cols) if reduced == "cols" else (problem.rows, None)
        return (Case(0, 0, (kept,), *sizes),)
    on_one_core = Case(0, 0, (reduced, kept))
    if not problem.may_spread:
        return (on_one_core,)
    spread = Case(SPREAD_RESULT, 0, (reduced, kept))
    return on_one_core, spread, Case(SPREAD_RESULT, 0, (kept, reduced), r_variant=True)


def hashed_settings(config: AutoFuseConfig, op_name: str) -> dict[str, int | str]:
    """The forcing flags in effect for this op: they change which tilings it may have."""
    if config.force_template_op_name not in ("", op_name):
        return {}
    settings: dict[str, int | str] = {}
    if config.force_schedule_result >= 0:
        settings["force_schedule_result"] = config.force_schedule_result
    if forced := parse_forced_cases(config.force_tiling_case):
        settings["force_tiling_case"] = ",".join(map(str, forced))
    return settings


def baseline_settings(config: AutoFuseConfig) -> dict[str, int | str]:
    """The settings that change which tiling the solver picks. Those without effect are left out."""
    keys = ["autofuse_att_algorithm", "att_enable_small_shape_strategy"]
    reorders = config.autofuse_att_algorithm == "AxesReorder"
    if reorders:
        keys.append("att_accuracy_level")
    if config.autofuse_att_algorithm == "HighPerf":
        keys.append("max_iter_num")
    if config.att_enable_multicore_ub_tradeoff:
        if reorders:
            keys += ["att_ub_threshold", "att_corenum_threshold"]
        elif config.att_enable_small_shape_strategy:
            keys.append("att_ub_threshold")
    return {key: getattr(config, key) for key in keys}


def forced_cases(
    problem: SolverProblem, config: AutoFuseConfig, op_name: str = ""
) -> tuple[Case, ...]:
    """The cases that the forcing flags leave to this op."""
    cases = all_cases(problem)
    if not hashed_settings(config, op_name):
        return cases
    if (result := config.force_schedule_result) >= 0:
        results = sorted({case.schedule_result for case in cases})
        if result not in results:
            raise _lacks(f"schedule result {result}", [*map(str, results)], "force_schedule_result")
        cases = tuple(case for case in cases if case.schedule_result == result)
    for forced in parse_forced_cases(config.force_tiling_case):
        cases = _keep(cases, forced)
    return cases


def _keep(cases: tuple[Case, ...], forced: ForcedCase) -> tuple[Case, ...]:
    can_merge = any(case.spreads for case in cases)
    if forced.group in (None, 0):
        numbered = [case for case in cases if case.number == forced.case]
        with_variant = {case.schedule_result for case in numbered if case.r_variant}
        if numbered:
            return tuple(
                case
                for case in numbered
                if case.r_variant == (forced.r_variant and case.schedule_result in with_variant)
            )
    elif can_merge and (forced.group, forced.case) == (1, 0):
        return cases
    prefix = "" if forced.group is None else "g0_"
    names = sorted({prefix + case.name for case in cases})
    if prefix and can_merge:
        names.append("g1_0")
    raise _lacks(f"tiling case {forced}", names, "force_tiling_case")


def _lacks(wanted: str, choices: list[str], key: str) -> InputError:
    fix = f"it has {', '.join(choices)}; force_template_op_name limits forcing to one op"
    return InputError(f"this op has no {wanted}", fix, key)
