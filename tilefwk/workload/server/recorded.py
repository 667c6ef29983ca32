"""A server's recording as the workload of all that it ran."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice, pairwise, starmap
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, located
from tilefwk.base.hardware import Chip
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.order.stream import OrderStream, Scheduled, served_orders
from tilefwk.kinds.record import Op, Skipped
from tilefwk.storage.database import Database
from tilefwk.storage.recordings import (
    DECODES,
    PREFILLS,
    REQUESTS,
    RecordedServer,
    StepClass,
    read_samples,
)
from tilefwk.workload.document import parse_document
from tilefwk.workload.fields import choose_chip
from tilefwk.workload.model.served import ServedModel, served_model
from tilefwk.workload.model.serving_shape import Batch
from tilefwk.workload.record import Workload
from tilefwk.workload.server.measured import MeasuredServer, find_server
from tilefwk.workload.server.record import DECODE_STEP, NO_GRAPHS, PROMPT_STEP, Server
from tilefwk.workload.server.recording import MeasuredSteps
from tilefwk.workload.server.scheduling import Capacity, schedule
from tilefwk.workload.server.steps import WeighedBatch, attention_of, deployment_of, weighed_ops
from tilefwk.workload.server.traffic import Request

Sampled = tuple[Batch, tuple[int, ...]]  # with the order that it was served in, if that is known

_REQUESTS_PER_CLIENT = 16  # so that the run's start and end, with their small batches, count little

logger = logging.getLogger(__name__)


def recorded_requests(text: str) -> list[tuple[int, int]]:
    """Gives the prompt and output tokens of a fair sample of the requests of `server:NAME`."""
    with Database(read_only=True) as database:
        requests = _requests(database, find_server(database, text).key)
    if not requests:
        raise InputError("this server has finished no request", "send it some", file=text)
    return requests


def _requests(database: Database, key: str) -> list[tuple[int, int]]:
    sample = read_samples(database, key, REQUESTS)
    return [(each[0], each[1]) for each in sample if list(map(type, each)) == [int, int]]


def read_recording(text: str, soc: str | None) -> Workload:
    """Reads `server:NAME`. Its sampled batches are weighed by how often their size ran."""
    with Database(read_only=True) as database:
        measured = MeasuredServer.read(database, stored := find_server(database, text))
        samples = {
            kind: list(_batches(read_samples(database, stored.key, kind), measured.settings, kind))
            for kind in (DECODES, PREFILLS)
        }
        requests = _requests(database, stored.key)
    recording, server = measured.recording, measured.settings
    with located(file=text):
        if not recording.steps:
            raise InputError("no step of this server is recorded", "send it some requests")
        chip, soc_text = _chip(stored, soc)
        server = replace(server, findings=measured.findings)
        bare = Workload(chip, (), path=text, soc_text=soc_text, is_run=True, recording=recording)
        try:
            model = _model(stored, server, chip)
        except InputError as error:  # its measured steps are worth reading all the same
            reason = f"its config cannot be read ({error.problem})"
            return replace(bare, skipped=(Skipped(stored.name, 1, 0.0, reason),), server=server)
        if recording.trial and not recording.trial.is_confirmed:
            server = replace(server, why_unordered="its own trial confirmed no gain")
        served = replace(
            attention_of(server, model),
            has_other_kernel=bool(server.why_unordered),  # the plugin has seen more than a config
            asks_for_newer_runner=not stored.settings.get("has_older_runner"),
            additional_config=stored.settings["additional_config"],
        )
        kept_share = cache(partial(_kept_share, server, served, requests, recording.by_size))
        ops: list[Op] = []
        op_rows: list[int] = []
        skipped: list[Skipped] = []
        for number, row in enumerate(recording.by_size):
            own = samples[PREFILLS if row.has_prefill else DECODES]
            sample = _sample_of(row, recording.by_size, own, server)
            batches = _weighed(row, sample, served, kept_share)
            row_ops, row_skipped = weighed_ops(server, model, served, batches)
            ops += row_ops
            op_rows += [number] * len(row_ops)
            skipped += [each for each in row_skipped if each not in model.left_out]
    for warning in model.warnings:
        logger.warning("%s: %s", text, warning)
    return replace(
        bare,
        ops=tuple(ops),
        skipped=(*skipped, *model.left_out),
        places=tuple(op.name for op in ops),
        server=replace(server, notes=tuple(_notes(stored, model))),
        recording=replace(recording, op_rows=tuple(op_rows)),
    )


def _chip(stored: RecordedServer, soc: str | None) -> tuple[Chip, str]:
    try:
        return choose_chip(soc, recorded := stored.settings.get("chip"), Path(), "")
    except InputError:
        if soc is not None:
            raise
        fix = "pass --soc, as in 910B2, to simulate its steps on that chip"
        raise InputError(f"it ran on {recorded}, which tilefwk does not model", fix) from None


def _model(stored: RecordedServer, server: Server, chip: Chip) -> ServedModel:
    """Builds the model from its recorded config, and the quantiser's file if that is here too."""
    config, settings = stored.model_config, stored.settings
    folder = Path(str(settings.get("model")))
    is_described = config.get("quantization_config") or config.get("quantize")
    with suppress(OSError, ValueError):
        is_described = is_described or (folder / "quant_model_description.json").is_file()
    deployment = deployment_of(
        server, settings.get("quantization") == "ascend" and not is_described
    )
    document = parse_document(json.dumps(config | {"dtype": settings.get("dtype")}))
    return served_model(folder / "config.json", chip, deployment, document)


def _batches(sample: Sequence[list[Any]], server: Server, kind: str) -> Iterator[Sampled]:
    for lengths in sample:
        with suppress(TypeError, ValueError):  # a damaged row
            q_lens, kv_lens, order = (tuple(map(int, each)) for each in lengths)
            if len(q_lens) == len(kv_lens) and min(q_lens) > 0:
                yield (
                    Batch(q_lens, kv_lens, server.padded(sum(q_lens), kind == DECODES) or 0),
                    order,
                )


def _sample_of(
    row: MeasuredSteps, rows: Sequence[MeasuredSteps], sample: list[Sampled], server: Server
) -> list[Sampled]:
    """Picks a row's batches. One that is too rare to have any gets a batch of its means."""
    is_shared = sum(each.most_requests == row.most_requests for each in rows) > 1

    def belongs(batch: Batch) -> bool:
        is_alike = StepClass.of(len(batch.q_lens), False, "").most_requests == row.most_requests
        return is_alike and (
            not is_shared or (row.graph_mode != NO_GRAPHS) == bool(batch.padded_tokens)
        )

    if own := [each for each in sample if row.has_prefill or belongs(each[0])]:
        return own[: row.steps]
    q_lens = (1 + server.draft_tokens,) * round(row.mean_requests)
    if row.has_prefill:
        q_lens = (*q_lens[1:], max(round(row.tokens / row.steps) - sum(q_lens[1:]), 1))
    kv_lens = tuple(max(round(row.mean_keys), q_len) for q_len in q_lens)
    return [(Batch(q_lens, kv_lens, server.padded(sum(q_lens), not row.has_prefill) or 0), ())]


def _weighed(
    row: MeasuredSteps,
    sample: list[Sampled],
    served: ServedAttention,
    kept_share: Callable[[], float],
) -> Iterator[WeighedBatch]:
    """Shares a row's steps out among its batches, each in the order that the plugin gives it."""
    name, is_reached = PROMPT_STEP if row.has_prefill else DECODE_STEP, not served.why_unordered()
    edges = [row.steps * part // len(sample) for part in range(len(sample) + 1)]
    for (batch, order), (start, end) in zip(sample, pairwise(edges), strict=True):
        given = tuple(range(len(batch.q_lens)))
        if not is_reached or tuple(sorted(order)) == given:
            yield WeighedBatch(name, batch, end - start, order or None)
            continue
        ordered_steps = int(end * kept_share()) - int(start * kept_share())
        yield WeighedBatch(name, batch, ordered_steps, _likely_order(batch, served))
        yield WeighedBatch(name, batch, end - start - ordered_steps, given)


def _kept_share(
    server: Server,
    served: ServedAttention,
    requests: Sequence[tuple[int, int]],
    rows: Sequence[MeasuredSteps],
) -> float:
    """Gives the share of a search's saving that the plugin keeps on these requests.

    It searches once in ten steps, so the sooner requests end, the less it keeps. A sample of
    batches cannot show that, so the requests are served again in a simulated run.
    """
    if not requests:  # none has ended yet, so an order lasts
        return 1.0
    steps = sum(each.steps for each in rows)
    clients = max(round(sum(each.steps * each.mean_requests for each in rows) / steps), 1)
    sent = list(islice(cycle(starmap(Request, requests)), clients * _REQUESTS_PER_CLIENT))
    stream, kept_us, found_us = OrderStream(served), 0.0, 0.0
    for each in schedule(server, served, Capacity(sum(map(sum, sent)), 0), sent, clients).sample:
        if each.step == DECODE_STEP and each.order:
            keys = each.batch.kv_lens
            given_us, served_us, searched_us = (
                stream.time_us([keys[at] for at in order])
                for order in (range(len(keys)), each.order, _likely_order(each.batch, served))
            )
            kept_us += each.weight * (given_us - served_us)
            found_us += each.weight * (given_us - searched_us)
    return min(max(kept_us / found_us, 0.0), 1.0) if found_us > 0 else 0.0


def _likely_order(batch: Batch, served: ServedAttention) -> tuple[int, ...]:
    """Gives a batch that was recorded without an order the swaps of one search."""
    lengths = enumerate(zip(batch.q_lens, batch.kv_lens, strict=True))
    decodes = {at: Scheduled(q, k, True) for at, (q, k) in lengths if q <= 1 + served.draft_tokens}
    (order,) = served_orders(served, [decodes])
    return *order, *(at for at in range(len(batch.q_lens)) if at not in decodes)


def _notes(stored: RecordedServer, model: ServedModel) -> Iterator[str]:
    if model.deployment.w8a8:
        yield "No file gives the quantised weights' dtypes, so they are taken to be W8A8."
    if (dtype := stored.settings.get("dtype")) not in ("bfloat16", "float16"):
        yield f"The server runs in {dtype}, and its kernels are simulated in bf16."
    if stored.settings["pipeline_parallel"] > 1:
        yield "A measured step is the time between two results, and a simulated one has all stages."
