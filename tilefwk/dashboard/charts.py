"""Plotly figures, as the plain data that its script takes. static/dashboard.js adds the theme."""

import html
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import accumulate, cycle
from typing import Any

from tilefwk.dashboard.landscape import Landscape
from tilefwk.dashboard.timeline import Bar
from tilefwk.report.explanation import Explanation
from tilefwk.report.text import tiling_text, time_text
from tilefwk.serving.plans.results import KernelResult
from tilefwk.storage.browsing import Fields
from tilefwk.storage.search_record import SearchRecord

_GREY, _BLUE, _GREEN, _AMBER = "#a3aec2", "#4f7cf7", "#22b89a", "#f2a93b"
_PALETTE = (_BLUE, _GREEN, _AMBER, "#a474e8", "#ec6f8b", "#3fb6dd", "#9bb83d", "#b98458")
_SOURCES = {
    "cache": ("exact hit", _GREEN),
    "neighbor": ("miss: neighbour's tiling", _AMBER),
    "default": ("miss: default tiling", _GREY),
}
_GRAPH_MODES = {
    "FULL": ("full graph", _GREEN),
    "PIECEWISE": ("piecewise graph", _BLUE),
    "NONE": ("no graph", _AMBER),
}
_ORIGINS = {"start": _GREY, "pgo": _AMBER, "optuna": _BLUE, "refine": _GREEN}
_TOP_DOWN = {"autorange": "reversed", "showgrid": False, "zeroline": False}
_LONGEST_LABEL = 34
_MOST_TRIALS = 2000


def hit_rate(series: Sequence[Fields]) -> Fields:
    moments = [f"{datetime.fromtimestamp(step['at'], UTC):%Y-%m-%d %H:%M}" for step in series]
    bars = [
        _trace("bar", name, color, x=moments, y=[s["by_source"].get(source, 0) for s in series])
        for source, (name, color) in _SOURCES.items()
    ]
    rates = [step["hit_rate"] for step in series]
    line = _trace("scatter", "hit rate", _BLUE, x=moments, y=rates, yaxis="y2")
    share = {"overlaying": "y", "side": "right", "range": [0, 1.05], "tickformat": ".0%"}
    return _figure(
        [*bars, line | {"mode": "lines+markers"}],
        "UTC",
        "lookups",
        barmode="stack",
        hovermode="x unified",
        yaxis2=share | {"showgrid": False, "zeroline": False, "dtick": 0.25},
    )


def steps_over_time(periods: Sequence[Fields]) -> Fields:
    """Chart a server's decode steps over its load, without which their times say little."""
    moments = [f"{datetime.fromtimestamp(each['at'], UTC):%Y-%m-%d %H:%M:%S}" for each in periods]
    lines = [
        _trace("scatter", name, color, x=moments, y=[each[field] / 1000 for each in periods])
        | {"mode": "lines+markers", "hovertemplate": "%{y:,.1f} ms"}
        for name, color, field in (
            ("median", _BLUE, "median_us"),
            ("slowest tenth", _AMBER, "slow_us"),
        )
    ]
    load = _trace("scatter", "requests a step", _GREY, x=moments, yaxis="y2", mode="lines+markers")
    load |= {"y": [round(each["mean_requests"], 1) for each in periods], "line": {"dash": "dot"}}
    right = {"overlaying": "y", "side": "right", "showgrid": False, "rangemode": "tozero"}
    right["tickmode"] = "auto"
    figure = _figure([*lines, load], "UTC", "ms, measured", hovermode="x unified", yaxis2=right)
    figure["layout"]["yaxis"]["rangemode"] = "tozero"
    return figure


def steps_by_size(rows: Sequence[Fields]) -> Fields:
    """Chart the decode steps of each graph mode, so that a batch without a graph stands out."""
    lines = []
    for mode, (name, color) in _GRAPH_MODES.items():
        if own := [row for row in rows if row["graph_mode"] == mode]:
            sizes = [round(row["mean_requests"], 1) for row in own]
            lines.append(
                _trace("scatter", name, color, x=sizes, y=[row["median_us"] / 1000 for row in own])
                | {"mode": "lines+markers", "hovertemplate": "%{x} requests: %{y:,.1f} ms"}
            )
    figure = _figure(lines, "requests", "ms, measured median", showlegend=True)
    figure["layout"]["yaxis"]["rangemode"] = "tozero"
    return figure


def heaviest(rows: Sequence[KernelResult]) -> Fields:
    """Chart kernels of one timing over all their launches, before and after their routes."""
    places, timing = list(range(len(rows))), rows[0].timing  # names may repeat
    bars = [
        _trace("bar", name, color, x=times_us, y=places)
        | {"orientation": "h", "hovertemplate": f"%{{x:,.1f}} µs {timing}"}
        for name, color, times_us in (
            ("default", _GREY, [row.total_us for row in rows]),
            ("applied", _BLUE, [row.total_us - row.saved_us for row in rows]),
        )
    ]
    figure = _figure(bars, f"µs over all launches, {timing}", "", height=100 + 28 * len(rows))
    figure["layout"]["xaxis"]["tickformat"] = ",~r"
    labels = [_label(row.name) for row in rows]
    figure["layout"]["yaxis"] |= {"tickvals": places, "ticktext": labels} | _TOP_DOWN
    return figure


def core_load(explanation: Explanation) -> Fields:
    bars = [
        _trace("bar", name, color, y=anatomy.core_us)
        | {"hovertemplate": "core %{x}: %{y:,.2f} µs simulated"}
        for name, color, anatomy in (
            ("default", _GREY, explanation.default),
            ("tuned", _BLUE, explanation.chosen),
        )
    ]
    return _figure(bars, f"{explanation.chosen.core_type} core", "µs, simulated")


def keys_per_core(explanation: Explanation) -> Fields:
    bars = [
        _trace("bar", name, color, y=anatomy.keys_per_core)
        | {"hovertemplate": "core %{x}: %{y:,} keys"}
        for name, color, anatomy in (
            ("before", _GREY, explanation.default),
            ("after", _BLUE, explanation.chosen),
        )
    ]
    return _figure(bars, "core", "keys")


def pipe_timeline(timelines: Mapping[str, Sequence[Bar]]) -> Fields:
    laned = [(f"{name} · {bar.pipe}", bar) for name, bars in timelines.items() for bar in bars]
    traces = []
    for stage, color in zip(dict.fromkeys(bar.stage for _, bar in laned), cycle(_PALETTE)):
        lanes, bars = zip(*((lane, bar) for lane, bar in laned if bar.stage == stage), strict=True)
        trace = _trace("bar", stage, color, x=[bar.busy_us for bar in bars], y=lanes)
        traces.append(
            trace
            | {
                "base": [bar.start_us for bar in bars],
                "orientation": "h",
                "marker": {"color": color, "opacity": [0.6 if b.steps > 1 else 1 for b in bars]},
                "customdata": [[bar.busy_us, bar.steps] for bar in bars],
                "hovertemplate": "%{customdata[0]:,.2f} µs simulated, steps: %{customdata[1]:,}",
            }
        )
    order = list(dict.fromkeys(lane for lane, _ in laned))
    figure = _figure(traces, "µs from the launch, simulated", "", barmode="overlay", bargap=0.25)
    figure["layout"]["height"] = 100 + 25 * len(order)
    figure["layout"]["xaxis"]["rangemode"] = "tozero"
    figure["layout"]["yaxis"] |= {"categoryarray": order} | _TOP_DOWN
    return figure


def search_history(search: SearchRecord, timing: str) -> Fields | None:
    timed = [trial for trial in search.trials if trial["time_us"]][-_MOST_TRIALS:]
    if not timed:
        return None
    points = []
    for origin in dict.fromkeys(trial.get("origin", "trial") for trial in timed):
        own = [
            (n, each) for n, each in enumerate(timed, 1) if each.get("origin", "trial") == origin
        ]
        points.append(
            _trace("scatter", _label(origin), _ORIGINS.get(origin, _BLUE))
            | {
                "mode": "markers",
                "x": [number for number, _ in own],
                "y": [trial["time_us"] for _, trial in own],
                "text": [_tiling_lines(trial["tiling"]) for _, trial in own],
                "hovertemplate": f"%{{y:,.2f}} µs {timing}<br>%{{text}}",
            }
        )
    best_us = list(accumulate((trial["time_us"] for trial in timed), min))
    best = _trace("scatter", "best so far", _GREEN, x0=1, y=best_us, mode="lines", hoverinfo="skip")
    best["line"] = {"shape": "hv", "width": 1.5}
    figure = _figure([best, *points], "kept trial", f"µs, {timing}")
    if max(trial["time_us"] for trial in timed) > 10 * best_us[-1]:
        figure["layout"]["yaxis"] |= {"type": "log", "dtick": "D2"}
    return figure


def thresholds(landscape: Landscape) -> Fields:
    """Coloured against the default on a scale of at least ±20%, so that a tie looks like one."""
    changes = [[time_us / landscape.default_us - 1 for time_us in row] for row in landscape.time_us]
    reach = min(max(0.2, *(abs(change) for row in changes for change in row)), 1.0)
    heatmap = {
        "type": "heatmap",
        "x": landscape.corenum_thresholds,
        "y": landscape.ub_thresholds,
        "z": changes,
        "zmin": -reach,
        "zmax": reach,
        "xgap": 2,
        "ygap": 2,
        "colorscale": [[0, _GREEN], [0.5, "#e8ecf3"], [1, "#ec6f5b"]],
        "colorbar": {"tickformat": "+.0%", "thickness": 10, "outlinewidth": 0},
        "text": [list(map(time_text, row)) for row in landscape.time_us],
        "texttemplate": "%{text}",
        "textfont": {"size": 10, "color": "#1a2236"},
        "hovertemplate": "UB %{y}%, cores %{x}%<br>%{text} µs simulated<extra></extra>",
    }
    figure = _figure([heatmap], "att_corenum_threshold", "att_ub_threshold")
    for axis in ("xaxis", "yaxis"):
        figure["layout"][axis] |= {"type": "category", "showgrid": False, "ticks": ""}
    return figure


def _trace(form: str, name: str, color: str, **fields: Any) -> Fields:
    return {"type": form, "name": name, "marker": {"color": color}, **fields}


def _figure(traces: Iterable[Fields], x_title: str, y_title: str, **layout: Any) -> Fields:
    axes = {"xaxis": {"title": {"text": x_title}}, "yaxis": {"title": {"text": y_title}}}
    return {"data": list(traces), "layout": axes | layout}


def _label(name: str) -> str:
    """Plotly reads tags and links in a label, so a name is escaped."""
    short = name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"
    return html.escape(short, quote=False)


def _tiling_lines(tiling: Mapping[str, object]) -> str:
    return "<br>".join(_label(tiling_text({name: value})) for name, value in tiling.items())
