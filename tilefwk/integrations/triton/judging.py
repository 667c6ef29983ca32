"""Which configs compile and give the right output, and whether a launch can show that at all."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import torch

from tilefwk.base.errors import InputError
from tilefwk.cache.fingerprint import fingerprint
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import exact_launches
from tilefwk.integrations.triton.buffers import Copies, Result, only_bits, tensors_in
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.failures import is_compile_failure, reason_of
from tilefwk.integrations.triton.launch import TritonLaunch
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.integrations.triton.source import constexpr_names, default_values
from tilefwk.kinds.triton import RULES
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.tuning.device.replies import is_affirmed

COMPILER = "compiler"  # as a judge: such a failure stands whatever the outputs are compared with
OUT_OF_MEMORY = (MemoryError, torch.cuda.OutOfMemoryError)
_LEAST_DISTANCE = 8  # in elements, between two allocations; a -1 that marks padding is less


@dataclass(frozen=True)
class Judgement:
    judge: str  # a digest of the check, or of the config compared with; empty if it may not last
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        return (self.failure or "").startswith(WRONG_RESULT)


@dataclass
class Findings:
    judgements: dict[int, Judgement] = field(default_factory=dict)  # by position
    doubt: str = ""  # why the launch could not have told the configs apart
    disagreement: str = ""  # between configs, which only a check can settle

    @property
    def right(self) -> list[int]:
        return sorted(at for at, each in self.judgements.items() if not each.failure)


@dataclass
class _Camp:
    """Configs whose results agree."""

    result: Result
    members: list[int]


def private_copies(tuner: Any, launch: TritonLaunch, randomised: tuple[str, ...] = ()) -> Copies:
    """Copies nothing for a kernel that would miss the copies. Its hooks guard the originals."""
    if leaves_its_tensors(launch):
        return Copies(launch.arguments, ())
    written = {*dataflow_of(launch.kernel).written, *tuner.reset_to_zero, *tuner.restore_value}
    return Copies(launch.arguments, written, randomised)


def run_with_hooks(
    tuner: Any, launch: TritonLaunch, config: Any, on_result: Callable[[Any], None] = lambda _: None
) -> None:
    """Launches as Triton's tuner does. `on_result` sees the outputs before a hook restores them."""
    arguments = launch.hook_arguments(config)
    if config.pre_hook:
        config.pre_hook(arguments)
    tuner.pre_hook(arguments)
    try:
        with exact_launches()():
            compiled = launch.run(config)
        on_result(compiled)
    except Exception as error:
        tuner.post_hook(arguments, exception=error)
        raise
    tuner.post_hook(arguments, exception=None)


def leaves_its_tensors(launch: TritonLaunch) -> bool:
    """Tells whether the kernel goes by addresses, or by a distance from a tensor that it writes."""
    flow, arguments = dataflow_of(launch.kernel), default_values(launch.kernel) | launch.arguments
    tensors = {name: found for name, each in arguments.items() if (found := [*tensors_in(each)])}
    # A store through None stands in a branch that is not taken.
    seen = {name for name, each in arguments.items() if each is None or name in tensors}
    if any(map(seen.isdisjoint, flow.stores)) or flow.widened & flow.written & tensors.keys():
        return True
    every = [each for found in tensors.values() for each in found]
    sizes = {size for each in every for size in (*each.shape, *each.stride(), each.numel())}
    for pointer, indices in flow.addresses:
        bases = [each for name in pointer & flow.written for each in tensors.get(name, ())]
        terms = pointer - flow.divisors - set(constexpr_names(launch.kernel))
        moves = {each for name in terms if type(each := arguments.get(name)) is int}
        for table in (each for name in indices if bases for each in tensors.get(name, ())):
            if table.dtype == torch.int64 and table.numel() and not table.is_meta:
                moves |= {int(table.amin()), int(table.amax())}
        if any(bases and all(_is_outside(each, move) for each in bases) for move in moves - sizes):
            return True
    return False


def _is_outside(tensor: Any, elements: int) -> bool:
    end = tensor.untyped_storage().nbytes() // tensor.element_size()
    return bool(end) and not -_LEAST_DISTANCE < tensor.storage_offset() + elements < end


def doubt_about_inputs(problem: KeyedLaunch, launch: TritonLaunch) -> str:
    """Says why the inputs cannot tell configs apart, as in a warm-up. It launches nothing."""
    if not (inputs := _inputs(launch)):
        return ""
    zeros = {name for name, tensor in inputs if only_bits(tensor) == 0}
    # An accumulator, or a bias beside larger data, may well be zero in a real launch.
    accumulators = zeros & dataflow_of(launch.kernel).written
    data = [each for each in inputs if each[0] not in accumulators] or inputs
    largest, _ = max(data, key=lambda each: (each[1].numel(), each[0] not in zeros))
    if largest in zeros:
        return f"{largest} is empty or holds only zeros"
    # Lengths that are loaded from a tensor decide how much of a row a block has to span.
    covers = {each for config in problem.configs for each in launch.covers(config).items()}
    unbounded = [name for name, (_, width) in covers if width == math.inf]
    has_lengths = len(unbounded) > len(set(unbounded))
    for name, tensor in data:
        # A check may know the caller's values, so no random ones can take the place of zeros.
        is_checked_data = problem.tuner.check and tensor.dim() > 1
        if name in zeros and (is_checked_data if tensor.is_floating_point() else has_lengths):
            return f"{name} holds only zeros"
    return ""


def _inputs(launch: TritonLaunch) -> list[tuple[str, Any]]:
    read = dataflow_of(launch.kernel).read
    named = ((name, value) for name, value in launch.arguments.items() if name in read)
    return [(name, each) for name, value in named for each in tensors_in(value) if not each.is_meta]


class Judge:
    """Launches each config once, on private copies that always start from the same values."""

    def __init__(self, problem: KeyedLaunch, launch: TritonLaunch) -> None:
        self._problem, self._given, self._check = problem, launch, problem.tuner.check
        self._flow, self._inputs = dataflow_of(launch.kernel), _inputs(launch)
        self._programs: dict[str, int] = {}  # the first config that gave each
        self._has_marked = False
        self._has_values: bool | None = None  # until a config has run
        self.findings = Findings()

    def judge_all(self, known: Mapping[int, Judgement]) -> Findings:
        """Judges all but those that are `known` to be out."""
        problem, findings = self._problem, self.findings
        judges = {COMPILER, *map(self._name_of_judge, range(len(problem.configs)))}
        out = {at: each for at, each in known.items() if each.failure and each.judge in judges}
        if len(out) < len(problem.configs):  # else the user may have mended what surrounds it
            findings.judgements |= out
        order = self._given.safest_first(problem.configs)
        self._start_from_copies()
        camps = self._camps([each for each in order if each not in findings.judgements])
        if self._has_values is None:
            return findings
        if not self._flow.stores or leaves_its_tensors(self._given):
            self._has_values = True  # nothing could ever show more
        findings.doubt = doubt_about_inputs(problem, self._given)
        if not (findings.doubt or self._has_values):
            findings.doubt = "it wrote nothing but zeros" if self._inputs else "it wrote nothing"
        self._keep_safest(camps)
        if (
            camps
            and findings.right[1:]
            and not findings.doubt
            and (uniform := self._uniform_inputs())
        ):
            # Equal values hide many faults, such as a maximum over half a row.
            self._start_from_copies(uniform)
            self._keep_safest(self._camps([each for each in order if each in findings.right]))
        return findings

    def check_failure(self, position: int) -> str | None:
        """Runs the user's check as it is now, which no digest can tell: it may read anything."""
        self._start_from_copies()
        self._run(position)
        return self.findings.judgements[position].failure

    def _start_from_copies(self, randomised: tuple[str, ...] = ()) -> None:
        self._copies = private_copies(self._problem.tuner, self._given, randomised)
        self._launch = self._given.with_arguments(self._copies.arguments)
        self._has_marked = False
        if not self._check:  # which may rely on what the caller has put there
            self._mark()

    def _mark(self) -> None:
        self._copies.mark(self._flow.written - self._flow.read)
        self._has_marked = True

    def _uniform_inputs(self) -> tuple[str, ...]:
        floats = (each for each in self._inputs if each[1].is_floating_point())
        return tuple(
            name for name, each in floats if each.numel() > 1 and only_bits(each) is not None
        )

    def _name_of_judge(self, reference: int) -> str:
        if not self._check:
            return digest(canonical_json([RULES, self._problem.op.configs[reference]]))
        with suppress(InputError):
            return fingerprint(self._check)
        return self._problem.op.check

    def _camps(self, positions: list[int]) -> list[_Camp]:
        """Sorts the configs that run by their results. Under a check there is nothing to sort."""
        camps: list[_Camp] = []
        for position in positions:
            if (result := self._run(position)) is not None and not self._check:
                if camp := next((c for c in camps if not self._difference(result, c.result)), None):
                    camp.members.append(position)
                else:
                    camps.append(_Camp(result, [position]))
        return camps

    def _difference(self, ours: Result, theirs: Result) -> str | None:
        may_round = any(tensor.is_floating_point() for _, tensor in self._inputs)
        return self._copies.difference(ours, theirs, may_round)

    def _keep_safest(self, camps: list[_Camp]) -> None:
        """Keeps the camp that writes most; else spans most, has a majority, or came first."""
        if not camps:
            return
        problem, launch, findings = self._problem, self._given, self.findings
        reach = {at: launch.reach(problem.configs[at]) for camp in camps for at in camp.members}

        def votes(positions: Any) -> int:  # one for each set of arguments, whatever the options
            return len({launch.effect(problem.configs[each], "") for each in positions})

        def risk(camp: _Camp) -> tuple[bool, float, bool]:
            omits = any(self._copies.omits(camp.result, other.result) for other in camps)
            return omits, -reach[camp.members[0]], 2 * votes(camp.members) <= votes(reach)

        safest = min(camps, key=risk)
        reference = safest.members[0]
        judge, name = self._name_of_judge(reference), problem.name_of(reference)
        for camp in camps:
            difference = self._difference(camp.result, safest.result)
            for position in camp.members:
                # A short block may agree by luck, as where a row ends in zeros.
                short = None if self._shortfall(reference) else self._shortfall(position)
                findings.judgements[position] = Judgement(judge)
                if fault := short or (difference and f"beside {name}, {difference}"):
                    unless = "" if short else ", unless the output depends on the config"
                    failure = f"{WRONG_RESULT}{unless} ({fault})"
                    findings.judgements[position] = Judgement(judge, failure)
                    findings.disagreement = f"{problem.name_of(position)} is out: {fault}"

    def _shortfall(self, position: int) -> str | None:
        for name, (size, width) in self._given.covers(self._problem.configs[position]).items():
            if size < width < math.inf:
                return f"{name} spans {size} of a row of {width}"
        return None

    def _run(self, position: int) -> Result | None:
        """Notes a judgement, and returns None if the config does not run or fails the check."""
        problem, judgements = self._problem, self.findings.judgements
        if self._is_repeated(position, problem.program_of(position, self._given)):
            return None
        if overflow := problem.overflow_of(position, self._given):
            judgements[position] = Judgement(COMPILER, overflow)
            return None
        try:
            binary, result, refusal = self._launch_once(position)
            if not (self._has_marked or self._copies.has_written(result)):
                self._mark()  # the outputs held this very result, on which any config would pass
                binary, result, refusal = self._launch_once(position)
            self._has_marked = True
        except OUT_OF_MEMORY:
            raise  # no fault of this config, and a winner chosen without it would be kept
        except Exception as error:  # noqa: BLE001 (it is the config's reason)
            judgements[position] = Judgement(COMPILER * is_compile_failure(error), reason_of(error))
            return None
        if binary and self._is_repeated(
            position, self._given.effect(problem.configs[position], binary)
        ):
            return None
        failure = refusal and f"{WRONG_RESULT} ({refusal})"
        judgements[position] = Judgement(self._name_of_judge(position), failure)
        has_values = self._copies.has_values if self._inputs else self._copies.has_written
        self._has_values = self._has_values or has_values(result)
        return None if failure else result

    def _is_repeated(self, position: int, program: str) -> bool:
        if (first := self._programs.setdefault(program, position)) != position:
            reason = f"it is the same program as {self._problem.name_of(first)}"
            self.findings.judgements[position] = Judgement("", reason)
        return first != position

    def _launch_once(self, position: int) -> tuple[str, Result, str | None]:
        """Returns a digest of the binary if there is one, the result, and the check's refusal."""
        config, seen = self._problem.configs[position], []

        def on_result(compiled: Any) -> None:
            binary = getattr(compiled, "kernel", None)
            name = blake2b(binary).hexdigest() if isinstance(binary, bytes) else ""
            seen.append((name, self._copies.result(), self._refusal(config)))

        self._copies.reset()
        run_with_hooks(self._problem.tuner, self._launch, config, on_result)
        return seen[0]

    def _refusal(self, config: Any) -> str | None:
        if not self._check:
            return None
        try:
            answer = self._check(self._launch.hook_arguments(config))
        except AssertionError as error:
            return f"the check raised {reason_of(error)}"
        return None if is_affirmed(answer) else f"the check returned {answer!r:.100}"
