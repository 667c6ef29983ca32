"""All the rules, in the order in which they may claim a kernel's time."""

from collections.abc import Iterator, Sequence
from itertools import chain

from tilefwk.cache.key import MEASURED
from tilefwk.kinds.target import Target
from tilefwk.report.advice import kernels
from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import KernelCost, Served, costs_elsewhere, costs_of
from tilefwk.report.advice.findings import Finding
from tilefwk.report.advice.timeline import ai_cpu_finding, fusion_finding, waiting_findings
from tilefwk.serving.plans.advice import BOUND, RULE, Advice
from tilefwk.serving.plans.results import KernelResult
from tilefwk.serving.plans.routes import ROUTES
from tilefwk.workload import Workload

_LEAST_SHARE = 0.001  # of a bound; a gain that is ready to apply is listed however small
_MOST_KERNELS = 20


def advice_for(workload: Workload, target: Target, served: Served) -> tuple[Advice, ...]:
    """Rank the actions, with a server's settings first and then the largest saving.

    Where the steps are alternatives, an action has the saving of the step that it helps most.
    """
    steps: dict[str, list[KernelCost]] = {}
    for cost in costs_of(workload, served):
        step = cost.result.step if cost.result and not workload.steps_add_up else ""
        steps.setdefault(step, []).append(cost)
    commands, best = Commands.of(workload, target), dict[tuple[str, str, str], Advice]()
    elsewhere = costs_elsewhere(workload, served)
    found = (_of_step(workload, own, elsewhere, commands, step) for step, own in steps.items())
    for each in sorted(chain.from_iterable(found), key=lambda each: each.share):
        best[each.topic, each.action, each.basis] = each
    ranked = sorted(best.values(), key=lambda each: -each.saves_us)
    if workload.recording and workload.recording.is_trying:  # it has done what this would advise
        ranked = [each for each in ranked if each.topic != "order"]
    return (*_settings(workload), *_waiting_for_host(workload, served), *ranked)


def _settings(workload: Workload) -> Iterator[Advice]:
    """Yield the faults of a serve command. They concern the host, so no saving is simulated."""
    for each in workload.server.findings if workload.server else ():
        yield Advice("settings", each.action, 0.0, 0.0, RULE, each.evidence, each.command)


def _waiting_for_host(workload: Workload, served: Served) -> Iterator[Advice]:
    """Yield what a recording's measured steps show beside their simulated kernels."""
    ops_us = [result.total_us for _, result in served.values()]
    if found := workload.recording and workload.recording.timed(ops_us).host_finding:
        yield Advice("idle", found.action, 0.0, 0.0, RULE, found.evidence, None)


def _of_step(
    workload: Workload,
    costs: Sequence[KernelCost],
    elsewhere: Sequence[KernelCost],
    commands: Commands,
    step: str,
) -> Iterator[Advice]:
    clock = workload.profile.wall_clock if workload.profile else None
    whole_us = clock.total_us if clock else sum(cost.total_us for cost in costs)
    paused_us = sum(workload.profile.pauses_us) if workload.profile else 0.0
    gains = route_findings([*costs, *elsewhere], commands)
    for finding in filter(None, chain(gains, _bounds(workload, costs, commands))):
        of_us = whole_us if finding.topic == "pause" else whole_us - paused_us
        if finding.saves_us > _LEAST_SHARE * of_us * (finding.basis == BOUND):
            yield _advice(finding, of_us, step)


def _bounds(
    workload: Workload, costs: Sequence[KernelCost], commands: Commands
) -> Iterator[Finding | None]:
    """Apply the rules to what the known gains have left, from the most particular cause on."""
    if profile := workload.profile:
        yield from waiting_findings(profile, costs, commands)
        yield ai_cpu_finding(profile, costs, commands)
    yield kernels.conversion_finding(costs, commands)
    if profile:
        yield fusion_finding(profile, costs, commands)
    yield kernels.launch_finding(costs, commands)
    yield kernels.idle_cores_finding(costs, commands)
    yield kernels.alignment_finding(costs, commands)
    yield from kernels.roofline_findings(costs, commands)
    yield from kernels.unmodelled_findings(costs, commands)


def _advice(finding: Finding, whole_us: float, step: str) -> Advice:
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
        step,
    )


def route_findings(costs: Sequence[KernelCost], commands: Commands) -> Iterator[Finding]:
    """Group the gains by route. Measured, simulated and uncertain ones are never added up."""
    groups: dict[tuple[str, str, bool], list[tuple[KernelCost, KernelResult]]] = {}
    for cost in sorted(costs, key=lambda each: -each.left_us):
        for leaf in cost.result.leaves if cost.result else ():
            if leaf.saved_us > 0:
                key = leaf.route, leaf.timing, leaf.is_worth_measuring
                groups.setdefault(key, []).append((cost, leaf))
    for (name, timing, is_uncertain), members in groups.items():
        route, results = ROUTES[name], [leaf for _, leaf in members]
        kernels = [cost.draw_gain(leaf) for cost, leaf in members]
        gains = (f"{pick(each.gain for each in results):.2f}x" for pick in (min, max))
        evidence = f"The {timing} gain is {' to '.join(dict.fromkeys(gains))}"
        evidence += " of the attention call, not of the step" * (name == "order")
        action, command = route.action, commands.applying(name)
        if route.export and any(each.is_miss for each in results):
            evidence += ", with tilings of similar shapes, which are exported only once tuned"
            command = commands.line("tune")
        if is_uncertain:
            most = max(each.gain_range[1] for each in results if each.gain_range)
            evidence += f", but other plausible constants give anything from none to {most:.2f}x"
            action = f"Worth measuring: {action[0].lower()}{action[1:]}"
            command = commands.measuring(name)
        elif route.runs_in_torch and timing != MEASURED:
            evidence += "; `tune --on-device` proves it on your chip"
        caveats = dict.fromkeys(text for each in results for text in each.caveats)
        warnings = [each.roofline_warning for each in results if each.roofline_warning]
        evidence = " ".join([f"{evidence}.", *caveats, *warnings[:1]])
        yield Finding(name, action, evidence, command, kernels, timing)
