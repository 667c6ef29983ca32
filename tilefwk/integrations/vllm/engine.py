"""The one wrap of an engine's scheduler, where each step is ordered for all ranks and recorded.

Whatever fails here, the step goes out as vLLM made it, which is safe on every rank.
"""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

from tilefwk.integrations.vllm.ranks import ORDER_ATTRIBUTE, enrol_all
from tilefwk.integrations.vllm.recorder import RecordedStep, Recorder
from tilefwk.integrations.vllm.settings import draft_tokens, recorded_server, served_attention
from tilefwk.integrations.vllm.trial import Arm, AutoOrder
from tilefwk.integrations.vllm.wishes import Wishes, give_up, log
from tilefwk.integrations.vllm.writer import Writer
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.order.stream import Lineup, OrderStream, Stage

_STEPS_PER_SAVING = 32  # one of so many ordered steps is modelled in both orders


class _Flight(NamedTuple):
    """A step between its scheduling and its result."""

    scheduled_at: float
    stock: Iterable[str] | None = None  # vLLM's own order, if that is not the one that runs
    ours: list[str] | None = None  # also where a trial holds it back
    arm: Arm | None = None
    own_us: float = 0.0


def attach(core: Any, wishes: Wishes) -> "Engine | None":
    """Wraps the scheduler instance, whichever class a platform chose, or logs why it cannot."""
    try:
        config, ranks = core.vllm_config, enrol_all(core, bool(wishes.order))
        served, why_unordered = None, ""
        try:
            served = served_attention(config, ranks)
        except (LookupError, AttributeError) as error:
            why_unordered = str(error)
        if wishes.order and not served:
            log.warning("tilefwk leaves the order of requests alone: %s", why_unordered)
        recorder = None
        if wishes.records:
            recorder = Recorder(recorded_server(config, ranks, wishes.order, why_unordered))
            log.info("tilefwk records this server as server:%s", recorder.server.name)
        if not wishes.order:
            served = None
        return (
            Engine(core, served, recorder, wishes.order == "auto") if served or recorder else None
        )
    except Exception as error:  # noqa: BLE001  # nothing of ours may stop the server
        give_up(error)
        return None


class Engine:
    def __init__(
        self, core: Any, served: ServedAttention | None, recorder: Recorder | None, tries: bool
    ) -> None:
        config, self._scheduler = core.vllm_config, core.scheduler
        self._recorder, self._decode_q = recorder, 1 + draft_tokens(config)
        self._stream = OrderStream(served) if served else None
        self._has_older_runner = bool(served and served.has_older_runner)
        self._stock = Lineup({}, [], 0)  # what the older runner would hold without us
        self._auto = None
        if served and tries:
            self._auto = AutoOrder(_shared_clock(core) if served.data_parallel > 1 else None)
        self._flying: dict[int, _Flight] = {}
        self._last_result_at, self._has_failed = 0.0, False
        self._schedule = self._scheduler.schedule
        self._update = self._scheduler.update_from_output
        layers = len(served.windows) // config.parallel_config.tensor_parallel_size if served else 0
        self.writer = Writer(
            recorder, self._auto, self._stream, layers, lambda: bool(self._scheduler.requests)
        )
        self._scheduler.schedule, self._scheduler.update_from_output = self.schedule, self.update
        if served:
            heads = served.q_heads, served.kv_heads, served.head_dim
            message = "tilefwk orders requests for %d/%d heads of %d on %s%s"
            log.info(message, *heads, served.chip, ", if a trial confirms the gain" * tries)

    def note_request(self, request: Any) -> None:
        if self._recorder:
            self._safely(self._recorder.note_request, request)

    def schedule(self, *arguments: Any, **named: Any) -> Any:
        output = self._schedule(*arguments, **named)
        self._safely(self._note_scheduled, output)
        return output

    def update(self, output: Any, result: Any, *others: Any, **named: Any) -> Any:
        self._safely(self._note_result, output, result)
        return self._update(output, result, *others, **named)

    def _safely(self, work: Callable[..., None], *arguments: Any) -> None:
        if not self._has_failed:
            try:
                work(*arguments)
            except Exception as error:  # noqa: BLE001
                self._has_failed = True
                give_up(error)

    def _note_scheduled(self, output: Any) -> None:
        if self._recorder and output.finished_req_ids:
            self._recorder.note_finished(output.finished_req_ids)
        if output.num_scheduled_tokens:
            arm = self._auto.next_arm() if self._auto else None
            if self._stream and (not self._auto or arm or self._auto.orders):
                self._flying[id(output)] = self._order(output, self._stream, arm)
            else:
                self._flying[id(output)] = _Flight(perf_counter())

    def _order(self, output: Any, stream: OrderStream, arm: Arm | None) -> _Flight:
        """Sends our order, or vLLM's own in a trial's other arm. Sending is its last act."""
        began, tokens = perf_counter(), output.num_scheduled_tokens
        requests, decode_q = self._scheduler.requests, self._decode_q

        def stage_of(name: str) -> int:
            q_len, request = tokens[name], requests[name]
            computed = request.num_computed_tokens - q_len  # the scheduler has already advanced
            if not computed or q_len > decode_q:
                return Stage.CHUNK if computed else Stage.FIRST_CHUNK
            return Stage.SHORT_CHUNK if computed < request.num_prompt_tokens else Stage.DECODE

        def keys_of(names: Iterable[str]) -> list[int]:
            return [requests[name].num_computed_tokens for name in names]

        ours, stock, is_on = stream.line_up(tokens, stage_of, keys_of), tokens, not arm or arm.is_on
        if self._has_older_runner:
            if not self._stock.holds(tokens):
                self._stock = self._stock.followed_by(tokens, stage_of)
            stock = self._stock.requests
        if is_on:
            self.writer.ordered_steps += 1
            if not self.writer.ordered_steps % _STEPS_PER_SAVING and ours.decodes == len(tokens):
                self.writer.note_saving(keys_of(stock), keys_of(ours.requests), _STEPS_PER_SAVING)
        if self._has_older_runner:  # which would keep our order, so vLLM's own must be sent too
            sent = ours if is_on else self._stock
            setattr(output.scheduled_cached_reqs, ORDER_ATTRIBUTE, sent.requests[: sent.decodes])
        elif is_on:
            output.num_scheduled_tokens = dict.fromkeys(ours.requests) | tokens
        return _Flight(began, stock, ours.requests, arm, (perf_counter() - began) * 1e6)

    def _note_result(self, output: Any, result: Any) -> None:
        flight, recorder, now = self._flying.pop(id(output), None), self._recorder, perf_counter()
        if not flight or not recorder:
            return
        # With steps in flight behind one another, a step's time starts at the last one's result.
        time_us = (now - max(flight.scheduled_at, self._last_result_at)) * 1e6
        self._last_result_at = now
        step = RecordedStep.of(output, result, time_us, self._decode_q, recorder.server.settings)
        if self._auto:
            self._auto.note_step(step, flight.arm, flight.own_us)
        recorder.note_step(step, output, flight.stock or result.req_ids, flight.ours)


def _shared_clock(core: Any) -> Callable[[], int] | None:
    """Numbers the steps alike in engines that experts tie together, so that they share a coin."""
    if not hasattr(core, "step_counter"):
        return None
    return lambda: int((core.current_wave << 32) + core.step_counter)
