"""The load on a server: clients that each send their next request when their last one ends.

`vllm bench serve` is not used. It sends a trace's prompts as text, which comes back to other
lengths, gives no token ids, and has no result unless it runs to its end.
"""

import json
import math
import random
import resource
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPException
from statistics import fmean

import numpy as np

from tilefwk.tuning.device.runner import RunFailedError
from tilefwk.tuning.server.launch import Address
from tilefwk.workload.server.traffic import Request

_COMPARED_TOKENS = 16  # of an answer; harmless settings change more answers, the longer they are
_POLL_SECONDS = 0.05
_LOST_RATIO = 1.25  # of the best replay's time: whatever has not ended by then has lost
_HOPELESS_RATIO = 2  # of the best replay's pace, once half of its time has passed


@dataclass
class _Answer:
    sent_at: float = 0
    first_at: float = 0
    last_at: float = 0
    tokens: int = 0
    start: list[object] = field(default_factory=list)  # its first tokens
    is_whole: bool = False


@dataclass(frozen=True)
class Replayed:
    token_us: float  # the whole time, for each output token
    tpot_ms: float  # the mean over the requests
    ttft_ms: float
    answers: dict[int, int]  # a checksum of the start of each finished one, by its request
    is_cut_short: bool
    own_load: float  # the share of the time in which this process was busy


def sample_of(requests: Sequence[Request], count: int, clients: int) -> list[Request]:
    """Returns `count` requests from all over a log, with no long answer near the end.

    That answer would run alone, and the replay would time an idle server.
    """
    sample = [requests[index * len(requests) // count] for index in range(count)]
    share = sum(each.output_tokens for each in sample) / clients
    draw = random.Random(0).random
    return sorted(sample, key=lambda each: draw() * max(0, share - each.output_tokens))


def replay(
    address: Address,
    requests: Sequence[Request],
    clients: int,
    vocabulary: int,
    *,
    silence_seconds: float,
    on_poll: Callable[[], None],
    to_beat_us: float = math.inf,
    seed: int = 0,
) -> Replayed:
    """Sends prompts of random tokens, and takes greedy answers of exactly the given lengths.

    Raises RunFailedError if a request fails, or if no token arrives for `silence_seconds`.
    """
    model, draw = _model_name(address), np.random.default_rng(seed).integers
    # A vocabulary has its special tokens at either end.
    prompts = [draw(vocabulary // 10, vocabulary * 8 // 10, each[0]) for each in requests]
    answers, total = [_Answer() for _ in requests], sum(each.output_tokens for each in requests)
    best_seconds, pool = to_beat_us * total / 1e6, ThreadPoolExecutor(clients)

    def ask(index: int) -> None:
        body = {"model": model, "prompt": prompts[index].tolist()}
        try:
            _stream(address, body, requests[index].output_tokens, answers[index])
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise RunFailedError(f"failed a request ({error!r:.100})") from None

    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < 2 * clients:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    started = heard_at = time.monotonic()
    busy_before = time.process_time()
    waiting, done = {pool.submit(ask, index) for index in range(len(requests))}, 0
    try:
        while waiting:
            ended, waiting = wait(waiting, _POLL_SECONDS, FIRST_EXCEPTION)
            on_poll()
            for future in ended:
                future.result()
            now, before, done = time.monotonic(), done, sum(each.tokens for each in answers)
            if done > before:
                heard_at, share = now, (now - started) / best_seconds
                if share > _LOST_RATIO or share > max(0.5, _HOPELESS_RATIO * done / total):
                    break
            elif now - heard_at > silence_seconds:
                raise RunFailedError(f"hung, with no token for {silence_seconds:g} s")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the rest end with the server
    begun = [each for each in answers if each.tokens]
    gaps = [(each.last_at - each.first_at) / (each.tokens - 1) for each in begun if each.tokens > 1]
    return Replayed(
        1e6 * (max(each.last_at for each in begun) - started) / sum(each.tokens for each in begun),
        1e3 * fmean(gaps or [0]),
        1e3 * fmean(each.first_at - each.sent_at for each in begun),
        {at: _checksum(each.start) for at, each in enumerate(answers) if each.is_whole},
        bool(waiting),
        (time.process_time() - busy_before) / (time.monotonic() - started),
    )


def _model_name(address: Address) -> str:
    try:
        return str(json.loads(address.get("/v1/models") or "")["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise RunFailedError("named no model at /v1/models") from None


def _stream(address: Address, prompt: dict[str, object], tokens: int, answer: _Answer) -> None:
    greedy = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(prompt | greedy | {"stream": True, "return_token_ids": True})
    answer.sent_at = time.monotonic()
    with closing(address.connect(None)) as connection:
        connection.request("POST", "/v1/completions", body, address.headers)
        reply = connection.getresponse()
        if reply.status != 200:
            said = reply.read(200).decode(errors="replace")
            raise RunFailedError(f"failed a request (HTTP {reply.status} {said})")
        for line in reply:
            if not line.startswith(b"data:") or b"[DONE]" in line[:13]:
                continue
            if "error" in (chunk := json.loads(line[5:])):  # it comes with the status 200
                raise RunFailedError(f"failed a request ({str(chunk['error'])[:200]})")
            if new := [token for choice in chunk["choices"] for token in choice["token_ids"] or ()]:
                answer.last_at = time.monotonic()
                answer.first_at = answer.first_at or answer.last_at
                answer.start += new[: _COMPARED_TOKENS - len(answer.start)]
                answer.tokens += len(new)
    if answer.tokens < tokens:
        raise RunFailedError(f"failed a request (it gave {answer.tokens} of {tokens} tokens)")
    answer.is_whole = True


def _checksum(tokens: list[object]) -> int:
    return zlib.crc32(json.dumps(tokens).encode())
