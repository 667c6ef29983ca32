"""Templates, and the filters through which they print figures. Every value is escaped."""

import json
import re
import time
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tilefwk.report import table, text
from tilefwk.report.advice_view import ready_actions, saving_text
from tilefwk.report.notes import total_gain_text
from tilefwk.serving.plans.advice import Advice
from tilefwk.serving.plans.routes import ROUTES

PLOTLY_SCRIPT = files("plotly") / "package_data" / "plotly.min.js"
_SECONDS_IN = {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_LAST_MOMENT = 2**35  # far ahead, and still a date that Python can print


def render_text(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(**values)


def _style_sheet() -> Markup:
    """Read our own file, which needs no escaping."""
    return Markup((files("tilefwk.dashboard") / "static" / "style.css").read_text("utf-8"))


@cache
def _map_style_ids() -> list[str]:
    """Plotly inlines a style sheet for maps, which our policy forbids, unless its id is taken."""
    found = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', PLOTLY_SCRIPT.read_bytes())
    return [each.decode() for each in found]


def _long_time(time_us: float) -> str:
    """Print a sum of kernel times, in the unit that suits it."""
    for unit, size_us in (("s", 1e6), ("ms", 1e3)):
        if time_us >= size_us:
            return f"{text.time_text(time_us / size_us)} {unit}"
    return f"{text.time_text(time_us)} µs"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1024:,.1f} KiB" if size_bytes >= 1024 else f"{size_bytes} B"


def _duration(seconds: float) -> str:
    unit = next((unit for unit, size in _SECONDS_IN.items() if seconds >= size), "s")
    return f"{seconds / _SECONDS_IN[unit]:.0f} {unit}"


def _relative(moment: float) -> str:
    ahead = moment - time.time()
    return f"in {_duration(ahead)}" if ahead >= 1 else f"{_duration(abs(ahead))} ago"


def _utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(min(max(moment, 0), _LAST_MOMENT), UTC):%Y-%m-%d %H:%M:%S} UTC"


_environment = Environment(
    loader=PackageLoader("tilefwk.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals |= {
    "table": table,
    "ready_actions": ready_actions,
    "saving_text": saving_text,
    "total_gain_text": total_gain_text,
    "range_text": text.range_text,
    "ratio_text": text.ratio_text,
    "gain_text": text.gain_text,
    "style_sheet": _style_sheet,
    "map_style_ids": _map_style_ids,
    "all_routes": ROUTES,
}
_environment.filters |= {
    "advice": lambda stored: [Advice(**each) for each in stored or ()],
    "us": text.time_text,
    "tiling": text.tiling_text,
    "counted": text.counted,
    "plain": lambda value: value if isinstance(value, str) else json.dumps(value),
    "number": "{:,}".format,
    "file_name": lambda path: PurePath(path).name or path,
    "long_time": _long_time,
    "size": _size,
    "gigabytes": lambda size_bytes: f"{size_bytes / 1e9:,.1f} GB",
    "duration": _duration,
    "relative": _relative,
    "utc": _utc,
}
