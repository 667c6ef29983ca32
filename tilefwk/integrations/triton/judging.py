"""Which configs compile and give the right output. Nothing here is timed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.buffers import Buffers, Changes
from tilefwk.integrations.triton.dataflow import has_output, write_only_arguments
from tilefwk.integrations.triton.failures import is_compile_failure, reason_of
from tilefwk.integrations.triton.launch import Launch
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.kinds.custom.fingerprint import fingerprint
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.tuning.device.replies import is_affirmed

_MINORITY = "most other configs agree with each other and not with it"
COMPILER = "compiler"  # as a judge: such a failure stands whatever the outputs are compared with


@dataclass(frozen=True)
class Judgement:
    judge: str  # a digest of the check, or of the config compared with; empty if it may not last
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        return (self.failure or "").startswith(WRONG_RESULT)


class _OutError(Exception):
    def __init__(self, judgement: Judgement) -> None:
        self.judgement = judgement


class NoOutputError(InputError):
    """The launch wrote nothing, as with an empty batch, so no config was shown to be right."""

    position = 0  # of the first config that is not out


def check_failure(problem: KeyedLaunch, launch: Launch, position: int) -> str | None:
    """The reason, if this config fails the user's check as it is now."""
    with kept_buffers(launch) as buffers:
        judge = Judge(problem, launch, buffers)
        return None if judge.passes_check(position) else judge.judgements[position].failure


@contextmanager
def kept_buffers(launch: Launch) -> Iterator[Buffers]:
    buffers = Buffers(launch.arguments)
    try:
        yield buffers
    finally:
        buffers.restore()


def run_with_hooks(
    tuner: Any, launch: Launch, config: Any, on_result: Callable[[], None] = lambda: None
) -> None:
    """As Triton's autotuner does. `on_result` sees the outputs before a hook restores them."""
    arguments = launch.hook_arguments(config)
    if config.pre_hook:
        config.pre_hook(arguments)
    tuner.pre_hook(arguments)
    try:
        launch.run(config)
        on_result()
    except Exception as error:
        tuner.post_hook(arguments, exception=error)
        raise
    tuner.post_hook(arguments, exception=None)


class Judge:
    """Each launch starts from the same buffers. The caller puts the original ones back."""

    def __init__(self, problem: KeyedLaunch, launch: Launch, buffers: Buffers) -> None:
        self._problem, self._launch, self._buffers = problem, launch, buffers
        self._check = problem.tuner.check
        self._has_marked = False
        self.judgements: dict[int, Judgement] = {}
        self._wrote: set[bool] = set()

    def judge_all(self, known: Mapping[int, Judgement]) -> None:
        """Launches only those of which `known` says too little. Raises if none may win."""
        everything = range(len(self._problem.configs))
        if all(each in known and known[each].failure for each in everything):
            known = {}  # the user may have mended what surrounds the kernel
        self.judgements |= {at: each for at, each in known.items() if each.judge == COMPILER}
        if self._check:
            self._by_check(known)
        else:
            self._by_agreement(known)
        reasons = {at: each.failure for at, each in self.judgements.items() if each.failure}
        if len(reasons) == len(everything):
            raise self._problem.all_out_error(reasons)
        if self._wrote == {False} and has_output(self._launch.kernel):
            problem = f"{self._problem.op.label} changed no tensor, so no config can be checked"
            error = NoOutputError(problem, "launch it on real data, or give the decorator `inputs`")
            error.position, self.judgements = min(self.judgements.keys() - reasons), {}
            raise error

    def passes_check(self, position: int) -> bool:
        """As the check is now, which no digest can tell: it may read anything."""
        self.judgements.pop(position, None)
        with suppress(_OutError):
            self._run(position)
            self.judgements[position] = Judgement(self._check_digest())
        return not self.judgements[position].failure

    def _by_check(self, known: Mapping[int, Judgement]) -> None:
        judge = self._check_digest()
        for position in self._unjudged():
            if position in known and known[position].judge == judge:
                self.judgements[position] = known[position]
            else:
                self.passes_check(position)

    def _check_digest(self) -> str:
        try:
            return fingerprint(self._check)
        except InputError:
            return self._problem.op.check

    def _by_agreement(self, known: Mapping[int, Judgement]) -> None:
        for reference in self._unjudged():
            with suppress(_OutError):
                expected = self._run(reference)
                break
        else:
            return
        judge = digest(canonical_json(self._problem.op.configs[reference]))
        standing = {at: each for at, each in known.items() if each.judge == judge}
        self.judgements |= standing | {reference: Judgement(judge)}
        camps: list[tuple[Changes, list[int]]] = []  # of those that disagree with the reference
        self._compare(self._unjudged(), reference, expected, camps)
        others = [e for at, e in self.judgements.items() if at != reference]
        voters = sum(each.is_wrong or not each.failure for each in others)
        if 2 * sum(each.is_wrong for each in others) > voters:
            earlier = [at for at, each in standing.items() if each.is_wrong and at != reference]
            self._compare(earlier, reference, expected, camps)
        for result, members in camps:
            if len(members) > max(1, voters / 2):
                raise self._outvoted(reference, members, self._buffers.difference(expected, result))

    def _compare(
        self,
        positions: list[int],
        reference: int,
        expected: Changes,
        camps: list[tuple[Changes, list[int]]],
    ) -> None:
        judge, differ = self.judgements[reference].judge, self._buffers.difference
        for position in positions:
            with suppress(_OutError):
                result = self._run(position)
                self.judgements[position] = Judgement(judge)
                if difference := differ(result, expected):
                    failure = (
                        f"{WRONG_RESULT} (beside the first config that compiles, {difference})"
                    )
                    self.judgements[position] = Judgement(judge, failure)
                    if not (same := [each for each in camps if not differ(result, each[0])]):
                        camps += (same := [(result, [])])
                    same[0][1].append(position)

    def _outvoted(self, reference: int, members: list[int], difference: str | None) -> Exception:
        """Only the majority may stand in on a miss. The next tune judges them all again."""
        found = f"{len(members)} other configs agree with each other and not with it: {difference}"
        for position, each in self.judgements.items():
            if each.is_wrong or not each.failure:
                blame = f"{WRONG_RESULT} ({found if position == reference else _MINORITY})"
                self.judgements[position] = Judgement("", None if position in members else blame)
        problem = self._problem
        return TilefwkError(
            f"{problem.op.label}: {problem.name_of(reference)} is the first that compiles, but "
            f"{found}; no winner is stored, so remove that config, or give `check` to say what is "
            "right"
        )

    def _unjudged(self) -> list[int]:
        return [each for each in range(len(self._problem.configs)) if each not in self.judgements]

    def _run(self, position: int) -> Changes:
        """Raises _OutError, and notes the reason, if it does not run or fails the check."""
        try:
            if overflow := self._problem.overflow_of(position, self._launch):
                raise _OutError(Judgement(COMPILER, overflow))
            changes, refusal = self._launch_once(position)
            if not self._has_marked:
                self._has_marked, outputs = True, write_only_arguments(self._launch.kernel)
                if self._buffers.mark_outputs(outputs, changes, only_unchanged=bool(self._check)):
                    changes, refusal = self._launch_once(position)
            if refusal:
                raise _OutError(Judgement(self._check_digest(), f"{WRONG_RESULT} ({refusal})"))
        except _OutError as out:
            self.judgements[position] = out.judgement
            raise
        self._wrote.add(bool(changes))
        return changes

    def _launch_once(self, position: int) -> tuple[Changes, str | None]:
        config, results = self._problem.configs[position], []

        def on_result() -> None:
            results.append((self._buffers.changes(), self._refusal(config)))

        self._buffers.reset()
        try:
            run_with_hooks(self._problem.tuner, self._launch, config, on_result)
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise  # no fault of this config, and a winner chosen without it would be kept
        except Exception as error:
            judge = COMPILER if is_compile_failure(error) else ""
            raise _OutError(Judgement(judge, reason_of(error))) from error
        return results[0]

    def _refusal(self, config: Any) -> str | None:
        if not self._check:
            return None
        try:
            answer = self._check(self._launch.hook_arguments(config))
        except AssertionError as error:
            return f"the check raised {reason_of(error)}"
        return None if is_affirmed(answer) else f"the check returned {answer!r:.100}"
