"""Records an engine's steps: lengths and times, and never a token or a text.

The engine's thread only appends to bounded queues. The background sums them up and writes them.
"""

import random
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection
from typing_extensions import Self

from tilefwk.storage.recordings import (
    DECODES,
    HOUR,
    MINUTE,
    PREFILLS,
    REQUESTS,
    SAMPLE_SIZES,
    Period,
    Periods,
    RecordedServer,
    Sample,
    StepClass,
    add_samples,
    add_steps,
    folded,
)

MOST_WAITING = 20_000  # steps, samples or running requests; the background takes them each second


class RecordedStep(NamedTuple):
    ended_at: float
    time_us: float
    has_prefill: bool
    graph_mode: str
    requests: int
    tokens: int
    padded_tokens: int
    keys: int
    longest_keys: int
    drafted: int
    accepted: int

    @classmethod
    def of(
        cls, output: Any, result: Any, time_us: float, decode_q: int, settings: Mapping[str, Any]
    ) -> Self:
        """Sums up a step. No loop here runs in Python for each request."""
        q_lens, tokens = output.num_scheduled_tokens.values(), output.total_num_scheduled_tokens
        computed = output.scheduled_cached_reqs.num_computed_tokens
        if new := output.scheduled_new_reqs:
            computed = computed + [each.num_computed_tokens for each in new]
        requests, drafted, accepted = len(q_lens), 0, 0
        has_prefill = tokens > requests and max(q_lens) > decode_q
        if drafts := output.scheduled_spec_decode_tokens:
            sampled, drafted = result.sampled_token_ids, sum(map(len, drafts.values()))
            accepted = sum(map(len, sampled)) - sum(map(bool, sampled))
        if graph := getattr(result, "cudagraph_stats", None):
            mode, padded = graph.runtime_mode, graph.num_padded_tokens
        else:
            mode, padded = _expected_graph(settings, tokens, has_prefill)
        keys = sum(computed) + tokens, max(computed)
        sizes = requests, tokens, padded, *keys, drafted, accepted
        return cls(time.time(), time_us, has_prefill, mode, *sizes)


def _expected_graph(settings: Mapping[str, Any], tokens: int, has_prefill: bool) -> tuple[str, int]:
    """Gives a step's graph mode and padded size, for a runner that does not report them."""
    mode, sizes = settings["graph_mode"], settings["capture_sizes"]
    at = bisect_left(sizes, tokens)
    if at == len(sizes) or (has_prefill and mode == "FULL_DECODE_ONLY"):
        return "NONE", tokens
    is_full = mode == "FULL" or ("FULL" in mode and not has_prefill)
    return "FULL" if is_full else "PIECEWISE", sizes[at]


class Recorder:
    def __init__(self, server: RecordedServer) -> None:
        self.server = server
        self._random = random.Random().random  # vLLM seeds the shared generator alike in each run
        self._steps: deque[RecordedStep] = deque(maxlen=MOST_WAITING)
        self._drawn: deque[Sample] = deque(maxlen=MOST_WAITING)
        self._running: dict[str, tuple[float, Any]] = {}  # the sampled requests, with their draws
        self._highest = dict.fromkeys(SAMPLE_SIZES, 1.0)  # a higher draw has no place in a sample
        self._highest_until = time.monotonic() + HOUR
        self._periods: Periods = {}
        self._samples: list[Sample] = []

    # In the engine's thread

    def note_request(self, request: Any) -> None:
        draw = self._random()
        if draw < self._highest[REQUESTS] and len(self._running) < MOST_WAITING:
            self._running[request.request_id] = draw, request

    def note_finished(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._running:
                draw, request = self._running.pop(name)
                if request.num_output_tokens:  # else it was aborted before it began
                    lengths = [request.num_prompt_tokens, request.num_output_tokens]
                    self._drawn.append(Sample(REQUESTS, draw, request.arrival_time, lengths))

    def note_step(
        self, step: RecordedStep, output: Any, stock: Iterable[str], ours: list[str] | None
    ) -> None:
        """Takes a step, with its requests in vLLM's own order and, if there is one, in ours."""
        self._steps.append(step)
        kind, draw = PREFILLS if step.has_prefill else DECODES, self._random()
        if draw < self._highest[kind]:
            tokens, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
            computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
            for each in output.scheduled_new_reqs:
                computed[each.req_id] = each.num_computed_tokens
            decode_q = 1 + self.server.settings["draft_tokens"]
            names = sorted(stock, key=lambda name: tokens[name] > decode_q)
            q_lens = [tokens[name] for name in names]
            kv_lens = [computed[name] + tokens[name] for name in names]
            places = {name: at for at, name in enumerate(names)}
            order = [places[name] for name in ours or ()]
            self._drawn.append(Sample(kind, draw, step.ended_at, [q_lens, kv_lens, order]))

    # In the background

    @property
    def has_backlog(self) -> bool:
        return bool(self._periods or self._samples)

    def gather(self) -> None:
        """Sums up what the engine has queued, in bounded memory."""
        count, started_at = len(self._steps), int(self.server.started_at)
        for step in (self._steps.popleft() for _ in range(count)):
            # A start begins a period of its own, so that the alarm can tell before from after.
            start = max(int(step.ended_at // MINUTE * MINUTE), started_at)
            if start not in self._periods:
                self._periods = folded(self._periods.items(), step.ended_at) | {start: Period()}
            _add(self._periods[start], step)
        if drawn := [self._drawn.popleft() for _ in range(len(self._drawn))]:
            offered, self._samples = sorted(self._samples + drawn, key=attrgetter("draw")), []
            for kind, size in SAMPLE_SIZES.items():
                self._samples += (kept := [each for each in offered if each.kind == kind][:size])
                if len(kept) == size:
                    self._highest[kind] = kept[-1].draw
        if time.monotonic() > self._highest_until:  # retention may have made room since
            self._highest = dict.fromkeys(SAMPLE_SIZES, 1.0)
            self._highest_until = time.monotonic() + HOUR

    def write(self, connection: Connection) -> None:
        add_steps(connection, self.server.key, self._periods)
        self._highest |= add_samples(connection, self.server.key, self._samples)

    def forget_written(self) -> None:
        self._periods, self._samples = {}, []


def _add(period: Period, step: RecordedStep) -> None:
    totals = period.classes[StepClass.of(step.requests, step.has_prefill, step.graph_mode)]
    totals.add_step(step.time_us)
    totals.requests += step.requests
    totals.tokens += step.tokens
    totals.padded_tokens += step.padded_tokens
    totals.keys += step.keys
    totals.drafted += step.drafted
    totals.accepted += step.accepted
    if not step.has_prefill:
        period.decode_tokens[step.tokens] += 1
