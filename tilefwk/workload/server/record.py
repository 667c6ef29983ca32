"""A server's resolved settings, with what a reader found out about them."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

NO_GRAPHS = "NONE"
DECODE_STEP = "decode"  # the names of a server's two kinds of step
PROMPT_STEP = "prefill"  # it holds a prompt, beside any decodes
CAPTURE_STEP = "start-up"  # the shapes that a server can launch, but that its run lacks

PARTS = ("attention", "matmuls", "collectives", "other")
STEP_ERROR = 0.19  # the median error of a whole step, from docs/accuracy.md

Changes = Mapping[str, Any]
"""New values by flag without its dashes, by `flag.key.key`, or by VARIABLE. None removes one."""


@dataclass(frozen=True)
class ServerFinding:
    """Something to change in a serve command."""

    action: str
    evidence: str
    changes: Changes = field(default_factory=dict, hash=False)
    command: str | None = None  # the changes as flags, which win if they are added at the end


@dataclass(frozen=True)
class WholeRun:
    """What the workload's counts add up to, over all data-parallel ranks."""

    traffic: str  # where the requests came from, in words
    requests: int
    clients: int  # of the whole server
    output_tokens: int
    steps: int
    decode_steps: int  # those without a prompt
    mean_batch: float  # the requests of a decode step
    tokens_a_step: float = 1  # that a decode step adds to each answer
    lacks: tuple[str, ...] = ()  # the ops that its steps launch, but that have no time
    parts: tuple[str, ...] = field(default=(), repr=False)  # for each op, one of PARTS


@dataclass(frozen=True)
class RunTimes:
    """The device's simulated times. The host's come on top, so a server is seldom faster."""

    token_us: float | None  # of a decode step at the mean batch, for each token that it adds
    token_with_prompts_us: float  # with the steps that hold prompts shared out
    tokens_per_second: float  # of output, on the whole server
    shares: Mapping[str, float] = field(hash=False)  # of the run, by part
    error: float = STEP_ERROR


@dataclass(frozen=True)
class Server:
    """Equal for two commands whose settings resolve alike."""

    release: str
    tensor_parallel: int
    data_parallel: int
    expert_parallel: bool
    max_num_seqs: int
    max_num_batched_tokens: int
    draft_tokens: int
    graph_mode: str
    capture_sizes: tuple[int, ...]
    largest_captured_batch: int  # the most decode requests that run in any graph
    kv_pool_tokens: int | None  # of one data-parallel rank
    max_model_len: int = 0
    pipeline_parallel: int = 1
    draft_method: str = ""
    async_scheduling: bool = True
    kv_role: str = ""  # `producer` or `consumer`, where prefill and decode are split
    why_unordered: str = ""  # a clause; empty if the plugin's orders reach this server
    switches: Mapping[str, int] = field(default_factory=dict, hash=False)

    why_no_bank: str = field(default="", compare=False)  # a clause, as for the order
    release_origin: str = field(default="", compare=False)
    findings: tuple[ServerFinding, ...] = field(default=(), compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was assumed, in sentences
    measured: tuple[str, ...] = field(default=(), compare=False)  # `tune-server`'s verdicts on it
    warnings: tuple[str, ...] = field(default=(), compare=False)  # guesses that may change all
    run: WholeRun | None = field(default=None, compare=False)
    times: RunTimes | None = field(default=None, compare=False)  # only in a report

    def padded(self, tokens: int, is_decode: bool) -> int | None:
        """Return the size of the graph that runs a step, or None if it runs eagerly."""
        if is_decode and tokens > self.largest_captured_batch * (1 + self.draft_tokens):
            return None
        if not is_decode and self.graph_mode == "FULL_DECODE_ONLY":
            return None
        index = bisect_left(self.capture_sizes, tokens)
        return self.capture_sizes[index] if index < len(self.capture_sizes) else None

    def timed(self, spent_us: Sequence[tuple[str, float]]) -> "Server":
        """Return the server with its run's times, given each op's step and its time in the run."""
        if not (run := self.run) or len(spent_us) != len(run.parts):
            return self
        by_part, decode_us = dict.fromkeys(PARTS, 0.0), 0.0
        for part, (step, time_us) in zip(run.parts, spent_us, strict=True):
            by_part[part] += time_us * (step != CAPTURE_STEP)
            decode_us += time_us * (step == DECODE_STEP)
        if not (total_us := sum(by_part.values())):
            return self
        times = RunTimes(
            decode_us / run.decode_steps / run.tokens_a_step if run.decode_steps else None,
            total_us / run.steps / run.tokens_a_step,
            run.output_tokens * self.data_parallel / total_us * 1e6,
            {part: time_us / total_us for part, time_us in by_part.items()},
        )
        return replace(self, times=times)

    @property
    def text(self) -> str:
        """Return one line for each statement, with the weightiest first."""
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield from self.measured
        if (run := self.run) and (times := self.times):
            with_prompts = f"{times.token_with_prompts_us / 1000:,.1f} ms"
            floor = f"A step takes the device {with_prompts}"
            if times.token_us:
                floor = (
                    f"A token takes the device {times.token_us / 1000:,.1f} ms at the mean batch "
                    f"of {run.mean_batch:,.1f}, or {with_prompts} with the prompts between"
                )
            if self.draft_tokens:
                floor += f", if a step gives {run.tokens_a_step:g} tokens"
            if run.lacks:
                floor += f", without the skipped {' and '.join(run.lacks[:3])}"
            shares = ", ".join(f"{name} {times.shares[name]:.0%}" for name in PARTS[:-1])
            yield (
                f"{floor}: a simulated floor, with a median error of {times.error:.0%}. "
                f"Shares of the run: {shares}."
            )
        if run:
            yield (
                f"vllm-ascend {self.release}{self.release_origin and f' ({self.release_origin})'} "
                f"serves {run.requests:,} requests of {run.traffic} to {run.clients:,} "
                f"client{'s' * (run.clients != 1)}."
            )
        for route, reason in (("order", self.why_unordered), ("bank", self.why_no_bank)):
            if reason:
                yield f"No {route} reaches this server: {reason}."
        yield from self.notes

    def to_json(self) -> dict[str, Any]:
        fields = asdict(replace(self, findings=()))  # a report has them as advice
        del fields["findings"], fields["warnings"]
        if self.run:
            del fields["run"]["parts"]
        texts = {"notes": list(self.notes), "measured": list(self.measured)}
        return fields | {"capture_sizes": list(self.capture_sizes), **texts}
