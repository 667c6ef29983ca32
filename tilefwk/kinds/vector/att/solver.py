"""Solve each tiling case of a kernel, and choose among cases and schedule results."""

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import groupby

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.autofuse.profiling import timed
from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.vector.att import tiling_cache
from tilefwk.kinds.vector.att.axes_reorder import TradeOff, axes_reorder, balanced, choose_tiles
from tilefwk.kinds.vector.att.cases import Case, all_cases, baseline_settings, forced_cases
from tilefwk.kinds.vector.att.cost import CaseCost, TileCost
from tilefwk.kinds.vector.att.golden import golden
from tilefwk.kinds.vector.att.high_perf import high_perf
from tilefwk.kinds.vector.att.model import CaseModel, Point
from tilefwk.kinds.vector.att.problem import Instruction, Solution, SolverProblem, Transfer
from tilefwk.kinds.vector.buffers import UbUse

CORE_SELECT_SHARES = ((0.2, 0.4), (0.1, 0.4), (0.0, 1.0), (0.05, 1.0), (0.1, 0.8))
"""The vendor's pairs of a share of the UB and a share of the cores."""

_EMPTY = Solution(1, 1, 1, 1, tiling_case=0, r_variant=False, schedule_result=0, cycles=0.0)


def solve(
    problem: SolverProblem, chip: Chip, config: AutoFuseConfig, op_name: str = ""
) -> Solution:
    """The vendor's tiling. InputError if no tile fits the UB, or the op lacks a forced case."""
    with timed("tiling", config):
        cases = forced_cases(problem, config, op_name)
        if not config.autofuse_enable_tiling_cache:
            return _solve(problem, chip, config, cases)
        key = (problem, chip, cases, *baseline_settings(config).items())
        return tiling_cache.cached(op_name, key, lambda: _solve(problem, chip, config, cases))


def core_select(
    problem: SolverProblem,
    chip: Chip,
    config: AutoFuseConfig,
    core_limits: Iterable[int],
    op_name: str = "",
) -> list[Solution]:
    """The distinct AxesReorder tilings for five pairs of thresholds, each limit and each case.

    PGO times them all, so they are not priced: their `cycles` is NaN.
    """
    cases = forced_cases(problem, config, op_name)
    if problem.is_empty:
        return [_EMPTY]
    limits = sorted({min(max(int(limit), 1), chip.vector_cores) for limit in core_limits})
    solutions: dict[object, Solution] = {}
    with timed("core_select", config):
        for model in _feasible_models(problem, chip, cases):
            long_transfers = model.v2 and not config.att_enable_multicore_ub_tradeoff
            trade_offs = [TradeOff(*shares, long_transfers) for shares in CORE_SELECT_SHARES]
            # Limits that give a core as many tiles finish alike.
            chosen = dict.fromkeys(choose_tiles(model, limits, trade_offs))
            counts = {tile: model.tile_count(tile) for tile in {tile for tile, _ in chosen}}
            alike = dict.fromkeys((tile, ceil_div(counts[tile], n)) for tile, n in chosen)
            for tile, per_core in alike:
                final = balanced(model, tile, per_core) if config.att_accuracy_level else tile
                if (key := (model.case.spreads, final, per_core)) not in solutions:
                    blocks = ceil_div(model.tile_count(final), per_core)
                    solutions[key] = _solution(model, Point(math.nan, final, per_core, blocks))
    return list(solutions.values())


def _solve(
    problem: SolverProblem, chip: Chip, config: AutoFuseConfig, cases: tuple[Case, ...]
) -> Solution:
    if problem.is_empty:
        return _EMPTY
    models = _feasible_models(problem, chip, cases)
    if config.att_enable_small_shape_strategy:
        with timed("small shape", config):
            if solution := _as_one_tile(models, config):
                return solution
    solved = [(model, _solve_case(model, config)) for model in models]
    if config.autofuse_att_algorithm != "Golden":
        by_result = groupby(solved, key=lambda pair: pair[0].case.schedule_result)
        solved = [reduce(_preferred, pairs) for _, pairs in by_result]
    return min((_solution(*pair) for pair in solved), key=lambda solution: solution.cycles)


def _solve_case(model: CaseModel, config: AutoFuseConfig) -> Point:
    algorithm = config.autofuse_att_algorithm
    with timed(algorithm, config):
        if algorithm == "HighPerf":
            return high_perf(model, config.max_iter_num)
        return golden(model) if algorithm == "Golden" else axes_reorder(model, config)


def _preferred(
    best: tuple[CaseModel, Point], other: tuple[CaseModel, Point]
) -> tuple[CaseModel, Point]:
    """Between cases of about the same cost, the vendor avoids a nearly empty UB."""
    model = best[0]
    close_cycles, low_ub_share = (2000, 0.05) if model.v2 else (5000, 0.19)
    best_ub, other_ub = model.ub_bytes(best[1].tile), model.ub_bytes(other[1].tile)
    close = abs(best[1].cycles - other[1].cycles) <= close_cycles
    if close and best_ub != other_ub and min(best_ub, other_ub) < low_ub_share * model.ub_limit:
        return other if other_ub > best_ub else best
    return other if other[1].cycles < best[1].cycles else best


def _as_one_tile(models: list[CaseModel], config: AutoFuseConfig) -> Solution | None:
    share = config.att_ub_threshold / 100 if config.att_enable_multicore_ub_tradeoff else 1
    for model in models:
        whole = model.problem.rows, model.problem.cols
        one_tile = model.problem.batch == 1 and model.case.admits(*whole)
        if one_tile and model.ub_bytes(whole) <= share * model.ub_limit:
            return _solution(model, model.smooth_point(whole, 1))
    return None


@lru_cache(maxsize=4096)  # a workload's kernels, each solved under many thresholds
def _feasible_models(
    problem: SolverProblem, chip: Chip, cases: tuple[Case, ...]
) -> list[CaseModel]:
    models = [CaseModel(problem, case, chip) for case in cases]
    if feasible := [model for model in models if model.feasible]:
        return feasible
    needed = min(model.ub_bytes(model.smallest) for model in models)
    forced = len(cases) < len(all_cases(problem))
    raise InputError(
        f"the smallest tile needs {needed:,} bytes of UB, and {models[0].ub_limit:,} are free",
        "force another tiling case, or none" if forced else "split the op into smaller ones",
    )


def _solution(model: CaseModel, point: Point) -> Solution:
    case = model.case
    is_merged = case.spreads and not math.isnan(point.cycles)
    cycles = point.cycles + (_merge_cycles(model, point) if is_merged else 0.0)
    return Solution(
        *point.tile,
        point.tiles_per_core,
        point.block_dim,
        case.number,
        case.r_variant,
        case.schedule_result,
        float(cycles),
    )


def _merge_cycles(model: CaseModel, point: Point) -> float:
    """The second group of a spread reduction: the same cores add up the partial results."""
    problem = model.problem
    on_rows = problem.reduced_axis == "rows"
    pieces = ceil_div(problem.rows if on_rows else problem.cols, point.tile[not on_rows])
    partials = ceil_div(pieces, point.tiles_per_core)
    per_core = ceil_div(problem.reduced_elements, point.block_dim)
    blocks = ceil_div(problem.reduced_elements, per_core)
    return float(_merge_cost(partials, per_core, model.v2).cycles(1, blocks))


@lru_cache(maxsize=4096)
def _merge_cost(partials: int, outputs: int, v2: bool) -> TileCost:
    merge = SolverProblem(
        partials,
        outputs,
        loads=(Transfer("fp32"),),
        stores=(Transfer("fp32", spans_rows=False),),
        instructions=(Instruction("ReduceSum", "fp32"),),
        ub_use=UbUse((), 0),
        reduced_axis="rows",
    )
    return CaseCost(merge, all_cases(merge)[0], v2).of_tile(partials, outputs, ceilings=True)
