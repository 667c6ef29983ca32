"""A report's kernels in order of weight, and as rows for Prefect's table artifact."""

from typing import Any

from tilefwk.report.text import gain_text, printable, tiling_text
from tilefwk.serving.plans.results import KernelResult, Report

_MOST_ARTIFACT_ROWS = 200  # the store has them all


def by_weight(report: Report) -> list[KernelResult]:
    return sorted(report.kernels, key=lambda kernel: -kernel.count * kernel.default_us)


def artifact_rows(report: Report) -> list[dict[str, Any]]:
    return [
        {
            "kernel": printable(kernel.name),
            "count": kernel.count,
            "source": kernel.source,
            "timing": kernel.timing,
            "default_us": round(kernel.default_us, 2),
            "time_us": round(kernel.time_us, 2),
            "gain": gain_text(kernel),
            "apply": kernel.route,
            "tiling": tiling_text(kernel.tiling),
            "hash": kernel.hash,
        }
        for kernel in by_weight(report)[:_MOST_ARTIFACT_ROWS]
    ]
