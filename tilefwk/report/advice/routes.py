"""The gains that tilefwk itself has found, by the route that applies them."""

from collections.abc import Iterator, Sequence

from tilefwk.cache.key import MEASURED
from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import Cost
from tilefwk.report.advice.findings import Finding
from tilefwk.serving.plans.results import KernelResult
from tilefwk.serving.plans.routes import ROUTES


def route_findings(costs: Sequence[Cost], commands: Commands) -> Iterator[Finding]:
    """Group the gains by route. Measured, simulated and uncertain ones are never added up."""
    groups: dict[tuple[str, str, bool], list[tuple[Cost, KernelResult]]] = {}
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
