"""All the rules, in the order in which they may claim a kernel's time."""

from collections.abc import Iterator, Sequence

from tilefwk.kinds.target import Target
from tilefwk.report.advice import kernels
from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import Cost, Served, costs_of
from tilefwk.report.advice.findings import Finding
from tilefwk.report.advice.routes import route_findings
from tilefwk.report.advice.timeline import ai_cpu_finding, fusion_finding, waiting_findings
from tilefwk.serving.plans.advice import BOUND, Advice
from tilefwk.workload import Workload

_LEAST_SHARE = 0.001  # of a bound; a gain that is ready to apply is listed however small
_MOST_KERNELS = 20


def advice_for(workload: Workload, target: Target, served: Served) -> tuple[Advice, ...]:
    """The largest saving first."""
    costs = costs_of(workload, served)
    clock = workload.profile.wall_clock if workload.profile else None
    whole_us = clock.total_us if clock else sum(cost.total_us for cost in costs)
    findings = filter(None, _findings(workload, costs, Commands.of(workload, target)))
    kept = [f for f in findings if f.saves_us > _LEAST_SHARE * whole_us * (f.basis == BOUND)]
    return tuple(_advice(each, whole_us) for each in sorted(kept, key=lambda f: -f.saves_us))


def _findings(
    workload: Workload, costs: Sequence[Cost], commands: Commands
) -> Iterator[Finding | None]:
    """Gains that are known come first, then the rules from the most particular cause on."""
    yield from route_findings(costs, commands)
    if profile := workload.profile:
        yield from waiting_findings(profile, costs, commands)
        yield ai_cpu_finding(profile, costs, commands)
    yield kernels.conversion_finding(costs, commands)
    if profile:
        yield fusion_finding(profile, costs, commands)
    yield kernels.idle_cores_finding(costs, commands)
    yield kernels.alignment_finding(costs, commands)
    yield from kernels.roofline_findings(costs, commands)


def _advice(finding: Finding, whole_us: float) -> Advice:
    named = [kernel for kernel in finding.kernels if kernel.saves_us != 0]
    if finding.topic != "idle":  # whose kernels come by the length of the wait before them
        named.sort(key=lambda kernel: -(kernel.saves_us or kernel.total_us))
    return Advice(
        finding.topic,
        finding.action,
        finding.saves_us,
        finding.saves_us / whole_us,
        finding.basis,
        finding.evidence,
        finding.command,
        tuple(named[:_MOST_KERNELS]),
    )
