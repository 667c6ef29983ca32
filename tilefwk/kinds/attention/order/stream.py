"""The orders that a server's steps get, one after another.

A search in a running engine takes about a millisecond, so the decodes keep their places from step
to step, and a few are swapped now and then. Nothing here reads a clock or draws a random number.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.order.reordering import Reordering, reorder

MOST_SWAPS = 4  # in one search
_STEPS_PER_SEARCH = 10  # on average, at least
_SAVED_UP_STEPS = 3 * _STEPS_PER_SEARCH  # for a request that leaves and one that soon follows
_STALE_STEPS = 512  # the same requests have then grown enough to be looked at again
_REMEMBERED_STEPS = 32  # in the share of steps that have a prefill


class Stage(IntEnum):
    """What a request does in a step, in the order in which vLLM lines them up."""

    DECODE = 0
    SHORT_CHUNK = 1  # of a prompt, and no longer than a decode
    CHUNK = 2
    FIRST_CHUNK = 3


@dataclass(slots=True)
class Lineup:
    """A step's requests in their order. The decodes come first."""

    tokens: Mapping[Any, int]  # that are scheduled for each
    requests: list[Any]
    decodes: int
    settled_until: int = 0  # the step before which no search is needed

    def holds(self, tokens: Mapping[Any, int]) -> bool:
        """Says whether a step with these requests has the same lineup."""
        return self.decodes == len(tokens) and self.tokens.keys() == tokens.keys()

    def followed_by(self, tokens: Mapping[Any, int], stage_of: Callable[[Any], int]) -> "Lineup":
        """Gives what vLLM's older runner makes of this lineup in the next step.

        Newcomers take the free places, the last requests close those that are left, and then
        the prefills change places with the decodes behind them.
        """
        requests, known = self.requests.copy(), self.tokens
        free = [at for at, each in enumerate(requests) if each not in tokens]
        has_newcomers = len(requests) - len(free) < len(tokens)
        newcomers = [each for each in tokens if each not in known] if has_newcomers else []
        unsure = [each for each in requests[self.decodes :] if each in tokens] + newcomers
        stages = {each: stage for each in unsure if (stage := stage_of(each))}
        newcomers.sort(key=lambda each: stages.get(each) != Stage.FIRST_CHUNK)
        for at, newcomer in zip(free, newcomers, strict=False):
            requests[at] = newcomer
        requests += newcomers[len(free) :]
        last = [each for each in requests[len(tokens) :] if each in tokens]
        for at in free[len(newcomers) :][: len(last)]:
            requests[at] = last.pop()
        del requests[len(tokens) :]
        decodes = len(tokens) - len(stages)
        due = dict(enumerate(sorted(stages.values()), decodes))
        places = sorted({*map(requests.index, stages), *due})
        wrong = [at for at in places if stages.get(requests[at]) != due.get(at)]
        moved = sorted([requests[at] for at in wrong], key=lambda each: stages.get(each, 0))
        for at, request in zip(wrong, moved, strict=True):
            requests[at] = request
        return Lineup(tokens, requests, decodes)


class OrderStream:
    """Lines up the steps of a server that an order reaches."""

    def __init__(self, served: ServedAttention) -> None:
        self.served, self.swaps = served, 0
        self._dealers = served.dealer(has_prefill=False), served.dealer(has_prefill=True)
        # A pipeline has a batch of other requests in each of its stages.
        self._recent = deque([Lineup({}, [], 0)], served.pipeline_parallel)
        self._step, self._search_from, self._prefill_share = 0, -_SAVED_UP_STEPS, 0.0

    def line_up(
        self,
        tokens: Mapping[Any, int],
        stage_of: Callable[[Any], int],
        keys_of: Callable[[list[Any]], list[int]],
    ) -> Lineup:
        """Gives the next step's lineup. Most steps call neither function."""
        step = self._step = self._step + 1
        for lineup in self._recent:
            if lineup.holds(tokens):
                break
        else:
            lineup = self._recent[-1].followed_by(tokens, stage_of)
        has_prefill = lineup.decodes < len(tokens)
        self._prefill_share += (has_prefill - self._prefill_share) / _REMEMBERED_STEPS
        # Where prefills are rare, the next step has one more decode, and is the one to order.
        is_usual = not has_prefill or self._prefill_share > 0.5
        if step >= max(lineup.settled_until, self._search_from) and is_usual and lineup.decodes > 1:
            lineup = self._searched(lineup, keys_of(lineup.requests[: lineup.decodes]))
        self._recent.append(lineup)
        return lineup

    def time_us(self, kv_lens: list[int]) -> float:
        """Models one call of these decodes. It gives 0 where their order changes nothing."""
        return self._reordered(kv_lens, 0, has_prefill=False).time_us

    def _searched(self, lineup: Lineup, kv_lens: list[int]) -> Lineup:
        """Orders the decodes alone, since they outlast any prefill behind them."""
        order = self._reordered(kv_lens, MOST_SWAPS, has_prefill=self._prefill_share > 0.5).order
        requests = lineup.requests.copy()
        moved = [at for at, source in enumerate(order) if source != at]
        for at in moved:
            requests[at] = lineup.requests[order[at]]
        self.swaps += (len(moved) + 1) // 2
        earliest = max(self._search_from, self._step - _SAVED_UP_STEPS)
        self._search_from = earliest + _STEPS_PER_SEARCH
        settled_until = self._step + (_STALE_STEPS if len(moved) <= MOST_SWAPS else 0)
        return Lineup(lineup.tokens, requests, lineup.decodes, settled_until)

    def _reordered(self, kv_lens: list[int], most_swaps: int, *, has_prefill: bool) -> Reordering:
        size = len(kv_lens) if has_prefill else self.served.padded_decodes(len(kv_lens))
        if size is None or (dealer := self._dealers[has_prefill]) is None:
            return Reordering([], 0.0, 0.0)
        keys = np.array(kv_lens + [0] * (size - len(kv_lens)), np.int64)
        return reorder(dealer, (1 + self.served.draft_tokens,) * size, keys, most_swaps)


class Scheduled(NamedTuple):
    q_len: int
    kv_len: int  # with the new tokens
    is_decode: bool

    @property
    def stage(self) -> Stage:
        if self.is_decode:
            return Stage.DECODE
        return Stage.CHUNK if self.kv_len > self.q_len else Stage.FIRST_CHUNK


def served_orders(
    served: ServedAttention, steps: Iterable[Mapping[Any, Scheduled]]
) -> Iterator[list[Any]]:
    """Gives the requests of each step in the order that the plugin would serve.

    The steps follow one another, and name their requests in the scheduler's order.
    """
    stream, step = OrderStream(served), dict[Hashable, Scheduled]()

    def stage_of(request: Hashable) -> int:
        return step[request].stage

    def keys_of(requests: list[Hashable]) -> list[int]:
        return [step[request].kv_len for request in requests]

    for step in map(dict, steps):
        tokens = {request: each.q_len for request, each in step.items()}
        yield stream.line_up(tokens, stage_of, keys_of).requests
