"""A report of what the store holds for a workload, with its advice. Nothing is written."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from tilefwk.kinds.target import Target
from tilefwk.report.advice.ranking import advice_for
from tilefwk.report.listing import Listed, results_of
from tilefwk.report.pins import IllegalPin
from tilefwk.report.table import by_headroom
from tilefwk.serving.plans.advice import Advice
from tilefwk.serving.plans.results import Report
from tilefwk.serving.reporting import report_from
from tilefwk.workload import Workload


def report_on(
    workload: Workload, target: Target, listed: Sequence[Listed], illegal: Mapping[str, IllegalPin]
) -> Report:
    results = [
        replace(each, caveats=(pin.text, *each.caveats))
        if (pin := illegal.get(each.index))
        else each
        for each in results_of(listed)
    ]
    return replace(report_from(workload, results), advice=advice_on(workload, target, listed))


def advice_on(workload: Workload, target: Target, listed: Sequence[Listed]) -> tuple[Advice, ...]:
    served = {
        index: (each.plan, each.result) for index, each in enumerate(listed) if each.plan.is_timed
    }
    return advice_for(workload, target, served)


def overview_json(report: Report, illegal: Mapping[str, IllegalPin]) -> dict[str, Any]:
    """Give the report as `explain` prints it: every op is a kernel, the most headroom first."""
    pins = {index: asdict(pin) for index, pin in illegal.items()}
    ranked = by_headroom([*report.kernels, *report.untimed])
    kernels = [each.to_json() | {"illegal_pin": pins.get(each.index)} for each in ranked]
    return report.to_json(kernels) | report.profile_json()
