"""What `tune-server` returns. All but its starts is stored, so a repeat says the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.settings import CPU
from tilefwk.serving.plans.results import Report
from tilefwk.space import Tiling
from tilefwk.tuning.device.loop import DeviceOutcome
from tilefwk.tuning.device.runs import Runs, without_other_devices
from tilefwk.tuning.server.runner import agreement
from tilefwk.tuning.server.search import Search
from tilefwk.tuning.server.space import ServerSpace


@dataclass(frozen=True)
class ServerResult:
    settings: dict[str, Any]  # that change, by flag; None removes one
    measured_on: str  # `cpu`, or the NPU's name
    is_confirmed: bool  # the winner is faster beyond chance
    is_within_limits: bool
    agreement: float | None  # the share of its answers that begin as the script's own do
    worth: dict[str, float | None]  # the gain of each setting, where the runs tell it
    trials: list[dict[str, Any]]  # a row for each server that has run
    notes: list[str]  # the verdict first
    starts: int  # of this call
    script: str = field(repr=False)  # the user's own, with those settings
    report: Report = field(repr=False)  # with the server as its one kernel

    @property
    def gain(self) -> float:
        return self.report.kernels[0].gain

    @property
    def timing(self) -> str:
        return self.report.timing

    def to_json(self) -> dict[str, Any]:
        own = {name: each for name, each in vars(self).items() if name not in ("script", "report")}
        kernel = self.report.kernels[0]
        return own | {
            "gain": self.gain,
            "timing": self.timing,
            "tokens_per_second": 1e6 / kernel.time_us,
            "baseline_tokens_per_second": 1e6 / kernel.default_us,
            "soc": self.report.soc,
            "hash": kernel.hash,
            "warnings": list(self.report.warnings),
        }


def result_fields(
    space: ServerSpace, runs: Runs, search: Search, outcome: DeviceOutcome
) -> dict[str, Any]:
    """Returns the fields of a `ServerResult` that a search decides."""
    winner, template = outcome.winner, space.template
    told = zip(template.parameters, winner.tiling, search.worths(winner.tiling), strict=True)
    worths = {parameter.name: worth for parameter, value, worth in told if value}
    if len(worths) == 1:  # its confirmation tells it best
        worths = dict.fromkeys(worths, (winner.gain, winner.noise))
    tilings = (tiling_of(template, each.tiling) for each in runs.measurements if each.has_run)
    fields = {
        "settings": dict(space.changes(winner.tiling)),
        "measured_on": template.op.device,
        "is_confirmed": winner.is_faster,
        "is_within_limits": search.is_within_limits(winner.tiling),
        "agreement": _agreement(runs, winner.tiling, winner.baseline),
        "worth": {name: each and each[0] for name, each in worths.items()},
        "trials": [_row(space, runs, search, outcome, each) for each in tilings if each],
    }
    return fields | {"notes": list(_notes(space, runs, outcome, fields, worths))}


def _agreement(runs: Runs, tiling: Tiling, baseline: Tiling) -> float | None:
    return agreement(runs.measurement(tiling).figures, runs.measurement(baseline).figures)


def _row(
    space: ServerSpace, runs: Runs, search: Search, outcome: DeviceOutcome, tiling: Tiling
) -> dict[str, Any]:
    known = without_other_devices(runs.measurement(tiling))
    figures = {} if known.failure else known.figures
    results = {
        f"out: {known.failure}": known.failure,
        "over a limit": not search.is_within_limits(tiling),
        "winner": tiling == outcome.winner.tiling,
        "cut short": any(figures.get("cut_short", ())),
        "timed": True,
    }
    return {
        "settings": space.spelled(tiling),
        "runs": len(known.all_samples_us) + bool(known.failure),
        "tokens_per_second": 1e6 / median(known.all_samples_us) if figures else None,
        **{name: median(figures[name]) if figures else None for name in ("tpot_ms", "ttft_ms")},
        "agreement": _agreement(runs, tiling, outcome.winner.baseline) if figures else None,
        "result": next(text for text, holds in results.items() if holds),
    }


def _notes(
    space: ServerSpace,
    runs: Runs,
    outcome: DeviceOutcome,
    fields: dict[str, Any],
    worths: dict[str, tuple[float, float] | None],
) -> Iterator[str]:
    winner, cpu = outcome.winner, " on the CPU" * (fields["measured_on"] == CPU)
    speeds = f"from {1e6 / winner.baseline_us:,.1f} to {1e6 / winner.time_us:,.1f} tokens/s"
    if winner.is_faster:
        yield f"Confirmed: {winner.gain:.2f}x, {speeds}, measured{cpu} in fresh starts."
    elif fields["settings"]:
        yield f"The script breaks a limit. These settings keep it, {speeds}, measured{cpu}."
    else:
        yield f"No gain was confirmed{cpu}, so the script stays as it is."
        if not fields["trials"][1:]:
            yield "Nothing else ran: the budget was too short, or no candidate is another server."
        for each in outcome.comparisons:
            if each.gain > 1 + each.noise:
                yield (
                    f"{space.spelled(each.tiling)} was {each.gain:.2f}x as fast, which may be "
                    "chance; more --starts could tell."
                )
    if not fields["is_within_limits"]:
        yield "Nothing that ran keeps the limits; try fewer --clients, or more chips."
    if fields["settings"]:
        yield f"Change: {space.spelled(winner.tiling)}"
        if told := [f"{name} {w[0]:.2f}x ± {w[1]:.0%}" for name, w in worths.items() if w]:
            yield f"Worth of each setting: {', '.join(told)}."
        if untold := [name for name, worth in worths.items() if not worth]:
            yield f"The runs do not tell the worth of {', '.join(untold)}."
        own = _agreement(runs, winner.baseline, winner.baseline)
        beside = "" if own is None else f", and {own:.0%} between two starts of the script"
        yield f"{fields['agreement'] or 0:.0%} of the answers begin as the script's do{beside}."
    if any(name.startswith("spec") for name in fields["settings"]):
        yield "The prompts are random tokens, so check the drafts' gain on your own text."
