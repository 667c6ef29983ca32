"""A server as a runner of the device loop. One run is one start, with one replay."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from tilefwk.base.home import home_folder, home_write_errors
from tilefwk.cache.key import canonical_json, digest
from tilefwk.space import Tiling
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner
from tilefwk.tuning.device.runs import OutOfRunsError, Runs
from tilefwk.tuning.server.launch import launched
from tilefwk.tuning.server.machine import require_free
from tilefwk.tuning.server.replay import replay
from tilefwk.tuning.server.search import excess
from tilefwk.tuning.server.space import ServerSpace
from tilefwk.workload.server.traffic import Request

# Harmless settings kept half of the answers or more, and a broken server 4 of 48.
LEAST_AGREEMENT = 0.25
_ANSWER = "answer "  # begins the name of the figure that holds a checksum of one
_KEPT_ANSWERS = 48
_LEAST_ANSWERS = 8  # of a replay that was cut short, to judge it by
_SILENCE_SECONDS = 120
_FIRST_SILENCE_SECONDS = 600  # the first requests may compile kernels
_MOST_OWN_LOAD = 0.8
_OVERLOADED = "the clients could hardly keep up, which may hide a gain; try fewer --clients"
_WARM_UP_TOKENS = 8
_CLEARING_SECONDS = 30  # for npu-smi to forget the server that we have just stopped


@dataclass(frozen=True)
class ServerTrial:
    """What every start is given."""

    requests: Sequence[Request]
    clients: int
    vocabulary: int
    cards: Sequence[str]
    start_seconds: float


class ServerRunner(Runner):
    program_digest = digest("tune-server")

    def __init__(
        self, space: ServerSpace, trial: ServerTrial, deadline: float, tell: Callable[[str], None]
    ) -> None:
        """`deadline` is by `time.monotonic`. `tell` gets a line for each start."""
        super().__init__(space.template)
        self._space, self._trial, self._deadline, self._tell = space, trial, deadline, tell
        self.runs: Runs  # to be set before the first run, which is judged by the others
        self.starts = 0

    def candidate_hash(self, tiling: Tiling) -> str:
        return digest(canonical_json(self._space.changes(tiling)))

    def log_file(self, tiling: Tiling) -> Path:
        return home_folder() / "servers" / f"{self.candidate_hash(tiling)}.log"

    def run(self, run: Run) -> Reading:
        self._require_time()
        require_free(self._trial.cards, _CLEARING_SECONDS if self.starts else 0)
        self.starts += 1
        subject = f"Start {self.starts}, {self._space.spelled(run.tiling)}"
        try:
            reading = self._measure(run)
        except RunFailedError as failure:
            self._tell(f"{subject}: {failure}")
            raise
        figures = reading.figures
        speed = f"{1e6 / reading.time_us:,.1f} tokens/s{', cut short' * int(figures['cut_short'])}"
        self._tell(f"{subject}: {speed} ({figures['seconds']:,.0f} s)")
        return reading

    def _measure(self, run: Run) -> Reading:
        trial, log, started = self._trial, self.log_file(run.tiling), time.monotonic()
        with home_write_errors():
            log.parent.mkdir(parents=True, exist_ok=True)

        def on_poll() -> None:
            run.on_poll()
            self._require_time()

        command, changes = self._space.script.command, self._space.changes(run.tiling)
        server = launched(command, changes, log, trial.start_seconds, run.locks, on_poll)
        with server as (address, require_alive):
            send = partial(
                replay,
                address,
                clients=trial.clients,
                vocabulary=trial.vocabulary,
                on_poll=require_alive,
            )
            first = trial.requests[: trial.clients]
            warm_up = [Request(prompt, min(output, _WARM_UP_TOKENS)) for prompt, output in first]
            silence = partial(min, trial.start_seconds)
            send(warm_up, silence_seconds=silence(_FIRST_SILENCE_SECONDS), seed=1)
            replayed = send(
                trial.requests,
                silence_seconds=silence(_SILENCE_SECONDS),
                to_beat_us=max(run.to_beat_us, self._best_within_limits_us()),
            )
            if address.get("/health") is None:
                raise RunFailedError("died")
        stride = max(len(trial.requests) // _KEPT_ANSWERS, 1)
        answers = {
            f"{_ANSWER}{at}": each for at, each in replayed.answers.items() if at % stride == 0
        }
        if any(run.tiling):
            ours = {name: [each] for name, each in answers.items()}
            share = agreement(ours, self.runs.measurement(self.template.default_tiling()).figures)
            can_tell = len(ours) >= _LEAST_ANSWERS or not replayed.is_cut_short
            if share is not None and share < LEAST_AGREEMENT and can_tell:
                said = f"only {share:.0%} of its answers agree with those of the script as it is"
                raise RunFailedError(f"{WRONG_RESULT}: {said}")
        figures = {
            "tpot_ms": replayed.tpot_ms,
            "ttft_ms": replayed.ttft_ms,
            "seconds": time.monotonic() - started,
            "cut_short": replayed.is_cut_short,
        }
        warning = _OVERLOADED * (replayed.own_load > _MOST_OWN_LOAD)
        return Reading(replayed.token_us, True, figures | answers, warning)

    def _best_within_limits_us(self) -> float:
        """Returns the time to beat, since a faster run that broke a limit is no rival."""
        limits_ms = self.template.op.limits_ms
        working = (each for each in self.runs.measurements if each.samples_us and not each.failure)
        within = (median(each.samples_us) for each in working if not excess(each, limits_ms))
        return min(within, default=math.inf)

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfRunsError


def agreement(
    figures: Mapping[str, Sequence[float]], baseline: Mapping[str, Sequence[float]]
) -> float | None:
    """Returns the share of the answers that begin as the baseline's first ones did."""
    same = [
        each == baseline[name][0]
        for name, answers in figures.items()
        if name.startswith(_ANSWER) and name in baseline
        for each in answers[figures is baseline :]
    ]
    return sum(same) / len(same) if same else None
