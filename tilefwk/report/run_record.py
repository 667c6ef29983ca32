"""What the store keeps of a report, so that a later view shows what the terminal did."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.report.notes import lacks_text, notes_of, verdict_of
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.workload import Workload
from tilefwk.workload.record import BusiestPipe

_FIELDS = [each.name for each in fields(KernelResult)]


def report_record(report: Report) -> dict[str, Any]:
    """Give a report as `save_results` takes it. A graph's kernels follow it as rows."""
    rows: list[dict[str, Any]] = []
    for kernel in (*report.kernels, *report.untimed):
        rows += [_row(each, len(rows) if each.graph else None) for each in kernel.rows]
    return report_words(report) | {"kernels": rows}


def report_words(report: Report) -> dict[str, Any]:
    """Give all of a report but its kernels, with the sentences that views print."""
    return report.to_json(kernels=[]) | {
        **report.profile_json(),
        "headlines": [
            asdict(each) | {"lacks": lacks_text(report, each)} for each in report.headlines
        ],
        "notes": [asdict(note) for note in notes_of(report)],
        "verdict": verdict_of(report),
    }


def input_record(workload: Workload, target: Target) -> dict[str, Any]:
    """Keep how to name the input, which may be gone or changed when its run is looked at."""
    return {"commands": asdict(Commands.of(workload, target))}


def _row(result: KernelResult, graph_position: int | None) -> dict[str, Any]:
    own = {name: getattr(result, name) for name in _FIELDS if name != "children"}
    return own | {
        "graph_position": graph_position,
        "other_names": "\n".join(result.other_names),
        "busiest_pipe": result.busiest_pipe and asdict(result.busiest_pipe),
        "route": result.route,
        "saved_us": result.saved_us,
    }


def stored_result(
    row: Mapping[str, Any], children: Sequence[Mapping[str, Any]] = ()
) -> KernelResult:
    """Read a row of a run back. `children` are the rows of a graph's kernels."""
    known = row["details"] | dict(row)
    own = {name: known[name] for name in _FIELDS if name in known}
    own = {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
    return replace(
        KernelResult(**own),
        gain_range=own["gain_range"] or None,
        other_names=tuple(row["other_names"].splitlines()),
        busiest_pipe=BusiestPipe(**pipe) if (pipe := own.get("busiest_pipe")) else None,
        children=tuple(
            replace(stored_result(each), count=each["count"] // row["count"]) for each in children
        ),
    )
