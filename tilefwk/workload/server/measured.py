"""Reads a recorded server from the store: its settings, its measured steps and their faults."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from tilefwk.base.errors import InputError, suggest
from tilefwk.storage.database import Database
from tilefwk.storage.recordings import (
    Period,
    Periods,
    RecordedServer,
    StepTotals,
    read_periods,
    read_servers,
)
from tilefwk.workload.options import RECORDING_PREFIX
from tilefwk.workload.server.graphs import least_padding_sizes, padding_tokens, size_grid
from tilefwk.workload.server.record import NO_GRAPHS, Server, ServerFinding
from tilefwk.workload.server.recording import MeasuredSteps, Recording
from tilefwk.workload.server.slowdown import slowdown_of
from tilefwk.workload.server.verdict import verdicts_of

_SIZES_FLAG = "cudagraph-capture-sizes"
_LEAST_PADDING_SAVED = 0.01  # of the decode steps' tokens
_SWITCHES = {
    "weight_nz_mode": "weight_nz_mode",
    "fused_mc2": "enable_fused_mc2",
    "prefill_mc2": "enable_prefill_mc2",
}


def find_server(database: Database, text: str) -> RecordedServer:
    """Finds the server of `server:NAME` that ran last, by its served name or its model's."""
    name, servers = text.removeprefix(RECORDING_PREFIX).strip(), read_servers(database)
    if not servers:
        fix = "start vLLM with TILEFWK_RECORD=1 on this store, and send it some requests"
        raise InputError(f"the store {database.name} has no recorded server", fix, file=text)

    def names(server: RecordedServer) -> list[PurePosixPath]:
        return [PurePosixPath(each) for each in (server.name, str(server.settings.get("model")))]

    wanted = PurePosixPath(name)  # an input's path has lost any slash at its end
    found = [each for each in servers if not name or names(each)[0] == wanted]
    found += [each for each in servers if names(each)[1] == wanted]
    found += [s for s in servers if name.lower() in (each.name.lower() for each in names(s))]
    if not found:
        known = list(dict.fromkeys(each.name for each in servers))
        raise InputError("no server of that name is recorded", suggest(name, known), file=text)
    return found[0]


@dataclass(frozen=True)
class MeasuredServer:
    stored: RecordedServer
    periods: Periods
    settings: Server
    recording: Recording

    @classmethod
    def read(cls, database: Database, stored: RecordedServer) -> "MeasuredServer":
        periods = read_periods(database, stored.key)
        whole = Period.of(periods.values())
        total, verdicts = whole.totals(), verdicts_of(stored.verdicts)
        recording = Recording(
            stored.key,
            stored.name,
            total.steps,
            total.tokens,
            total.median_us,
            total.drafted,
            total.accepted,
            tuple(_by_size(whole)),
            trial=max(verdicts, key=lambda each: each.ended_at, default=None),
            is_trying=stored.settings.get("order") == "auto"
            and not stored.settings.get("why_unordered"),
            slowdown=slowdown_of(database, stored, periods),
        )
        return cls(stored, periods, _settings(stored), recording)

    @cached_property
    def findings(self) -> tuple[ServerFinding, ...]:
        return *self._without_graphs(), *self._padding()

    @cached_property
    def _decode_tokens(self) -> Mapping[int, int]:
        return sum((each.decode_tokens for each in self.periods.values()), Counter())

    @property
    def _decodes(self) -> list[MeasuredSteps]:
        return [each for each in self.recording.by_size if not each.has_prefill]

    @property
    def _largest_decode_tokens(self) -> int:
        server, q_len = self.settings, 1 + self.settings.draft_tokens
        return min(server.max_num_seqs, server.max_num_batched_tokens // q_len) * q_len

    def _without_graphs(self) -> Iterator[ServerFinding]:
        server, top = self.settings, self._largest_decode_tokens
        if not (eager := [each for each in self._decodes if each.graph_mode == NO_GRAPHS]):
            return
        share = sum(each.time_us for each in eager) / self.recording.time_us
        steps = sum(each.steps for each in eager)
        evidence = f"{steps:,} decode steps ran eagerly, in {share:.0%} of the measured time."
        if server.graph_mode == NO_GRAPHS:
            evidence += " The host launches every kernel. Others measured 1.1 to 3x from graphs."
            action = "The server runs in eager mode: turn graphs on"
            yield ServerFinding(action, evidence, {"enforce-eager": False}, "--no-enforce-eager")
            return
        if captured := [each for each in self._decodes if each.graph_mode != NO_GRAPHS]:
            evidence += (
                f" A batch of {eager[0].mean_requests:.0f} takes {eager[0].median_us / 1000:,.1f} "
                f"ms, and one of {captured[-1].mean_requests:.0f} in a graph "
                f"{captured[-1].median_us / 1000:,.1f} ms."
            )
        largest = max(server.capture_sizes, default=0)
        sizes = {*server.capture_sizes, top, *(size for size in size_grid(top) if size > largest)}
        action = f"Decode batches of over {server.largest_captured_batch} requests have no graph"
        yield _listing(f"{action}: list the sizes", evidence, sorted(sizes))

    def _padding(self) -> Iterator[ServerFinding]:
        server, steps, top = self.settings, self._decode_tokens, self._largest_decode_tokens
        if not server.capture_sizes or not steps:
            return
        larger = [size for size in server.capture_sizes if size > top]  # for steps with prompts
        count = len(server.capture_sizes) - len(larger) + (top not in server.capture_sizes)
        sizes = [*least_padding_sizes(steps, count, 1 + server.draft_tokens, top), *larger]
        tokens = sum(each.tokens for each in self._decodes)
        captured = {size: count for size, count in steps.items() if server.padded(size, True)}
        before, after = (padding_tokens(captured, each) for each in (server.capture_sizes, sizes))
        if before - after >= _LEAST_PADDING_SAVED * tokens:
            lost_us = sum(e.time_us * (1 - e.tokens / e.padded_tokens) for e in self._decodes)
            evidence = (
                f"Padding adds {before / tokens:.1%} to the tokens of decode steps, which costs at "
                f"most {lost_us / self.recording.time_us:.1%} of the measured time. These {count} "
                f"sizes add {after / tokens:.1%}."
            )
            yield _listing("Capture the sizes that waste least on padding", evidence, sizes)


def _listing(action: str, evidence: str, sizes: list[int]) -> ServerFinding:
    evidence += " The list takes the place of any sizes or maximum that the command gives."
    flags = f"--{_SIZES_FLAG} {' '.join(map(str, sizes))}"
    return ServerFinding(action, evidence, {_SIZES_FLAG: sizes}, flags)


def _by_size(whole: Period) -> Iterator[MeasuredSteps]:
    classes = sorted(whole.classes.items())
    for name, totals in classes:
        if not name.has_prefill:
            yield _measured(name.most_requests, name.graph_mode, totals)
    if (prefills := whole.totals(has_prefill=True)).steps:
        yield _measured(0, "", prefills)


def _measured(most_requests: int, graph_mode: str, sums: StepTotals) -> MeasuredSteps:
    means = sums.requests / sums.steps, sums.keys / sums.requests
    times_us = sums.time_us, sums.median_us, sums.quantile_us(0.9)
    tokens = sums.tokens, sums.padded_tokens
    return MeasuredSteps(most_requests, graph_mode, sums.steps, *means, *tokens, *times_us)


def _settings(stored: RecordedServer) -> Server:
    known: dict[str, Any] = {
        each.name: stored.settings[each.name]
        for each in fields(Server)
        if each.name in stored.settings
    }
    try:
        additional = stored.settings["additional_config"]
        server = Server(**known, largest_captured_batch=0)
        q_len, sizes = 1 + server.draft_tokens, tuple(server.capture_sizes)
    except (LookupError, TypeError):
        fix = "restart the server to record them again"
        raise InputError("its settings are damaged", fix, file=stored.name) from None
    # In this mode a graph is captured only for a size that the decodes alone can fill.
    is_decode_only = server.graph_mode == "FULL_DECODE_ONLY"
    usable = [size for size in sizes if not is_decode_only or size <= server.max_num_seqs * q_len]
    return replace(
        server,
        capture_sizes=sizes,
        largest_captured_batch=min(server.max_num_seqs, max(usable, default=0) // q_len),
        switches={name: additional[key] for name, key in _SWITCHES.items() if key in additional},
    )
