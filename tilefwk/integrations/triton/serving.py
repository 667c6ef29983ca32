"""Which config a key is launched with, under each mode of TILEFWK_AUTOTUNE."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tilefwk.base.errors import InputError, MissError, suggest
from tilefwk.integrations.triton.backend import is_capturing
from tilefwk.integrations.triton.failures import is_compile_failure, reason_of
from tilefwk.integrations.triton.launch import TritonLaunch
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import KernelPlan

if TYPE_CHECKING:
    from tilefwk.integrations.triton.tuning import Tuned

TUNE, LOOKUP, STRICT = MODES = "tune", "lookup", "strict"
_EAGER_LAUNCHES = 16  # of a key in doubt; after them, only every doubling of their count is tried

log = logging.getLogger(__name__)


def read_mode() -> str:
    mode = os.environ.get("TILEFWK_AUTOTUNE", "").strip().lower() or TUNE
    if mode not in MODES:
        raise InputError(f"unknown mode {mode[:60]!r}", suggest(mode, MODES), "TILEFWK_AUTOTUNE")
    return mode


class ConfigChoice:
    """The config of one key, and what a launch gets from it."""

    def __init__(self, problem: KeyedLaunch, launch: TritonLaunch) -> None:
        self._problem, self._op, self._chip = problem, problem.op, problem.target.chip
        self.label = problem.op.label
        self._keywords = [launch.keywords(config) for config in problem.configs]
        self._look_up: Callable[[], Plan] | None = None
        self._plan: Plan | None = None
        self._winner: int | None = None
        self._has_stand_in = False
        self._uncompiled: dict[int, str] = {}  # a failure takes the compiler a second each time
        self._launches_in_doubt = 0
        self.is_settled = False  # then `update` is not needed any more
        self._take(0)

    def update(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_new: bool) -> "Tuned | None":
        """Runs before a launch. In a server it counts that, queues a miss and finds new winners.

        `is_new` says that this is the first launch under Triton's own key.
        """
        mode = LOOKUP if self._winner is not None else read_mode()
        if mode == TUNE or len(self._keywords) == 1:
            with self._problem.tuner.lock:
                launch = TritonLaunch(self._problem.tuner.fn, args, kwargs)
                return None if self.is_settled else self._settle(launch, mode, is_new)
        if self._look_up is None and self._problem.cache:
            self._look_up = partial(self._problem.cache.lookup, self._op, self._chip)
        if self._look_up and (plan := self._look_up()) is not self._plan:
            self._follow(plan)
        if self._winner is None:
            self._miss(TritonLaunch(self._problem.tuner.fn, args, kwargs), mode)
        return None

    def launch_another(self, error: Exception, launch: TritonLaunch) -> Any:
        """Follows a failed launch with the safest other config that compiles, which then stays."""
        if not is_compile_failure(error) or len(self._problem.configs) == 1:
            raise error
        failed, problem = self._position, self._problem
        reasons, tried = self._wrong_configs() | {failed: reason_of(error)}, [failed]
        while (position := self._safest_not_out(reasons, launch)) is not None:
            try:
                result = launch.serve(problem.configs[position])
            except Exception as another:
                if not is_compile_failure(another):
                    raise
                reasons[position] = reason_of(another)
                tried.append(position)
                continue
            names = problem.name_of(failed), reasons[failed], problem.name_of(position)
            log.warning("%s: %s is out (%s), so %s is served", self._op.label, *names)
            self._uncompiled |= {at: reasons[at] for at in tried}
            self._take(position)
            return result
        raise problem.all_out_error(reasons) from error

    def _take(self, position: int) -> None:
        self._position, self.config = position, self._problem.configs[position]
        self.keywords = self._keywords[position]

    def _settle(self, launch: TritonLaunch, mode: str, is_new: bool) -> "Tuned | None":
        """Takes the stored winner, or tunes. A capture or a doubt leaves the key open."""
        problem, has_check = self._problem, mode == TUNE and self._problem.tuner.check
        if len(problem.configs) == 1 and not has_check:  # there is nothing to choose or to store
            self.is_settled = True
            return None
        if self._launches_in_doubt and (is_capturing() or not self._is_worth_trying(launch)):
            return None
        if (position := self._stored_winner()) is not None:
            self._take(position)
            self.is_settled = not has_check
        elif is_capturing():
            self._take_stand_in(launch)
        if self.is_settled or is_capturing():
            return None
        # These need torch, and take longer to import than all that a hit needs.
        from tilefwk.integrations.triton.tuning import tune

        started = time.monotonic()
        tuned = tune(problem, launch, is_new and len(problem.tuner.configs) > 1)
        self._launches_in_doubt = self._launches_in_doubt or 1
        if tuned.position is None:
            self._take_stand_in(launch)
        else:
            self._take(tuned.position)
        self.is_settled, tuned.seconds = not tuned.doubt, time.monotonic() - started
        return tuned

    def _stored_winner(self) -> int | None:
        if len(self._problem.configs) == 1:
            return 0
        plan = self._problem.stored_plan()
        return self._problem.position_of(plan.tiling) if plan else None

    def _is_worth_trying(self, launch: TritonLaunch) -> bool:
        from tilefwk.integrations.triton.judging import doubt_about_inputs

        count = self._launches_in_doubt = self._launches_in_doubt + 1
        is_due = count <= _EAGER_LAUNCHES or count.bit_count() == 1
        return is_due and not doubt_about_inputs(self._problem, launch)

    def _follow(self, plan: Plan) -> None:
        self._plan, self._has_stand_in, winner = plan, False, None
        if isinstance(plan, KernelPlan) and plan.entry:
            winner = self._problem.position_of(plan.tiling)
            if winner != self._winner:
                self._take(winner)
        self._winner = winner

    def _miss(self, launch: TritonLaunch, mode: str) -> None:
        if not self._op.arguments:  # the queue reads them later, from its own thread
            from tilefwk.integrations.triton.recorded import record_of

            self._op.arguments.update(record_of(launch, self._problem.configs))
        if mode == STRICT:
            raise MissError(
                f"{self._op.label} was never tuned for {self._chip.name}; run it once with "
                "TILEFWK_AUTOTUNE=tune, or let a `misses` schedule tune it"
            )
        self._take_stand_in(launch)

    def _take_stand_in(self, launch: TritonLaunch) -> None:
        if not self._has_stand_in:
            wrong = self._wrong_configs()
            position = self._safest_not_out(reasons := wrong | self._uncompiled, launch)
            if position is None:
                raise self._problem.all_out_error(reasons)
            self._take(position)
            self._has_stand_in = True

    def _wrong_configs(self) -> dict[int, str]:
        """Returns the reasons of those that a tune has found wrong. A launch shows the rest."""
        opened, configs = self._problem.cache, self._op.configs
        runs = opened.wrong_runs(self._op, self._chip) if opened else []
        return {configs.index(e.tiling): str(e.failure) for e in runs if e.tiling in configs}

    def _safest_not_out(self, reasons: dict[int, str], launch: TritonLaunch) -> int | None:
        for position in launch.safest_first(self._problem.configs):
            if position not in reasons:
                if not (overflow := self._problem.overflow_of(position, launch)):
                    return position
                reasons[position] = overflow
        return None
