"""A serve script and its traffic, as the workload of the whole run."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError, located
from tilefwk.base.hardware import Chip
from tilefwk.base.limits import MAX_CLIENTS, MAX_SCHEDULED_REQUESTS
from tilefwk.kinds.record import Skipped
from tilefwk.workload.fields import choose_chip
from tilefwk.workload.model.serving_shape import Batch
from tilefwk.workload.model.step import PAGE_SIZE
from tilefwk.workload.options import InputOptions, is_recording
from tilefwk.workload.record import Workload
from tilefwk.workload.server.command import ServeCommand, read_command
from tilefwk.workload.server.findings import Load, findings_of, pool_text
from tilefwk.workload.server.model_files import config_path
from tilefwk.workload.server.record import CAPTURE_STEP, Changes, Server, WholeRun
from tilefwk.workload.server.releases import Release, choose_release
from tilefwk.workload.server.scheduling import ACCEPTED_SHARE, Capacity, schedule
from tilefwk.workload.server.settings import Resolved, resolve
from tilefwk.workload.server.shell import why_unknown
from tilefwk.workload.server.steps import WeighedBatch, part_of, weighed_ops, why_no_bank
from tilefwk.workload.server.traffic import CHAT_TRAFFIC, Request, chat_requests, read_traffic

_USUAL_CHIP = "910B3"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeScript:
    """A command with all that its settings depend on."""

    command: ServeCommand
    config_path: Path
    chip: Chip
    soc_text: str
    release: Release

    def resolve(self, changes: Changes | None = None) -> Resolved:
        """Return the settings after these changes. Raises InputError if vLLM would refuse them."""
        with located(file=str(self.command.path)):
            command = self.command.changed(changes or {})
        try:
            return resolve(command, self.config_path, self.chip, self.release)
        except InputError as error:
            if not command.lost:
                raise
            fix = f"first join the flags from {command.lost[0].place} on, which are cut off"
            raise InputError(error.problem, fix, error.place, error.file) from None


def open_script(path: Path, soc: str | None, options: InputOptions) -> ServeScript:
    release, command = choose_release(options.get("release")), read_command(path)
    with located(file=str(path)):
        config = config_path(command, options.get("model"))
    chip, soc_text = choose_chip(soc, _USUAL_CHIP, path, "")
    return ServeScript(command, config, chip, soc_text, release)


def read_script(path: Path, soc: str | None, options: InputOptions) -> Workload:
    script = open_script(path, soc, options)
    now = script.resolve()
    server, traffic = now.server, options.get("traffic")
    clients = options.get("clients", server.max_num_seqs * server.data_parallel)
    if type(clients) is not int or not 1 <= clients <= MAX_CLIENTS:
        fix = f"give a whole number from 1 to {MAX_CLIENTS:,}"
        raise InputError(f"there cannot be {clients!r} clients", fix, "--clients")
    sent = _default_requests(server) if traffic is None else requests_of(traffic)
    too_long = tuple(sum(each) for each in sent if sum(each) > server.max_model_len)
    if not (served := [each for each in sent if sum(each) <= server.max_model_len]):
        problem = f"every request is longer than the {server.max_model_len:,} of --max-model-len"
        raise InputError(problem, "raise it, or give this server's own traffic", file=str(traffic))
    requests = served[:: ceil_div(len(served), MAX_SCHEDULED_REQUESTS)]

    mean_tokens, rank_clients = _mean_tokens(requests), ceil_div(clients, server.data_parallel)
    warnings = [*filter(None, [script.release.warning]), *_doubts(now)]
    if soc is None:
        warnings.append(f"The chip is taken to be a {_USUAL_CHIP}; --soc names another.")
    server = replace(server, release_origin=script.release.origin, warnings=tuple(warnings))
    bare = Workload(script.chip, (), path=str(path), soc_text=script.soc_text, is_run=True)
    if reason := now.model.architecture.why_unread:
        load = Load(rank_clients, server.max_num_seqs, mean_tokens, {}, {}, too_long=too_long)
        with located(file=str(path)):
            findings = findings_of(now, load, script.resolve)
        note = "Only the settings were checked, and neither the KV pool nor any time."
        return replace(
            bare,
            skipped=(Skipped("model", 1, 0.0, f"{script.config_path}, {reason}"),),
            server=replace(server, findings=findings, notes=(note,), why_unordered=""),
        )
    capacity = _capacity(now, mean_tokens)
    steps = schedule(server, now.attention, capacity, requests, rank_clients)
    held = int(capacity.tokens // (mean_tokens + capacity.each_request))
    load = Load(
        rank_clients,
        held,
        mean_tokens,
        steps.decode_steps,
        steps.prompt_steps,
        steps.preemptions,
        too_long,
        is_given=traffic is not None,
    )
    with located(file=str(path)):
        ops, skipped = weighed_ops(
            server, now.model, now.attention, steps.sample, _launched_shapes(server)
        )
        findings = findings_of(now, load, script.resolve)
        notes = [pool_text(now, load), *_assumptions(now)]
    if len(requests) < len(served):
        notes.append(f"An even sample stands for the {len(served):,} requests.")
    notes.append("No model predicts the best settings; `tilefwk tune-server` measures them.")
    decode_steps = steps.decode_steps.total()
    decode_tokens = sum(tokens * count for tokens, count in steps.decode_steps.items())
    run = WholeRun(
        traffic=CHAT_TRAFFIC if traffic is None else Path(traffic).name,
        requests=len(requests),
        clients=clients,
        output_tokens=sum(each.output_tokens for each in requests),
        steps=decode_steps + steps.prompt_steps.total(),
        decode_steps=decode_steps,
        mean_batch=decode_tokens / (1 + server.draft_tokens) / max(decode_steps, 1),
        tokens_a_step=1 + ACCEPTED_SHARE * server.draft_tokens,
        lacks=tuple(
            dict.fromkeys(each.op.removeprefix("draft ") for each in skipped if each.steps)
        ),
        parts=tuple(map(part_of, ops)),
    )
    for warning in now.model.warnings:
        logger.warning("%s: %s", script.config_path, warning)
    return replace(
        bare,
        ops=ops,
        skipped=skipped,
        places=tuple(op.name for op in ops),
        server=replace(
            server,
            why_no_bank=why_no_bank(ops, now.model),
            findings=findings,
            notes=tuple(notes),
            run=run,
        ),
    )


def requests_of(traffic: str | Path) -> list[Request]:
    """Return the requests of a log, or those that were recorded of `server:NAME`."""
    if not is_recording(traffic):
        return read_traffic(Path(traffic))
    from tilefwk.workload.server.recorded import recorded_requests

    return [Request(*each) for each in recorded_requests(str(traffic))]


def _default_requests(server: Server) -> list[Request]:
    """Return chat requests, cut where they would pass the server's context."""
    most = server.max_model_len
    outputs = ((prompt, max(min(output, most // 2), 1)) for prompt, output in chat_requests())
    return [Request(max(min(prompt, most - output), 1), output) for prompt, output in outputs]


def _mean_tokens(requests: Sequence[Request]) -> int:
    """Return the mean length of the running requests, among which long answers stay longer."""
    held = sum(output * (prompt + output / 2) for prompt, output in requests)
    return round(held / sum(each.output_tokens for each in requests))


def _capacity(now: Resolved, mean_tokens: int) -> Capacity:
    """Return the pool as a straight line through the sizes of two requests near the mean."""
    short = ceil_div(mean_tokens, PAGE_SIZE) * PAGE_SIZE
    short_bytes, long_bytes = (now.model.request_bytes(tokens) for tokens in (short, 2 * short))
    token_bytes = max((long_bytes - short_bytes) / short, 1)
    each_request = short_bytes / token_bytes - short + PAGE_SIZE / 2
    least_bytes = now.model.request_bytes(now.server.max_model_len)  # a server that starts has it
    return Capacity(max(now.pool.size_bytes, least_bytes) / token_bytes, each_request)


def _launched_shapes(server: Server) -> Iterator[WeighedBatch]:
    """Yield a step of each capture size and of the whole budget, as a server runs at its start."""
    query = 1 + server.draft_tokens
    for size in server.capture_sizes:
        if requests := min(size // query, server.max_num_seqs):
            yield WeighedBatch(
                CAPTURE_STEP, Batch((query,) * requests, (query,) * requests, size), 1
            )
    budget = server.max_num_batched_tokens
    yield WeighedBatch(CAPTURE_STEP, Batch((budget,), (budget,)), 1)


def _doubts(now: Resolved) -> Iterator[str]:
    """Yield what could make the findings wrong."""
    command, server = now.command, now.server
    for cause in dict.fromkeys(command.unread):
        yield f"As {cause}, any flags that it would add are not read."
    for word in command.launch.words[: command.program]:
        tag = word.text.partition("vllm-ascend:")[2]
        if tag and not why_unknown(tag) and not tag.lstrip("v").startswith(server.release):
            yield f"The script's image is {tag[:40]}; pass --release to check it by its own rules."
    if not now.graphs_are_checked:
        yield "The graphs were not checked: this command chooses them by rules that were not run."


def _assumptions(now: Resolved) -> Iterator[str]:
    command, server = now.command, now.server
    if now.model.deployment.w8a8:
        yield "No file gives the quantised weights' dtypes, so they are taken to be W8A8."
    if server.draft_tokens:
        yield f"{ACCEPTED_SHARE:.0%} of the drafts are taken to be accepted."
    if server.kv_role:
        half = "prompts" if server.kv_role == "producer" else "answers"
        yield f"As a KV {server.kv_role}, this server computes only the {half}."
    names = (
        "pipeline-parallel-size",
        "decode-context-parallel-size",
        "prefill-context-parallel-size",
    )
    for name in names:
        if (command.integer(name) or 1) > 1:
            yield f"--{name} counts for the KV pool; the times are those without it."
