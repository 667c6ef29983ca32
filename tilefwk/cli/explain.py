"""`explain`."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typing_extensions import Unpack

from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show, write_file
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tilefwk.report.configs import ConfigResult
    from tilefwk.report.listing import Listed


@takes_flags(InputOptions)
def explain(
    path: options.Input,
    kernel: options.Kernel = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")
    ] = None,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    top: options.Top = options.DEFAULT_TOP,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Show where the time goes, or why one kernel has its tiling. It never writes to the store.

    In place of INPUT, the hash or the name of a stored entry will do, as for a Triton kernel.

    Example: tilefwk explain kernel_details.csv --soc 910B4 --kernel 3 --trace trace.json
    """
    from tilefwk.report.advice_view import advice_view
    from tilefwk.report.configs import config_results
    from tilefwk.report.explanation_view import pin_view
    from tilefwk.report.listing import find_kernel, list_kernels
    from tilefwk.report.overview import overview_json, report_on
    from tilefwk.report.pins import with_legal_pins
    from tilefwk.report.summary import overview
    from tilefwk.report.table import by_headroom
    from tilefwk.report.trace import chrome_trace
    from tilefwk.storage.database import Database

    request = Request(path, soc, inputs, assignments, calibration, toolchain)
    with Database(read_only=True) as database:
        workload, target = request.workload_or_entry(database)
        if (server := workload.server) and not workload.recording:
            from tilefwk.tuning.server.stored import measured_lines

            measured = tuple(measured_lines(database, path, inputs))
            workload = replace(workload, server=replace(server, measured=measured))
        workload, illegal = with_legal_pins(workload, target)
        listed = list_kernels(workload, target, database)
        if is_alone := kernel is None and len(listed) == 1 and not workload.profile:
            kernel = listed[0].index
        chosen = None if kernel is None else find_kernel(listed, kernel)
        configs = config_results(database, chosen.op, target, chosen.plan.tiling) if chosen else ()
    if trace:
        events = chrome_trace([chosen] if chosen else listed)
        write_file(trace, json.dumps(events, separators=(",", ":")).encode(), source=path)
        print(f"Wrote a simulated trace to {trace}; open it in Perfetto.", file=sys.stderr)

    if chosen:
        fields, parts = _one_kernel(chosen, configs)
        pin = illegal.get(chosen.index)
        fields |= {"soc": workload.chip.name, "illegal_pin": pin and asdict(pin)}
        parts = [*pin_view(pin), "", *parts] if pin else parts
        if is_alone:
            report = report_on(workload, target, listed, illegal)
            advice, fields = report.advice, {"stock_gain": report.stock_gain} | fields
            fields["advice"] = [asdict(each) for each in advice]
            parts = [*advice_view(advice, show_all=not top), *[""] * bool(advice), *parts]
        slowest = sorted(chosen.children, key=lambda child: -child.plan.time_us)
        following = [each.index for each in slowest[:1]]
    else:
        report = report_on(workload, target, listed, illegal)
        fields, parts = overview_json(report, illegal) if as_json else {}, overview(report, top)
        following = [each.index for each in by_headroom(report.rows)[:1]]
    if as_json:
        print_json(fields)
        return
    show(parts)
    if not chosen and any(each.plan.source == "default" for each in listed):
        show(["", "Next, to find gains that are ready to apply:", f"  {request.command('tune')}"])
        return
    for index in following:
        show(["", "Next:", f"  {request.command('explain', kernel=index)}"])


def _one_kernel(
    chosen: "Listed", configs: tuple["ConfigResult", ...]
) -> tuple[dict[str, Any], Iterable["RenderableType"]]:
    """Explain one kernel as JSON, and for the terminal."""
    from tilefwk.report.explanation import explain_graph, explain_kernel
    from tilefwk.report.explanation_view import graph_view, kernel_view
    from tilefwk.report.text import printable, tiling_text

    plan, name = chosen.plan, chosen.op.label
    if plan.composition is not None:
        graph = explain_graph(chosen, plan)
        return graph.to_json(), graph_view(graph)
    if plan.is_timed:
        explanation = explain_kernel(plan, chosen.result, configs)
        return explanation.to_json(), kernel_view(explanation)
    reason = "It has neither a cost model nor a measurement; `tilefwk tune --measure` times it."
    return chosen.result.to_json() | {"reasons": [reason]}, [
        printable(f"{name}: {tiling_text(plan.tiling)}"),
        reason,
    ]
