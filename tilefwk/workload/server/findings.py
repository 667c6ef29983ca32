"""What is wrong with a serve command, by exact rules. Each cure is resolved before it is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.hardware import ARCH_A2
from tilefwk.workload.server.command import JSON_FLAGS, SIZES_FLAG, flag_text
from tilefwk.workload.server.graphs import (
    PIECEWISE_MODES,
    least_padding_sizes,
    padding_tokens,
    size_grid,
)
from tilefwk.workload.server.pool import GIB, RESERVE_BYTES, UTILISATION_FLAG
from tilefwk.workload.server.record import NO_GRAPHS, Changes, ServerFinding
from tilefwk.workload.server.settings import ADDITIONAL, COMPILATION, LARGEST_FLAG, Resolved

_MODE = f"{COMPILATION}.cudagraph_mode"
_LEAST_PADDING_SAVED = 0.01  # of all tokens in graphs
_FINEST_GRID = 512  # above it, a cure adds sizes a quarter apart, since each graph takes memory


@dataclass(frozen=True)
class Load:
    """What a server's traffic asks of one data-parallel rank."""

    clients: int
    held_requests: int  # by the KV pool, at this traffic's mean length
    mean_tokens: int
    decode_steps: Mapping[int, int]  # by their tokens, before padding
    prompt_steps: Mapping[int, int]
    preemptions: int = 0
    too_long: tuple[int, ...] = ()  # the lengths of the requests that the server would reject
    is_given: bool = True  # else it is the default traffic


@dataclass(frozen=True)
class _Check:
    now: Resolved
    load: Load
    resolve: Callable[[Changes], Resolved]

    def finding(self, action: str, evidence: str, changes: Changes) -> ServerFinding:
        return ServerFinding(action, evidence, changes, self.now.command.spelled(changes) or None)

    def starts(self, changes: Changes) -> Resolved | None:
        with suppress(InputError):
            return self.resolve(changes)
        return None

    def listing(self, sizes: list[int]) -> dict[str, Any]:
        """Return the changes that list these sizes where the command already has its own."""
        command, keys = self.now.command, self.now.command.mapping(COMPILATION)
        key, largest_key = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
        changes: dict[str, Any] = {f"{COMPILATION}.{key}" if key in keys else SIZES_FLAG: sizes}
        if largest_key in keys:
            changes[f"{COMPILATION}.{largest_key}"] = sizes[-1]
        if command.all_of(LARGEST_FLAG):
            changes[LARGEST_FLAG] = sizes[-1]
        return changes

    def covering(self, changes: Changes) -> Changes:
        """Add to the changes what gives every decode batch a graph, where something does."""
        if not (base := self.starts(changes)) or _is_covered(base):
            return changes
        asked, ranks = base.asked, base.asked.multiple
        for sequences in (reach := _reach(base), reach - reach % ranks, reach + -reach % ranks):
            top = sequences * asked.query
            sizes = {*(base.server.capture_sizes if asked.sizes is None else asked.sizes)}
            sizes |= {
                size for size in size_grid(min(top, _FINEST_GRID)) if size > max(sizes, default=0)
            }
            while _FINEST_GRID // 2 < (last := max(sizes, default=0)) < top:
                sizes.add(min(last * 5 // 4 // 16 * 16, top))
            listed = sorted(
                {top, *(size for size in sizes if size <= max(top, *asked.sizes or [0]))}
            )
            cure = {**changes, **self.listing(listed)}
            if sequences != reach:
                cure["max-num-seqs"] = sequences
            if (cured := self.starts(cure)) and _is_covered(cured):
                return cure
        return changes

    def lost_flags(self) -> Iterator[ServerFinding]:
        if lost := self.now.command.lost:
            evidence = (
                f"The command ends before {lost[0].place}, at a comment, an empty line or a "
                "missing backslash, so the server never gets these flags."
            )
            changes = {".".join([flag.name, *flag.keys]): flag.values or True for flag in lost}
            typed = " ".join(map(flag_text, lost))
            yield ServerFinding("Join the cut-off flags to the command", evidence, changes, typed)

        if self.now.command.has_unread_config:
            evidence = "It reads the file only where a blank follows the word --config."
            respelled = {"config": self.now.command.word("config")}
            yield self.finding("vLLM ignores --config=FILE", evidence, respelled)

    def missing_graphs(self) -> Iterator[ServerFinding]:
        now, server = self.now, self.now.server
        if server.graph_mode == NO_GRAPHS or _is_covered(now):
            return
        reach, query = _reach(now), now.asked.query
        is_eager = now.graphs.largest_batch < reach
        first = 1 + (now.graphs.largest_batch if is_eager else now.graphs.largest_full_batch)
        batches = f"{first} to {reach}" if first < reach else f"{reach}"
        steps = self.load.decode_steps
        missed = sum(count for tokens, count in steps.items() if tokens >= first * query)
        share = (
            f" They are {missed / sum(steps.values()):.0%} of the decode steps." if missed else ""
        )
        fate = (
            "run eagerly, which one user measured as 7 times slower"
            if is_eager
            else "get only piecewise graphs, which leave attention to the host"
        )
        sizes = ", ".join(map(str, server.capture_sizes[-4:])) or "nothing"
        drafts = f" A request has {query} tokens with its drafts." * (query > 1)
        evidence = (
            f"vllm-ascend {server.release} captures {'..., ' * (len(server.capture_sizes) > 4)}"
            f"{sizes}, and --max-num-seqs is {server.max_num_seqs}.{drafts} Those batches {fate}."
        )
        action = f"Decode batches of {batches} requests have no {'full ' * (not is_eager)}graph"
        yield self.finding(f"{action}: list the sizes", evidence + share, self.covering({}))

    def slow_modes(self) -> Iterator[ServerFinding]:
        command, mode = self.now.command, self.now.server.graph_mode
        if mode not in (NO_GRAPHS, "PIECEWISE"):
            return
        stated = str(command.key(COMPILATION, "cudagraph_mode")).upper()
        changes: dict[str, Any] = {}
        if command.switch("enforce-eager"):
            changes["enforce-eager"] = False
        if command.word("optimization-level") in ("0", "1"):
            changes["optimization-level"] = 2
        if stated in (NO_GRAPHS, "PIECEWISE") and command.key(COMPILATION, "cudagraph_mode"):
            changes[_MODE] = "FULL_AND_PIECEWISE"
        if command.variable("ASCEND_LAUNCH_BLOCKING") == "1":
            changes["ASCEND_LAUNCH_BLOCKING"] = None
        if mode == NO_GRAPHS:
            action = "The server runs in eager mode: turn graphs on"
            evidence = "The host launches every kernel. Others measured 1.1 to 3x from full graphs."
            if command.switch("enforce-eager") and (self.now.asked.sizes or stated in _GRAPH_MODES):
                evidence += " --enforce-eager also cancels this command's own graph settings."
        else:
            action = "Decode steps have only piecewise graphs: give them full ones"
            evidence = "The host launches each layer's attention, and can then limit the step."
        if not self.starts(changes):  # as where no default size fits the drafts
            changes |= self.listing([_reach(self.now) * self.now.asked.query])
        if self.starts(changes):
            yield self.finding(action, evidence, self.covering(changes))

    def pool(self) -> Iterator[ServerFinding]:
        server, pool, load = self.now.server, self.now.pool, self.load
        basis = pool_text(self.now, load)
        if pool.longest < server.max_model_len:
            shorter = {"max-model-len": pool.longest} if pool.longest > load.mean_tokens else {}
            wider = {"tensor-parallel-size": 2 * server.tensor_parallel}
            action = "The server may not start: the KV pool is below --max-model-len"
            yield self.finding(action, basis, shorter or (wider if self.starts(wider) else {}))
        elif (
            load.held_requests < min(server.max_num_seqs, load.clients)
            and server.kv_role != "producer"
        ):
            held = max(size_grid(max(load.held_requests, 1)))
            action = f"The KV pool holds {load.held_requests} requests, not {server.max_num_seqs}"
            evidence = (
                f"{basis} The rest wait, and {load.preemptions:,} were preempted and computed "
                f"again. More chips, or a higher --{UTILISATION_FLAG}, make room; or admit fewer."
            )
            changes = {"max-num-seqs": held}
            has_graphs = server.graph_mode != NO_GRAPHS and self.now.graphs_are_checked
            yield self.finding(action, evidence, self.covering(changes) if has_graphs else changes)
        if load.too_long:
            longest = max(load.too_long)
            action = f"--max-model-len rejects {len(load.too_long):,} of these requests"
            evidence = f"It is {server.max_model_len:,}, and the longest has {longest:,} tokens."
            longer = {"max-model-len": longest}
            if longest > pool.longest or not self.starts(longer):
                longer, evidence = {}, f"{evidence} The model or the KV pool cannot hold that."
            yield self.finding(action, evidence, longer)

    def cancelled(self) -> Iterator[ServerFinding]:
        command, server, rules = self.now.command, self.now.server, self.now.release.rules
        for name in JSON_FLAGS:
            given = command.all_of(name)
            if len({flag.spelling if flag.keys else index for index, flag in enumerate(given)}) > 1:
                parts = [replace(command, flags=(flag,)).mapping(name) for flag in given]
                kept = command.mapping(name)
                if dropped := {k: v for part in parts for k, v in part.items() if k not in kept}:
                    evidence = (
                        "vLLM does not merge a repeated JSON flag, nor dotted keys with a whole "
                        f"value. It drops {', '.join(dropped)[:200]}."
                    )
                    action = f"One --{name} cancels another: join them"
                    yield self.finding(action, evidence, {name: dropped | kept})
        for key in rules.piecewise_cancels if server.graph_mode in PIECEWISE_MODES else ():
            if command.key(ADDITIONAL, "ascend_compilation_config", key):
                evidence = f"Release {server.release} switches it off in mode {server.graph_mode}."
                changes = self.covering({_MODE: "FULL_DECODE_ONLY"})
                yield self.finding(f"Piecewise graphs cancel {key}", evidence, changes)
        if above := [size for size in self.now.asked.sizes or () if size > self.now.asked.budget]:
            action = f"The capture sizes from {min(above)} up are ignored"
            evidence = (
                f"--max-num-batched-tokens is {self.now.asked.budget}, and no step is larger."
            )
            yield self.finding(action, evidence, {"max-num-batched-tokens": max(above)})
        if server.max_num_seqs > _reach(self.now):
            action = f"The token budget holds {_reach(self.now)} decodes, not {server.max_num_seqs}"
            evidence = f"Each takes {self.now.asked.query} tokens with its drafts."
            budget = {"max-num-batched-tokens": server.max_num_seqs * self.now.asked.query}
            yield self.finding(action, evidence, self.covering(budget))

    def ignored(self) -> Iterator[ServerFinding]:
        command, release = self.now.command, self.now.release
        keys = release.rules.additional_keys
        for key in command.mapping(ADDITIONAL) if release.was_run else ():
            if key not in keys:
                close = suggest(key, sorted(keys))
                evidence = f"It is no key of --{ADDITIONAL} there"
                evidence += f"; {close}" if close.endswith("?") else "."
                action = f"vllm-ascend {release.name} ignores {key[:60]}"
                others = {k: v for k, v in command.mapping(ADDITIONAL).items() if k != key}
                yield self.finding(action, evidence, {ADDITIONAL: others})
        for name, key in release.rules.unread_variables.items():
            value = command.variable(name)
            if value and value.isdigit() and command.key(ADDITIONAL, *key.split(".")) is None:
                setting = bool(int(value)) if "scheduling" in key else int(value)
                action = f"vllm-ascend {release.rules.release} ignores {name}"
                evidence = f"The key {key} of --{ADDITIONAL} took its place."
                yield self.finding(action, evidence, {f"{ADDITIONAL}.{key}": setting})
        model, switches = self.now.model.architecture, self.now.server.switches
        is_forced = switches["prefix_caching"] or switches["chunked_prefill"]
        has_own_rules = model.is_hybrid or model.is_latent or model.why_unread
        if is_forced and not has_own_rules and command.integer("block-size") not in (None, 128):
            evidence = "With prefix caching or chunked prefill, blocks always have 128 tokens."
            yield self.finding("--block-size is ignored", evidence, {"block-size": 128})

    def padding(self) -> Iterator[ServerFinding]:
        now, server, steps = self.now, self.now.server, dict(self.load.decode_steps)
        if not (self.load.is_given and steps and server.capture_sizes):
            return
        top = _reach(now) * now.asked.query
        larger = [size for size in server.capture_sizes if size > top]  # for steps with prompts
        count = len(server.capture_sizes) - len(larger) + (top not in server.capture_sizes)
        multiple = max(now.asked.query, now.asked.multiple)
        changes = self.listing([*least_padding_sizes(steps, count, multiple, top), *larger])
        if not (cured := self.starts(changes)) or not _is_covered(cured):
            return
        tokens = sum(size * count for size, count in steps.items())
        before, after = (padding_tokens(steps, each.server.capture_sizes) for each in (now, cured))
        if before - after >= _LEAST_PADDING_SAVED * tokens:
            evidence = (
                f"Padding adds {before / tokens:.1%} to the tokens of this traffic's decode steps. "
                f"These {count} sizes add {after / tokens:.1%}."
            )
            yield self.finding("Capture the sizes that waste least on padding", evidence, changes)

    def collectives(self) -> Iterator[ServerFinding]:
        server, name = self.now.server, "HCCL_OP_EXPANSION_MODE"
        has_ranks = server.tensor_parallel > 1 or (
            server.expert_parallel and server.data_parallel > 1
        )
        if (
            has_ranks
            and self.now.model.chip.npu_arch == ARCH_A2
            and name not in self.now.command.environment
        ):
            evidence = "132 of the vendor's 154 benchmark servers do. We know of no measured gain."
            action = "Let the vector cores drive the collectives"
            yield self.finding(action, evidence, {name: "AIV"})


_GRAPH_MODES = ("PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")


def findings_of(
    now: Resolved, load: Load, resolve: Callable[[Changes], Resolved]
) -> tuple[ServerFinding, ...]:
    """Return the findings, the weightiest first. `resolve` resolves the command with changes."""
    check = _Check(now, load, resolve)
    has_decodes = now.graphs_are_checked and now.server.kv_role != "producer"
    return (
        *check.lost_flags(),
        *((*check.missing_graphs(), *check.slow_modes()) if has_decodes else ()),
        *check.pool(),
        *check.cancelled(),
        *check.ignored(),
        *(check.padding() if has_decodes else ()),
        *check.collectives(),
    )


def with_graphs(now: Resolved, resolve: Callable[[Changes], Resolved], changes: Changes) -> Changes:
    """Return the changes, with any capture sizes that their decode batches would lack."""
    return _Check(now, Load(0, 0, 0, {}, {}), resolve).covering(changes)


def pool_text(now: Resolved, load: Load) -> str:
    pool, server = now.pool, now.server
    tokens = "" if pool.tokens is None else f"{pool.tokens:,} tokens: "
    guess = f", if vLLM keeps {RESERVE_BYTES // GIB} GiB for itself"
    guess += " and the weights are W8A8" * now.model.deployment.w8a8
    return (
        f"The KV pool holds {tokens}{load.held_requests:,} requests of this traffic's mean "
        f"{load.mean_tokens:,} tokens, against --max-num-seqs {server.max_num_seqs}, or a largest "
        f"context of {pool.longest:,}{guess * (not pool.is_stated)}."
    )


def _reach(resolved: Resolved) -> int:
    """Return the largest decode batch that the two budgets allow."""
    return max(min(resolved.asked.max_num_seqs, resolved.asked.budget // resolved.asked.query), 1)


def _is_covered(resolved: Resolved) -> bool:
    graphs, mode = resolved.graphs, resolved.asked.mode
    largest = graphs.largest_batch if mode == "PIECEWISE" else graphs.largest_full_batch
    return mode == NO_GRAPHS or largest >= _reach(resolved)
