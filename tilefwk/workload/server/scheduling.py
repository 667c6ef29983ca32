"""The steps in which vLLM's scheduler serves some clients, and a sample that stands for them.

Each client sends its next request when its last one ends. Running requests come first, and waiting
prompts fill the rest of the token budget, each once it fits the KV pool. If the pool runs out, the
newest request is preempted and computed again. Steps between two such events differ only in their
lengths, so they are taken as one stretch, and the work grows with the requests, not the tokens.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple

from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.order.stream import OrderStream, Scheduled, Stage
from tilefwk.workload.model.serving_shape import Batch
from tilefwk.workload.server.record import DECODE_STEP, PROMPT_STEP, Server
from tilefwk.workload.server.steps import WeighedBatch
from tilefwk.workload.server.traffic import Request

ACCEPTED_SHARE = 0.5  # of the drafts. It depends on the text, which no log of lengths has
_SAMPLES = {DECODE_STEP: 80, PROMPT_STEP: 48}
_UNORDERED_SAMPLES = {DECODE_STEP: 24, PROMPT_STEP: 15}  # a time varies less than an order's gain
_SHARING_SAMPLES = 3  # steps with prompts that share all kernels but attention, to keep tunes short
_REPLAYED_STEPS = 100  # the plugin searches once in ten steps, and keeps its places between
_BY_WORK = attrgetter("tokens", "pairs")


class Capacity(NamedTuple):
    """The KV pool in tokens, and what each request takes beside its own: a state, half a page."""

    tokens: float
    each_request: float


class _Prompt(NamedTuple):
    ticket: int
    request: Request
    done: int  # its tokens that are computed
    queries: int = 0  # those of this step


class _Stretch(NamedTuple):
    """Steps in a row that hold the same requests."""

    name: str
    tokens: int  # of each step
    pairs: float  # of a query and a key, in its middle step
    start: int
    steps: int
    prompts: list[_Prompt]  # of its first step
    changes: int  # how many of the scheduler's came before it


@dataclass
class _Scheduler:
    server: Server
    capacity: Capacity
    clients: int
    unsent: deque[Request]
    waiting: deque[Request] = field(default_factory=deque)
    # By order of admission: a request's keys, less its growth since step 0; and its last step + 1.
    decoding: dict[int, tuple[float, int]] = field(default_factory=dict)
    endings: list[tuple[int, int]] = field(default_factory=list)
    partial: _Prompt | None = None  # which goes on in the next step
    prompts: list[_Prompt] = field(default_factory=list)
    # Each ticket that joins `decoding`, with its keys there, and each that leaves, with None.
    changes: list[tuple[int, float | None]] = field(default_factory=list)
    base_keys: float = 0
    clock: int = 0
    preemptions: int = 0

    def __post_init__(self) -> None:
        self.query = 1 + self.server.draft_tokens
        self.growth = 1 + ACCEPTED_SHARE * self.server.draft_tokens
        by_budget = max(self.server.max_num_batched_tokens // self.query, 1)
        self.seats = min(self.server.max_num_seqs, by_budget)
        self.tickets = count()

    def stretches(self) -> Iterator[_Stretch]:
        while self.unsent or self.waiting or self.decoding or self.partial:
            busy = len(self.waiting) + len(self.decoding) + bool(self.partial)
            for _ in range(min(self.clients - busy, len(self.unsent))):
                self.waiting.append(self.unsent.popleft())
            prompts = self.prompts = self.admit(may_start=not self.preempt())
            decodes, steps = len(self.decoding), self.steps_alike()
            keys = self.base_keys + decodes * self.growth * (self.clock + steps / 2)
            tokens, pairs = decodes * self.query, 0.0
            for each in prompts:
                tokens += each.queries
                pairs += each.queries * (each.done + each.queries * steps / 2)
            name, pairs = PROMPT_STEP if prompts else DECODE_STEP, self.query * keys + pairs
            yield _Stretch(name, tokens, pairs, self.clock, steps, prompts, len(self.changes))
            self.advance(steps)

    def free_tokens(self) -> float:
        each = self.growth * self.clock + self.query + self.capacity.each_request
        held = self.base_keys + len(self.decoding) * each
        if self.partial:
            held += self.partial.request.prompt_tokens + self.capacity.each_request
        return self.capacity.tokens - held

    def preempt(self) -> bool:
        before = self.preemptions
        while self.free_tokens() < 0 and len(self.decoding) + bool(self.partial) > 1:
            self.preemptions += 1
            if self.partial:
                request, self.partial = self.partial.request, None
            else:
                base, end = self.stop_decoding(next(reversed(self.decoding)))
                keys, left = base + self.growth * self.clock, self.growth * (end - self.clock)
                request = Request(round(keys) + 1, max(int(left), 1))
            self.waiting.appendleft(request)
        return self.preemptions > before

    def admit(self, may_start: bool) -> list[_Prompt]:
        """Return the step's prompts."""
        budget = self.server.max_num_batched_tokens - len(self.decoding) * self.query
        free, prompts = self.free_tokens(), []
        if self.partial:
            queries = min(self.partial.request.prompt_tokens - self.partial.done, budget)
            prompts.append(_Prompt(*self.partial[:3], queries))
            budget -= queries
        is_chunked = self.server.switches.get("chunked_prefill", True)
        while may_start and self.waiting and budget > 0:
            request, running = self.waiting[0], len(self.decoding) + len(prompts)
            free -= request.prompt_tokens + self.capacity.each_request
            is_too_long = not is_chunked and request.prompt_tokens > budget
            if running and (running >= self.seats or free < 0 or is_too_long):
                break
            self.waiting.popleft()
            ticket = next(self.tickets)
            if self.server.kv_role == "consumer":  # another server has computed the prompt
                self.start_decoding(ticket, request.prompt_tokens - 1, request.output_tokens)
                budget -= self.query
            else:
                prompts.append(_Prompt(ticket, request, 0, min(request.prompt_tokens, budget)))
                budget -= prompts[-1].queries
        return prompts

    def steps_alike(self) -> int:
        limits = [(each.request.prompt_tokens - each.done) // each.queries for each in self.prompts]
        if self.decoding:
            while self.endings[0][1] not in self.decoding:  # it was preempted
                heapq.heappop(self.endings)
            limits.append(self.endings[0][0] - self.clock)
            if len(self.decoding) + len(self.prompts) > 1:
                limits.append(int(self.free_tokens() / (self.growth * len(self.decoding))) + 1)
        return max(min(limits), 1)

    def advance(self, steps: int) -> None:
        self.clock += steps
        self.partial = None
        for ticket, request, done, queries in self.prompts:
            if done + steps * queries < request.prompt_tokens:
                self.partial = _Prompt(ticket, request, done + steps * queries)
            elif request.output_tokens > 1 and self.server.kv_role != "producer":
                self.start_decoding(ticket, request.prompt_tokens, request.output_tokens - 1)
        while self.endings and self.endings[0][0] <= self.clock:
            if (ticket := heapq.heappop(self.endings)[1]) in self.decoding:
                self.stop_decoding(ticket)

    def start_decoding(self, ticket: int, keys: int, tokens: int) -> None:
        base, end = keys - self.growth * self.clock, self.clock + math.ceil(tokens / self.growth)
        self.decoding[ticket] = base, end
        self.base_keys += base
        self.changes.append((ticket, base))
        heapq.heappush(self.endings, (end, ticket))

    def stop_decoding(self, ticket: int) -> tuple[float, int]:
        base, end = self.decoding.pop(ticket)
        self.base_keys -= base
        self.changes.append((ticket, None))
        return base, end


class _Replay:
    """Gives the requests of a finished run's steps, since to keep every batch is dear."""

    def __init__(self, scheduler: _Scheduler, stretches: Iterable[_Stretch]) -> None:
        self.scheduler, self.stretches = scheduler, iter(stretches)
        self.stretch = _Stretch("", 0, 0, 0, 0, [], 0)
        self.number = 0
        self.decoding: dict[int, float] = {}
        self.queries: dict[int, int] = {}  # by ticket, with the decodes first

    def go_to(self, number: int) -> None:
        """Go on to a later step."""
        self.number, before = number, self.stretch
        while number >= self.stretch.start + self.stretch.steps:
            self.stretch = next(self.stretches)
        if self.stretch is before:
            return
        for ticket, base in self.scheduler.changes[before.changes : self.stretch.changes]:
            if base is None:
                del self.decoding[ticket]
            else:
                self.decoding[ticket] = base
        self.queries = dict.fromkeys(self.decoding, self.scheduler.query)
        self.queries |= {each.ticket: each.queries for each in self.stretch.prompts}

    def keys_of(self, tickets: Iterable[int]) -> list[int]:
        grown = self.scheduler.growth * self.number + self.scheduler.query
        chunks = self.number - self.stretch.start + 1
        prompts = {each.ticket: each.done + chunks * each.queries for each in self.stretch.prompts}
        return [prompts.get(each) or round(self.decoding[each] + grown) for each in tickets]

    def stage_of(self, ticket: int) -> Stage:
        if ticket in self.decoding:
            return Stage.DECODE
        return Scheduled(self.queries[ticket], self.keys_of([ticket])[0], is_decode=False).stage


@dataclass(frozen=True)
class StepSchedule:
    sample: tuple[WeighedBatch, ...]
    decode_steps: Counter[int]  # by their tokens, before padding
    prompt_steps: Counter[int]
    preemptions: int


def schedule(
    server: Server,
    served: ServedAttention,
    capacity: Capacity,
    requests: Sequence[Request],
    clients: int,
) -> StepSchedule:
    """Serve the requests to the `clients` of one data-parallel rank."""
    scheduler = _Scheduler(server, capacity, clients, deque(requests))
    stretches = list(scheduler.stretches())
    steps: dict[str, Counter[int]] = {name: Counter() for name in _SAMPLES}
    for stretch in stretches:
        steps[stretch.name][stretch.tokens] += stretch.steps
    sizes = _UNORDERED_SAMPLES if served.why_unordered() else _SAMPLES
    decodes, ranked = (list(_sample(stretches, name, size)) for name, size in sizes.items())
    weights = {number: (weight, weight) for number, weight in decodes}
    sharing = _SHARING_SAMPLES if len(ranked) == _SAMPLES[PROMPT_STEP] else 1
    for start in range(0, len(ranked), sharing):
        group = dict(ranked[start : start + sharing])
        middle = list(group)[len(group) // 2]
        weights |= {n: (group[n], sum(group.values()) * (n == middle)) for n in group}
    batches = _sampled_batches(_Replay(scheduler, stretches), served, weights)
    sample = tuple(sorted(batches, key=lambda each: each.step))
    return StepSchedule(sample, steps[DECODE_STEP], steps[PROMPT_STEP], scheduler.preemptions)


def _sample(stretches: list[_Stretch], name: str, size: int) -> Iterator[tuple[int, int]]:
    """Rank steps by their work, cut them into equal strata, and yield each median with its size."""
    ranked = sorted((each for each in stretches if each.name == name), key=_BY_WORK)
    total = sum(each.steps for each in ranked)
    edges = sorted({total * part // size for part in range(size + 1)})
    at = passed = 0
    for start, end in pairwise(edges):
        middle = (start + end - 1) // 2
        while passed + ranked[at].steps <= middle:
            passed, at = passed + ranked[at].steps, at + 1
        yield ranked[at].start + middle - passed, end - start


def _sampled_batches(
    replay: _Replay, served: ServedAttention, weights: dict[int, tuple[int, int]]
) -> Iterator[WeighedBatch]:
    """Yield the steps that have weights. The plugin's order is replayed over those before each."""
    stream = None if served.why_unordered() else OrderStream(served)
    history = _REPLAYED_STEPS if stream else 0
    wanted = {max(number - back, 0) for number in weights for back in range(history + 1)}
    for number in sorted(wanted):
        replay.go_to(number)
        queries, (name, tokens, *_) = replay.queries, replay.stretch
        lineup = stream.line_up(queries, replay.stage_of, replay.keys_of) if stream else None
        if number in weights:
            places = {ticket: at for at, ticket in enumerate(queries)}
            order = tuple(places[ticket] for ticket in (lineup.requests if lineup else queries))
            padded = replay.scheduler.server.padded(tokens, name == DECODE_STEP)
            batch = Batch(tuple(queries.values()), tuple(replay.keys_of(queries)), padded or 0)
            weight, rest_weight = weights[number]
            yield WeighedBatch(name, batch, weight, order, rest_weight)
