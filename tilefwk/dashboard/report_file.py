"""A workload's results as one HTML file, from the dashboard's own views."""

import time
from collections.abc import Mapping, Sequence

from tilefwk.dashboard.rendering import render_text
from tilefwk.dashboard.roofline_plot import roofline_plot
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.report.listing import Listed
from tilefwk.report.overview import report_on
from tilefwk.report.pins import IllegalPin
from tilefwk.report.roofline import roofline_points
from tilefwk.report.run_record import report_words
from tilefwk.report.stored_results import Row
from tilefwk.workload import Workload


def report_html(
    workload: Workload, target: Target, listed: Sequence[Listed], illegal: Mapping[str, IllegalPin]
) -> str:
    report = report_on(workload, target, listed, illegal)
    return render_text(
        "report.html",
        path=workload.path,
        made_at=time.time(),
        report=report,
        words=report_words(report),
        rows=[Row(each) for each in report.rows],
        plot=roofline_plot(list(roofline_points(listed, target))),
        commands=Commands.of(workload, target),
    )
