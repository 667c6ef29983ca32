"""Applies an order in each of vLLM's two model runners. Only decodes ever change places."""

import sys
from itertools import takewhile
from typing import Any

import numpy as np

from tilefwk.integrations.vllm import NEWER_RUNNER
from tilefwk.integrations.vllm.engine import Engine


class OlderRunner:
    """Its batch lasts from step to step, so a request moves with all its state."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stock: list[str] = []  # the decodes as they would stand without our swaps

    def step(self, runner: Any, scheduler_output: Any) -> None:
        batch = runner.input_batch
        requests, count = batch.req_ids, batch.num_reqs
        q_lens = [scheduler_output.num_scheduled_tokens[each] for each in requests]
        computed = batch.num_computed_tokens_cpu[:count].astype(np.int64)
        is_prefill = computed < batch.num_prompt_tokens[:count]
        held = {*np.flatnonzero(is_prefill).tolist()}
        held |= {at for at, q in enumerate(q_lens) if q != q_lens[0]}
        places = {each: at for at, each in enumerate(requests) if at not in held}
        self._stock = seated(self._stock, list(places))
        stock = np.arange(count)
        stock[list(places.values())] = [places[each] for each in self._stock]
        swaps = self._engine.choose(q_lens, computed + q_lens, tuple(sorted(held)), stock.tolist())
        for one, other in swaps:
            # vLLM swaps this tensor's rows through views, which leaves both with the second's.
            allowed = batch.allowed_token_ids_mask_cpu_tensor
            rows = None if allowed is None else allowed[[other, one]]
            batch.swap_states(one, other)
            if rows is not None:
                allowed[[one, other]] = rows


class NewerRunner:
    """It sorts the scheduled requests anew in each step, and keeps the order of equal ones."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._seats: list[str] = []

    def step(self, runner: Any, scheduler_output: Any) -> None:
        tokens, states = scheduler_output.num_scheduled_tokens, runner.req_states
        by_drafts = self._engine.release.sorts_by_drafts
        drafts = scheduler_output.scheduled_spec_decode_tokens if by_drafts else {}
        sort = sys.modules[NEWER_RUNNER].sort_batch_req_ids
        usual = sort(tokens, *[drafts] * by_drafts, runner.decode_query_len)
        first_q, first_drafts = tokens[usual[0]], bool(drafts.get(usual[0]))
        leading = list(
            takewhile(lambda r: tokens[r] == first_q and bool(drafts.get(r)) == first_drafts, usual)
        )
        seats = seated(self._seats, leading)
        requests = seats + usual[len(seats) :]
        q_lens = [tokens[each] for each in requests]
        slots = [states.req_id_to_index[each] for each in requests]
        kv_lens = states.num_computed_tokens_np[slots].astype(np.int64) + q_lens
        places = {each: at for at, each in enumerate(requests)}
        held, stock = tuple(range(len(seats), len(requests))), [places[each] for each in usual]
        for one, other in self._engine.choose(q_lens, kv_lens, held, stock):
            requests[one], requests[other] = requests[other], requests[one]
        self._seats = requests[: len(seats)]
        scheduler_output.num_scheduled_tokens = {each: tokens[each] for each in requests}


def seated(before: list[str], present: list[str]) -> list[str]:
    """Those who stay keep their places. A newcomer takes a free one, or else the last request."""
    staying, known = set(present), set(before)
    if staying == known:
        return before
    waiting = [each for each in before[len(present) :] if each in staying]
    waiting += [each for each in reversed(present) if each not in known]
    seats = [each if each in staying else waiting.pop() for each in before[: len(present)]]
    return seats + waiting[::-1]
