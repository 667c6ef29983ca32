"""Find a profile's steps, and tell prefill from decode.

A server's profile has no step ids, but each of its steps ends by choosing tokens from the
vocabulary. Mere repetition shows nothing, since the layers of one step repeat too.
"""

import re
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from tilefwk.workload.profile.launches import Launches, RowGroup
from tilefwk.workload.record import ProfiledSteps

_SAMPLER = re.compile(r"(?i)(aclnn)?(argmax|multinomial)")
_MATMUL = re.compile(r"(?i)matmul|gemm")
_STACKED = re.compile(r"(?i)grouped|^(aclnn)?(transpose)?batch")  # whose rows are not the tokens
_SMALLEST_VOCABULARY = 4096  # a router or a classifier chooses among fewer
_LONGEST_DRAFT_SHARE = 0.25  # of a step's matmuls: a draft runs one layer or a few
_MOST_PADDING_TOKENS = 16  # of a small batch in a captured graph; a larger one at most doubles
_LEAST_COLLECTIVES = 10
_START_OVER_MEDIAN = 10
_NO_STEP = -1

Indices = NDArray[np.int64]


def phases_of(launches: Launches) -> tuple[ProfiledSteps, ...]:
    """Return the totals of each kind of step, and those of the rows in no whole step."""
    groups, durations_us = np.asarray(launches.group_indices), _steady_durations_us(launches)
    sampled = np.array([_sampled_tokens(each) for each in launches.groups])[groups]
    tokens = np.array([_tokens(each) for each in launches.groups])[groups]
    steps = _by_ids(launches)
    if steps.max() < 1 and sampled.any():  # a profiler that was never stepped gives one id
        is_matmul = np.array([bool(_MATMUL.search(each.op_type)) for each in launches.groups])
        found = _by_sampler(sampled > 0, is_matmul[groups])
        steps = found if found.max() > steps.max() else steps

    order = np.argsort(steps, kind="stable")
    members: dict[str | None, dict[str, list[Indices]]] = {}
    for rows in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1):
        chosen, is_step = int(sampled[rows].max()), steps[rows[0]] != _NO_STEP
        name = _phase_name(tokens[rows], durations_us[rows], chosen) if is_step else None
        batch = _batch_size(tokens[rows], chosen) if name else ""
        members.setdefault(name, {}).setdefault(batch, []).append(rows)

    def totals(name: str | None, rows_by_step: list[Indices]) -> ProfiledSteps:
        rows = np.concatenate(rows_by_step)
        own, places, counts = np.unique(groups[rows], return_inverse=True, return_counts=True)
        totals_us = tuple(np.bincount(places, durations_us[rows]).tolist())
        count = 0 if name is None else len(rows_by_step)
        return ProfiledSteps(name or "", count, (*own.tolist(),), (*counts.tolist(),), totals_us)

    def phase(name: str | None, batches: dict[str, list[Indices]]) -> ProfiledSteps:
        whole = totals(name, [rows for each in batches.values() for rows in each])
        by_batch = {batch: totals(name, each) for batch, each in batches.items() if batch}
        return replace(whole, by_batch=by_batch)

    return tuple(phase(name, batches) for name, batches in members.items())


def _by_ids(launches: Launches) -> Indices:
    """Return each row's step. A row without an id belongs to the step of the row before it."""
    numbers = {step: number for number, step in enumerate(launches.steps)}
    by_context = np.array([numbers.get(step, _NO_STEP) for step, *_ in launches.contexts])
    steps = by_context[np.asarray(launches.context_indices)]
    has_id = steps != _NO_STEP
    source = np.maximum.accumulate(np.where(has_id, np.arange(len(steps)), has_id.argmax()))
    return np.asarray(steps[source])


def _by_sampler(samples: NDArray[np.bool_], multiplies: NDArray[np.bool_]) -> Indices:
    """Return each row's step. The profile may start or stop within one, which is then no step."""
    passes: Indices = np.cumsum(samples) - samples  # each ends with its sampler, but for the last
    *sizes, rest = np.bincount(passes, multiplies, int(samples.sum()) + 1).tolist()
    is_main = np.array(sizes) > _LONGEST_DRAFT_SHARE * max(sizes)
    if not is_main.any() or rest > max(sizes):
        return np.full(len(samples), _NO_STEP)
    first, *others = np.array(sizes)[is_main]
    is_cut = bool(others) and first < min(others)
    steps = np.maximum(np.cumsum(is_main) - 1 - is_cut, _NO_STEP)  # drafts join their main pass
    return np.asarray(np.append(steps, _NO_STEP if rest else steps[-1])[passes])


def _phase_name(tokens: Indices, durations_us: NDArray[np.float64], sampled: int) -> str:
    """A decode step samples once for each of its tokens, and a prefill only for a few."""
    if not (sampled and tokens.any()):
        return ""
    sizes, size_of_row = np.unique(tokens[tokens > 0], return_inverse=True)
    usual = sizes[np.bincount(size_of_row, durations_us[tokens > 0]).argmax()]
    return "decode" if usual <= max(2 * sampled, _MOST_PADDING_TOKENS) else "prefill"


def _batch_size(tokens: Indices, sampled: int) -> str:
    """Name a step's size. No time goes into it, so that a slower step keeps its name."""
    sizes, matmuls = np.unique(tokens[tokens > 0], return_counts=True)
    return f"{sizes[matmuls.argmax()]} tokens, {sampled} sampled"


def _sampled_tokens(rows: RowGroup) -> int:
    shape = rows.inputs[0].shape if rows.inputs and _SAMPLER.match(rows.op_type) else ()
    return _rows_of(shape) if shape and shape[-1] >= _SMALLEST_VOCABULARY else 0


def _tokens(rows: RowGroup) -> int:
    is_plain = _MATMUL.search(rows.op_type) and not _STACKED.search(rows.op_type)
    output = rows.outputs[0] if is_plain and rows.outputs else None
    return _rows_of(output.shape) if output and output.format == "ND" else 0


def _rows_of(shape: tuple[int, ...]) -> int:
    return min(prod(shape[:-1]), 2**31)  # a damaged shape must still fit an array


def _steady_durations_us(launches: Launches) -> NDArray[np.float64]:
    """Return the durations, less the first collective's wait for the other ranks' profilers."""
    groups, durations_us = np.asarray(launches.group_indices), np.array(launches.durations_us)
    communicates = np.array([each.communicates for each in launches.groups])[groups]
    first = communicates.argmax()
    alike_us = durations_us[communicates & (groups == groups[first])]
    if len(alike_us) >= _LEAST_COLLECTIVES:
        usual_us = np.median(alike_us)
        if alike_us[0] > _START_OVER_MEDIAN * max(usual_us, np.quantile(alike_us[1:], 0.9)):
            durations_us[first] = usual_us
    return durations_us
