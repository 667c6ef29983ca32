"""A report as one HTML file. Its roofline plot is plain SVG, so that it needs no script."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tilefwk.dashboard.rendering import render_text
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.report.listing import Listed
from tilefwk.report.overview import report_on
from tilefwk.report.pins import IllegalPin
from tilefwk.report.roofline import RooflinePoint, roofline_points
from tilefwk.report.run_record import report_words
from tilefwk.report.stored_results import ResultRow
from tilefwk.workload import Workload

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 880, 14, 330
_INTENSITIES = (1 / 256, 64)
_SHARES = (1 / 4096, 2)
_RADII = (3, 18)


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
        rows=[ResultRow(each) for each in report.rows],
        plot=roofline_plot(list(roofline_points(listed, target))),
        commands=Commands.of(workload, target),
    )


def roofline_plot(points: Sequence[RooflinePoint]) -> dict[str, Any]:
    least, most = _INTENSITIES
    return {
        "frame": {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        "roof": " ".join(f"{_x(at)},{_y(min(at, 1))}" for at in (least, 1, most)),
        "x_ticks": [(_x(4.0**at), f"{4**at}" if at >= 0 else f"1/{4**-at}") for at in range(-4, 4)],
        "y_ticks": [(_y(10.0**at), f"{100 * 10.0**at:g}%") for at in range(-3, 1)],
        "dots": [_dot(point, points[0].total_us) for point in points],
    }


def _dot(point: RooflinePoint, most_us: float) -> dict[str, Any]:
    intensity = max(point.intensity, _INTENSITIES[0])
    smallest, largest = _RADII
    return {
        "point": point,
        "x": _x(intensity),
        "y": _y(min(intensity, 1) * point.efficiency),
        "radius": round(max(largest * math.sqrt(point.total_us / most_us), smallest), 1),
    }


def _x(intensity: float) -> float:
    return _scaled(intensity, _INTENSITIES, _LEFT, _RIGHT)


def _y(share: float) -> float:
    return _scaled(share, _SHARES, _BOTTOM, _TOP)


def _scaled(value: float, span: tuple[float, float], start: int, end: int) -> float:
    least, most = span
    place = math.log(min(max(value, least), most) / least, most / least)
    return round(start + place * (end - start), 1)
