"""The settings that are tried, and the servers that they make."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError, located
from tilefwk.base.limits import MAX_CUSTOM_PARAMETERS
from tilefwk.cache.key import canonical_json
from tilefwk.kinds.settings import Label, SettingsTemplate
from tilefwk.space import Tiling
from tilefwk.tuning.server.effects import Guess
from tilefwk.tuning.server.launch import ADDRESS_FLAGS
from tilefwk.workload.model.config import language_model
from tilefwk.workload.model.served import read_config
from tilefwk.workload.server.command import JSON_FLAGS, SIZES_FLAG
from tilefwk.workload.server.findings import with_graphs
from tilefwk.workload.server.record import Changes, ServerFinding
from tilefwk.workload.server.rewriting import script_with
from tilefwk.workload.server.script import ServeScript
from tilefwk.workload.server.settings import ADDITIONAL, COMPILATION, LARGEST_FLAG, Resolved

SPECULATIVE = "speculative-config"
_SEQUENCES, _BUDGET = "max-num-seqs", "max-num-batched-tokens"
_BUDGETS = range(512, 32_769)
# The findings whose cures change neither the answers, nor the requests and chips that are taken.
_HARMLESS = re.compile(
    rf"{_SEQUENCES}|{_BUDGET}|{SIZES_FLAG}|{LARGEST_FLAG}|{COMPILATION}(\..*)?|{ADDITIONAL}\..*"
    "|enforce-eager|optimization-level|HCCL_OP_EXPANSION_MODE|ASCEND_LAUNCH_BLOCKING"
)
# From vllm_ascend/xlite/xlite.py in 0.23; 0.35 has these too.
_XLITE_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe", "minimax_m2")
# All that these flags and keys do shows in a resolved `Server`.
_RESOLVED = {
    *(_SEQUENCES, _BUDGET, SIZES_FLAG, LARGEST_FLAG, "max-model-len", "enforce-eager"),
    *("tensor-parallel-size", "data-parallel-size", "pipeline-parallel-size", "async-scheduling"),
    *("enable-expert-parallel", "enable-prefix-caching", "enable-chunked-prefill"),
    *("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("weight_nz_mode", "enable_fused_mc2", "enable_flashcomm1", "enable_balance_scheduling"),
}
_MOST_VALUES = 64


@dataclass(frozen=True)
class Choice:
    """One value of one setting."""

    setting: str
    label: Label
    changes: Changes
    guess: Guess
    is_finding: bool = False


def default_choices(
    script: ServeScript,
    findings: Sequence[ServerFinding],
    clients: int,
    has_limits: bool,
    versions: Mapping[str, str],
) -> list[Choice]:
    """Returns the findings' cures and the usual switches. None of them lowers the accuracy.

    The guesses follow the gains that others have published. They only order the search.
    """
    now = script.resolve()
    choices = [*_cures(script, findings), *_budgets(now, clients, has_limits), *_drafts(now)]
    for mode in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"):
        if mode != now.server.graph_mode:
            choices.append(_plain(f"{COMPILATION}.cudagraph_mode", mode, Guess(0, 0.06)))
    if not now.server.async_scheduling and now.server.draft_method != "ngram":
        choices.append(_plain("async-scheduling", True, Guess(0.06, 0.06)))
    choices += _layouts(now)
    is_known = "vllm" in versions  # else the server's packages were not found, and may be any
    if "vllm-ascend" in versions or not is_known:
        model_type = language_model(read_config(script.config_path)).anywhere("model_type")
        has_xlite = model_type in _XLITE_TYPES and ("xlite" in versions or not is_known)
        choices += _switches(now, has_xlite)
    first: dict[object, Choice] = {}
    for choice in choices:
        first.setdefault((choice.setting, choice.label), choice)
    return list(first.values())


def varied_choices(script: ServeScript, texts: Sequence[str]) -> list[Choice]:
    """Reads `--vary FLAG=A,B`. A value is JSON or a word, and an empty one removes the setting."""
    choices: dict[object, Choice] = {}
    for text in texts:
        written, equals, listed = text.partition("=")
        name, dot, keys = written.strip().lstrip("-").partition(".")
        if not (equals and re.fullmatch(r"[A-Za-z_][\w-]*", name)):
            fix = "write FLAG=A,B, as in max-num-seqs=16,32"
            raise InputError(f"{text[:60]!r} is not a setting with values", fix, "--vary")
        with located(place="--vary"):
            variables, flags = script.command.respelled({name: None})
        name = next(iter({**variables, **flags})) if not name.startswith("no") else name
        if name in (*ADDRESS_FLAGS, "host", "port", "model", "VLLM_API_KEY"):
            raise InputError(f"{name} is no setting to tune", "leave it out", "--vary")
        for value in _values(listed):
            label = value if isinstance(value, int | float | str) else json.dumps(value)
            setting = name + dot + keys
            choices[setting, label] = Choice(setting, label, {setting: value}, Guess(0, 0.2, 0.1))
    if len(choices) > _MOST_VALUES or len(texts) > MAX_CUSTOM_PARAMETERS:
        raise InputError(f"there are more than {_MOST_VALUES} values", "list fewer", "--vary")
    return list(choices.values())


def labels_of(choices: Sequence[Choice]) -> dict[str, tuple[Label, ...]]:
    settings = sorted({each.setting for each in choices})
    return {name: tuple(c.label for c in choices if c.setting == name) for name in settings}


class ServerSpace:
    """Turns tilings into changes of the script, and knows which of them deserve a start."""

    def __init__(
        self,
        script: ServeScript,
        template: SettingsTemplate,
        choices: Sequence[Choice],
        adds_graphs: bool,
    ) -> None:
        """With `adds_graphs`, a candidate also gets the capture sizes that its batches need."""
        self.script, self.template, self._adds_graphs = script, template, adds_graphs
        self._choices = [[c for c in choices if c.setting == p.name] for p in template.parameters]
        self.guesses = [[each.guess for each in own] for own in self._choices]
        self.findings = tuple(
            next((at for at, each in enumerate(own, 1) if each.is_finding), 0)
            for own in self._choices
        )
        self._now = script.resolve()
        self.changes, self._identity = cache(self._changes), cache(self._server_text)
        self._first = {self._identity(template.default_tiling()): template.default_tiling()}

    def spelled(self, tiling: Tiling) -> str:
        command, changes = self.script.command, self.changes(tiling)
        removed = [name for name, flag in command.respelled(changes)[1].items() if flag is None]
        parts = [command.spelled(changes), *(f"without --{name}" for name in removed)]
        return "; ".join(filter(None, parts)) or "the script as it is"

    def same_as(self, tiling: Tiling) -> Tiling | None:
        """Returns the one tiling that stands for this server, or None if vLLM would refuse it."""
        if not (identity := self._identity(tiling)):
            return None
        if identity not in self._first:
            for at in range(len(tiling)):  # a change that changes nothing is left out
                if self._identity(fewer := (*tiling[:at], 0, *tiling[at + 1 :])) == identity:
                    tiling = fewer
            self._first[identity] = tiling
        return self._first[identity]

    def why_refused(self, tiling: Tiling) -> str:
        try:
            self._resolved(tiling)
        except InputError as error:
            return error.problem
        return ""

    def _changes(self, tiling: Tiling) -> Changes:
        chosen = [own[at - 1] for own, at in zip(self._choices, tiling, strict=True) if at]
        changes: dict[str, Any] = {}
        for choice in sorted(chosen, key=lambda each: not each.is_finding):
            changes |= choice.changes
        touches_graphs = re.search("max-num|cudagraph|spec|eager|parallel|flash", " ".join(changes))
        if self._adds_graphs and touches_graphs and self._now.graphs_are_checked:
            return with_graphs(self._now, self.script.resolve, changes)
        return changes

    def _resolved(self, tiling: Tiling) -> Resolved:
        resolved = self.script.resolve(changes := self.changes(tiling))
        fits = (each.pool.longest >= each.server.max_model_len for each in (resolved, self._now))
        if not next(fits) and next(fits):
            raise InputError("the KV pool would be below --max-model-len")
        script_with(self.script.command, changes)
        return resolved

    def _server_text(self, tiling: Tiling) -> str:
        """Returns a text that is equal for the same server, and empty for a refused one."""
        try:
            resolved = self._resolved(tiling)
        except InputError:
            return ""
        server, command, rules = resolved.server, resolved.command, resolved.release.rules
        facts = {each.name: getattr(server, each.name) for each in fields(server) if each.compare}
        for flag in command.flags:
            if flag.name not in JSON_FLAGS and flag.name.removeprefix("no-") not in _RESOLVED:
                facts[".".join([f"--{flag.name}", *flag.keys])] = flag.values
        for name in JSON_FLAGS:
            with suppress(InputError):
                for key, value in command.mapping(name).items():
                    is_read = name != ADDITIONAL or key in rules.additional_keys
                    if key not in _RESOLVED and (is_read or not resolved.release.was_run):
                        facts[f"--{name}.{key}"] = value
        variables = command.environment.items()
        facts |= {f"${name}": w.text for name, w in variables if name not in rules.unread_variables}
        return canonical_json(facts)


def _plain(setting: str, value: Label, guess: Guess) -> Choice:
    return Choice(setting, value, {setting: value}, guess)


def _cures(script: ServeScript, findings: Sequence[ServerFinding]) -> Iterator[Choice]:
    before = script.resolve().graphs.largest_full_batch
    for finding in findings:
        changes = finding.changes
        if changes and all(map(_HARMLESS.fullmatch, changes)):
            with suppress(InputError):
                adds_graphs = script.resolve(changes).graphs.largest_full_batch > before
                guess = Guess(0.25, 0.25) if adds_graphs else Guess(0.03, 0.05)
                name, value = next(iter(changes.items()))
                label = value if isinstance(value, int | float | str) else json.dumps(value)
                yield Choice(name, label, changes, guess, is_finding=True)


def _budgets(now: Resolved, clients: int, has_limits: bool) -> Iterator[Choice]:
    server = now.server
    sequences, load = server.max_num_seqs, ceil_div(clients, server.data_parallel)
    if sequences < load:
        between = 2 ** round(math.log2(sequences * load) / 2)
        for value in (load, *[between] * (sequences < between < load)):
            octaves = math.log(value / sequences)
            yield _plain(_SEQUENCES, value, Guess(0.35 * octaves, 0.05 + 0.2 * octaves, 0.1))
    for quarters in (3, 2, 1) if has_limits else ():  # a smaller batch gets its tokens sooner
        if value := min(sequences, load) * quarters // 4:
            yield _plain(_SEQUENCES, value, Guess(-0.05, 0.2))
    budget = server.max_num_batched_tokens
    for value, guess in (
        (budget // 2, Guess(-0.02, 0.06)),
        (budget * 2, Guess(0.02, 0.06)),
        (budget * 4, Guess(0.02, 0.08, 0.15)),
    ):
        if value in _BUDGETS and value <= clients * server.max_model_len:
            yield _plain(_BUDGET, value, guess)


def _drafts(now: Resolved) -> Iterator[Choice]:
    """Yields draft lengths. Methods that guess from the text would gain from our made-up one."""
    drafts, keyed = now.server.draft_tokens, f"{SPECULATIVE}.num_speculative_tokens"
    if not drafts and now.model.architecture.draft_layers:
        changes = {SPECULATIVE: {"method": "mtp", "num_speculative_tokens": 1}}
        yield Choice(keyed, 1, changes, Guess(0.1, 0.2, 0.3))
    if drafts and now.server.draft_method not in ("ngram", "suffix"):
        name = "spec-tokens" if now.command.all_of("spec-tokens") else keyed
        for value in sorted({1, 3, max(drafts - 1, 1), min(drafts + 1, 5)} - {drafts}):
            yield _plain(name, value, Guess(0.08 if drafts > 4 and value == 3 else 0, 0.1))


def _layouts(now: Resolved) -> Iterator[Choice]:
    """Yields other ways to use the same chips."""
    server = now.server
    ranks = server.tensor_parallel * server.data_parallel
    for tensor in (server.tensor_parallel // 2, server.tensor_parallel * 2):
        if tensor and ranks % tensor == 0:
            changes = {"tensor-parallel-size": tensor, "data-parallel-size": ranks // tensor}
            yield Choice("tensor-parallel-size", tensor, changes, Guess(0, 0.15, 0.15))
    if ranks > 1 and now.model.architecture.experts:
        yield _plain("enable-expert-parallel", not server.expert_parallel, Guess(0, 0.1, 0.15))


def _switches(now: Resolved, has_xlite: bool) -> Iterator[Choice]:
    server, switches, model = now.server, now.server.switches, now.model.architecture

    def key(name: str, value: Label, guess: Guess) -> Choice:
        return _plain(f"{ADDITIONAL}.{name}", value, guess)

    if switches["weight_nz_mode"] != 2:
        yield key("weight_nz_mode", 2, Guess(0.03, 0.03))
    if server.tensor_parallel > 1 or server.expert_parallel:
        yield _plain("HCCL_OP_EXPANSION_MODE", "AIV", Guess(0.03, 0.04))
    if server.tensor_parallel > 1 and (model.experts or now.release.rules.flashcomm_filters_sizes):
        yield key("enable_flashcomm1", True, Guess(0.03, 0.06, 0.15))
    if server.data_parallel > 1:
        yield key(now.release.rules.balance_scheduling_key, True, Guess(0.08, 0.08, 0.1))
    is_a2 = now.model.chip.family == "A2"
    if server.expert_parallel and (not is_a2 or now.release.rules.release != "0.23"):
        yield key("enable_fused_mc2", 1, Guess(0.05, 0.08, 0.3))
    if (
        has_xlite
        and server.pipeline_parallel == 1
        and not server.draft_tokens
        and switches["xlite"] < 2
    ):
        name, both = f"{ADDITIONAL}.xlite_graph_config", {"enabled": True, "full_mode": True}
        yield Choice(name, json.dumps(both), {name: both}, Guess(0.15, 0.2, 0.25))


def _values(listed: str) -> Iterator[Any]:
    """Yields the values between commas. A list or a mapping keeps its own."""
    rest: str | None = listed
    while rest is not None:
        rest, end = rest.lstrip(), 0
        if rest[:1] in ("[", "{", '"'):
            try:
                end = json.JSONDecoder().raw_decode(rest)[1]
            except (ValueError, RecursionError):
                raise InputError(f"{rest[:60]!r} is not JSON", "mend it", "--vary") from None
        tail, comma, after = rest[end:].partition(",")
        text, rest = (rest[:end] + tail).strip(), after if comma else None
        try:
            word = text.lower() if text.lower() in ("true", "false") else text
            yield json.loads(word or "null", parse_constant=str)
        except ValueError:
            yield text
