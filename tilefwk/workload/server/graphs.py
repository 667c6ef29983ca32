"""Which steps of a server get a graph. Sizes are in tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError
from tilefwk.workload.server.releases import Rules

MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
PIECEWISE_MODES = ("PIECEWISE", "FULL_AND_PIECEWISE")
_DEFAULT_LARGEST = 512
_EAGLE3_REQUESTS = (*range(1, 6), *range(6, 16, 2), *range(16, 48, 4), *range(48, 128, 8))
_UNSEEN_SHARE = 0.02  # of the steps, spread over all sizes, so that another load is padded little
_MOST_CANDIDATES = 600


@dataclass(frozen=True)
class GraphRequest:
    """All that decides a server's graphs."""

    mode: str
    max_num_seqs: int
    budget: int  # the most tokens of a step
    query: int  # the tokens of one request in a decode step
    sizes: tuple[int, ...] | None = None  # as the user listed them
    largest: int | None = None  # as the user gave it
    is_interactive: bool = False
    multiple: int = 1  # the tensor-parallel size, under FlashComm 1
    is_950: bool = False
    draft_method: str = ""


@dataclass(frozen=True)
class Graphs:
    sizes: tuple[int, ...] = ()
    largest_batch: int = 0  # the most decode requests in any graph
    largest_full_batch: int = 0  # in a graph of the whole step


def size_grid(largest: int) -> list[int]:
    """Return vLLM's default sizes up to `largest`, which is itself among them only by chance."""
    return [size for size in (1, 2, 4, *range(8, 256, 8)) if size <= largest] + [
        *range(256, largest + 1, 16)
    ]


def resolve_graphs(asked: GraphRequest, rules: Rules) -> Graphs:
    """Return the graphs that a release captures. Raises InputError where it would not start."""
    if asked.mode == "NONE":
        return Graphs()
    decode_tokens = asked.max_num_seqs * asked.query
    largest = min(asked.largest or min(decode_tokens, _DEFAULT_LARGEST), asked.budget)
    if asked.sizes is None:
        fine = range(1, min(largest, 32) + 1) if asked.is_interactive else ()
        sizes = sorted({*size_grid(largest), *fine, *[largest] * (largest == asked.budget)})
    else:
        sizes = sorted({size for size in asked.sizes if size <= asked.budget})
        if asked.largest not in (None, max(sizes, default=0)):
            problem = f"the largest capture size is given as {asked.largest}, but is not the list's"
            raise InputError(problem, "remove max_cudagraph_capture_size")
    if not sizes:
        return Graphs()
    if rules.graphs_by_requests:
        if asked.sizes is None and asked.largest is None:
            sizes = sorted({*_with_decodes(sizes, asked), largest})
        captured, full = _with_decodes(sizes, asked), max(_decode_requests(sizes, asked), default=0)
    else:
        captured = sizes = _pruned(sizes, asked, rules)
        full = max((size for size in sizes if size <= decode_tokens), default=0) // asked.query
    in_any = min(asked.max_num_seqs, sizes[-1] // asked.query)
    full = {"PIECEWISE": 0, "FULL": in_any}.get(asked.mode, full)
    return Graphs(tuple(captured), full if asked.mode == "FULL_DECODE_ONLY" else in_any, full)


def _pruned(sizes: list[int], asked: GraphRequest, rules: Rules) -> list[int]:
    sizes = [size for size in sizes if size % asked.multiple == 0]
    most = rules.piecewise_sizes_on_950
    if most and asked.is_950 and asked.mode in PIECEWISE_MODES and len(sizes) > most:
        sizes = [sizes[round(index * (len(sizes) - 1) / (most - 1))] for index in range(most)]
    step = asked.multiple
    if sizes and asked.query > 1 and asked.mode != "PIECEWISE":
        step = max(asked.query, asked.multiple)
        if step % asked.query or step % asked.multiple:
            problem = (
                f"FlashComm 1 needs graphs of a multiple of {asked.multiple} tokens, and the "
                f"drafts need a multiple of {asked.query}"
            )
            raise InputError(problem, "change num_speculative_tokens, or turn FlashComm 1 off")
        rounded = {ceil_div(size, step) * step for size in sizes}
        sizes = sorted(size for size in rounded if size <= sizes[-1]) or [step] * (
            step <= sizes[-1]
        )
    if not sizes:
        size = ceil_div(asked.max_num_seqs * asked.query, step) * step
        problem = f"no capture size is left, since each must be a multiple of {step} tokens"
        raise InputError(problem, f"list one, as in --cudagraph-capture-sizes {size}")
    return sizes


def _decode_requests(sizes: list[int], asked: GraphRequest) -> set[int]:
    counts = (ceil_div(size, asked.query) for size in sizes)
    return {min(count, asked.max_num_seqs) for count in counts if count * asked.query <= sizes[-1]}


def _with_decodes(sizes: list[int], asked: GraphRequest) -> list[int]:
    requests, most = _decode_requests(sizes, asked), asked.max_num_seqs
    tokens = {*sizes, *(count * asked.query for count in requests)}
    if requests and asked.query > 2 and asked.draft_method == "eagle3":
        drafter = (*_EAGLE3_REQUESTS, *range(128, 352, 16), *range(352, most, 32))
        tokens |= {most, *(count for count in drafter if count < most)}
    return sorted(tokens)


def padding_tokens(steps_by_tokens: Mapping[int, int], sizes: Iterable[int]) -> int:
    """Return the tokens that padding adds. A step above all sizes runs eagerly, and adds none."""
    listed = sorted(sizes)
    return sum(
        steps * (next((size for size in listed if size >= tokens), tokens) - tokens)
        for tokens, steps in steps_by_tokens.items()
    )


def least_padding_sizes(
    steps_by_tokens: Mapping[int, int], count: int, multiple: int, largest: int
) -> list[int]:
    """Return `count` sizes that pad these steps least: multiples that end in `largest`."""
    stride = multiple * ceil_div(largest, multiple * _MOST_CANDIDATES)
    sizes = np.array([0, *range(stride, largest, stride), largest])
    weights = np.full(len(sizes), _UNSEEN_SHARE * sum(steps_by_tokens.values()) / len(sizes))
    for tokens, steps in steps_by_tokens.items():
        if tokens <= largest:
            weights[np.searchsorted(sizes, tokens)] += steps
    below = np.cumsum(weights)
    # The padded tokens of all steps above size `i` and up to size `j`, when they run at size `j`.
    spans = (below[None, :] - below[:, None]) * sizes[None, :]
    spans[np.tril_indices(len(sizes))] = np.inf
    least, previous = spans[0], []
    for _ in range(min(count, len(sizes) - 1) - 1):
        totals = least[:, None] + spans
        least = totals.min(axis=0)
        previous.append(totals.argmin(axis=0))
    chosen = [len(sizes) - 1]
    for before in reversed(previous):
        chosen.append(before[chosen[-1]])
    return [int(sizes[index]) for index in reversed(chosen)]
