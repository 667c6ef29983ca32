"""The gains that tilefwk itself has found, by the route that applies them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tilefwk.cache.key import MEASURED
from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import Cost
from tilefwk.report.advice.findings import Finding, grouped
from tilefwk.serving.plans.results import roofline_warnings

_ACTIONS = {
    "order": "Reorder the requests of each attention batch",
    "bank": "Give the stock MatMulV3 a knowledge bank, through TUNE_BANK_PATH",
    "autotune": "Serve the tuned Triton configs with @tilefwk.autotune",
    "flags": "Give AutoFuse's kernels their tuned tilings",
    "own-kernel": "Set the tuned tilings in kernels of your own",
    "rebuild": "Rebuild the stock operators with the tuned tilings",
}


def route_findings(costs: Sequence[Cost], commands: Commands) -> Iterator[Finding]:
    """Measured, simulated and uncertain gains are never added up."""

    def kind_of_gain(cost: Cost) -> tuple[str, str, bool]:
        assert cost.result
        return cost.result.route, cost.result.timing, cost.result.is_worth_measuring

    gaining = (cost for cost in costs if cost.saved_us > 0)
    for (route, timing, is_uncertain), members in grouped(gaining, kind_of_gain).items():
        results = [cost.result for cost in members if cost.result]
        # A measured gain stands even if it passes the roofline, as one from L2 may.
        kernels = [cost.draw(cost.saved_us, past_roofline=timing == MEASURED) for cost in members]
        gains = (f"{pick(each.gain for each in results):.2f}x" for pick in (min, max))
        evidence = f"The {timing} gain is {' to '.join(dict.fromkeys(gains))}"
        evidence += " of the attention call, not of the step" * (route == "order")
        action, command = _ACTIONS[route], commands.applying(route)
        if is_uncertain:
            most = max(each.gain_range[1] for each in results if each.gain_range)
            evidence += f", but other plausible constants give anything from none to {most:.2f}x"
            action = f"Worth measuring: {action[0].lower()}{action[1:]}"
            command = commands.measuring(route)
        elif route in ("order", "bank") and timing != MEASURED:
            evidence += "; `tune --on-device` proves it on your chip"
        elif route == "flags":
            evidence += (
                "; all of it takes AutoFuse's PGO or `export --format autofuse`, and the file of "
                "flags says what they gain alone"
            )
        if route == "order":
            evidence += ". vLLM's plugin swaps a few requests a step, and may keep less of it"
        evidence = " ".join([f"{evidence}.", *islice(roofline_warnings(results), 1)])
        yield Finding(route, action, evidence, command, kernels, timing)
