"""What a server's own steps measured, and what that shows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tilefwk.workload.server.record import ServerFinding
from tilefwk.workload.server.verdict import Verdict

HOST_RATIO = 1.5  # of a measured step to the device's time: past twice the model's median error
_LEAST_SHARE = 0.05  # of the time, in steps that wait for the host
_MOST_SIZES = 12


@dataclass(frozen=True)
class MeasuredSteps:
    """The decode steps of like size and one graph mode, or else all steps with a prefill."""

    most_requests: int  # 0 for those with a prefill
    graph_mode: str  # in which they ran; empty for those with a prefill
    steps: int
    mean_requests: float
    mean_keys: float  # of a request
    tokens: int
    padded_tokens: int
    time_us: float  # of all together
    median_us: float
    slow_us: float  # nine steps in ten are faster
    device_us: float | None = None  # simulated, for one step in vLLM's own order

    @property
    def has_prefill(self) -> bool:
        return not self.most_requests

    @property
    def usual_us(self) -> float:
        """Gives the time to set beside `device_us`. Prompts differ, so theirs is a mean."""
        return self.time_us / self.steps if self.has_prefill else self.median_us

    @property
    def waits_for_host(self) -> bool:
        return bool(self.device_us and self.usual_us > HOST_RATIO * self.device_us)

    @property
    def label(self) -> str:
        if self.has_prefill:
            return "with a prefill"
        graph = "no graph" if self.graph_mode == "NONE" else f"{self.graph_mode.lower()} graph"
        return f"batch of {self.mean_requests:.0f}, {graph}"

    @property
    def brief(self) -> str:
        size = "with a prefill" if self.has_prefill else f"{self.mean_requests:.0f}"
        size += " (no graph)" * (self.graph_mode == "NONE")
        simulated = f"{self.device_us / 1000:,.1f}" if self.device_us else "unknown"
        return f"{size}: {self.usual_us / 1000:,.1f} / {simulated}"

    @property
    def text(self) -> str:
        simulated = f", {_ms(self.device_us)} simulated on the device" if self.device_us else ""
        return f"{self.label}: {self.steps:,} steps, {_ms(self.usual_us)} measured{simulated}."


@dataclass(frozen=True)
class Slowdown:
    """Decode steps that take longer than they did, at the same sizes and no longer contexts."""

    since: float
    old_us: float
    new_us: float
    most_requests: int  # of the steps that lost most
    changes: tuple[str, ...]  # of the release or the settings, in words

    @property
    def change_percent(self) -> float:
        return 100 * (self.new_us / self.old_us - 1)

    @property
    def text(self) -> str:
        changed = f" What changed: {'; '.join(self.changes)}." * bool(self.changes)
        return (
            f"takes {self.change_percent:.1f}% more time a decode step than before, at equal load: "
            f"{_ms(self.new_us)} against {_ms(self.old_us)}, measured.{changed}"
        )


@dataclass(frozen=True)
class Recording:
    key: str  # of its row in the store
    name: str
    steps: int
    tokens: int  # all that were scheduled
    median_step_us: float
    drafts: int
    accepted_drafts: int
    by_size: tuple[MeasuredSteps, ...]
    trial: Verdict | None  # the newest
    is_trying: bool = False  # whether the server runs with TILEFWK_ORDER=auto
    slowdown: Slowdown | None = None
    op_rows: tuple[int, ...] = field(default=(), repr=False)  # for each op, its row of `by_size`

    def timed(self, ops_us: Sequence[float]) -> "Recording":
        """Adds the device's times, given what each op of the workload takes in all its launches."""
        if not ops_us or len(ops_us) != len(self.op_rows):
            return self
        totals_us = Counter[int]()
        for row, op_us in zip(self.op_rows, ops_us, strict=True):
            totals_us.update({row: op_us})
        rows = enumerate(self.by_size)
        timed = (replace(each, device_us=totals_us[at] / each.steps) for at, each in rows)
        return replace(self, by_size=tuple(timed))

    @property
    def time_us(self) -> float:
        return sum(each.time_us for each in self.by_size)

    @property
    def host_finding(self) -> ServerFinding | None:
        """Names the steps that take far longer than their kernels. It needs the device's times."""
        waiting = [each for each in self.by_size if each.waits_for_host]
        if sum(each.time_us for each in waiting) < _LEAST_SHARE * self.time_us or not waiting:
            return None
        worst = max(waiting, key=lambda each: each.time_us)
        share = sum(each.time_us for each in waiting) / self.time_us
        if worst.graph_mode in ("NONE", "PIECEWISE"):
            cure = "A full graph for these steps would spare the host its launches."
        else:
            cure = "A profile of the server shows where the device is idle."
        evidence = (
            f"Steps with {share:.0%} of the time take over {HOST_RATIO} times what the device "
            f"needs. Most is in these: {worst.text} {cure}"
        )
        return ServerFinding("Steps wait for the host", evidence)

    @property
    def trial_text(self) -> str:
        if self.trial:
            return self.trial.sentence
        return "The order's trial has no verdict yet." * self.is_trying

    @property
    def text(self) -> str:
        """Gives one line for each statement. The sizes that take most time are listed."""
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        accepted = f"; {self.accepted_drafts / max(self.drafts, 1):.0%} of the drafts were accepted"
        yield (
            f"{self.steps:,} steps of {self.tokens:,} tokens in all, with a measured median of "
            f"{_ms(self.median_step_us)}{accepted * bool(self.drafts)}. {self.trial_text}"
        ).strip()
        largest = sorted(self.by_size, key=lambda each: -each.time_us)[:_MOST_SIZES]
        if sizes := [each.brief for each in self.by_size if each in largest]:
            listed = "; ".join(sizes)
            yield f"ms a step by batch size, measured / simulated on the device: {listed}."

    @property
    def regression(self) -> dict[str, Any] | None:
        """Gives the slowdown in the form of the regression alarm's findings."""
        if not (found := self.slowdown):
            return None
        return {
            "server": self.key,
            "old": self.name,
            "new": self.name,
            "old_us": found.old_us,
            "new_us": found.new_us,
            "change_percent": found.change_percent,
            "change_us": found.new_us - found.old_us,
            "kernel": f"decode steps of up to {found.most_requests} requests",
            "hash": None,
            "text": f"Regression: the server {self.name} {found.text}",
        }

    @property
    def warnings(self) -> tuple[str, ...]:
        return (self.regression["text"],) if self.regression else ()

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "op_rows"}
        return fields | {
            "by_size": [
                asdict(each)
                | {"has_prefill": each.has_prefill, "waits_for_host": each.waits_for_host}
                for each in self.by_size
            ],
            "trial": self.trial and self.trial.to_json(),
            "slowdown": self.slowdown and asdict(self.slowdown),
        }


def _ms(time_us: float) -> str:
    return f"{time_us / 1000:,.{1 if time_us >= 1000 else 3}f} ms"
