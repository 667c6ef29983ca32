"""A workload's results as one HTML file, from the dashboard's own views."""

import time
from collections.abc import Mapping, Sequence

from tilefwk.dashboard.rendering import render_text
from tilefwk.dashboard.roofline_plot import roofline_plot
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.report.listing import Listed
from tilefwk.report.overview import overview_of
from tilefwk.report.pins import IllegalPin
from tilefwk.report.roofline import roofline_points
from tilefwk.report.run_record import totals_of
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.workload import Workload


def report_html(
    workload: Workload, target: Target, listed: Sequence[Listed], illegal: Mapping[str, IllegalPin]
) -> str:
    overview = overview_of(workload, target, listed, illegal)
    results = tuple(each.result for each in listed if isinstance(each.result, KernelResult))
    report = Report(overview.soc, results, ())
    commands = Commands.of(workload, target)
    return render_text(
        "report.html",
        path=workload.path,
        made_at=time.time(),
        overview=overview,
        report=report,
        step_totals=totals_of(report.by_step or {"All kernels": report}),
        children={each.index: each.children for each in listed},
        plot=roofline_plot(list(roofline_points(listed, target))),
        commands=commands,
    )
