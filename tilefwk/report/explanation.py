"""Why a kernel has the tiling it has, as a record that any front door can show."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.cache.key import MEASURED
from tilefwk.report.anatomy import Anatomy, anatomy_of
from tilefwk.report.configs import ConfigResult
from tilefwk.report.listing import Listed
from tilefwk.serving.plans.composite import CompositePlan
from tilefwk.serving.plans.gains import TIE_RATIO, gain_of
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.results import KernelResult

_NOTABLE_SHARE = 0.02  # of the default's time: a cost that moves less goes unmentioned
_NOTABLE_IMBALANCE = 0.05
_MOST_CAUSES = 3
_ORDERS = {"pinned": "The pinned order", "neighbor": "The order of `order_requests`, untuned,"}
_MEANINGS = {
    "launch": "starting the kernel",
    "memory": "traffic through HBM and L2",
    "MTE1": "the MTE1 pipe (L1 to L0)",
    "MTE2": "the MTE2 pipe (loads)",
    "MTE3": "the MTE3 pipe (stores)",
}


@dataclass(frozen=True, kw_only=True)
class Explanation(KernelResult):
    """`chosen` is the tuned, borrowed, pinned or default tiling."""

    default: Anatomy
    chosen: Anatomy
    reasons: tuple[str, ...]  # sentences: the verdict, its causes, and what bounds the kernel
    configs: tuple[ConfigResult, ...] = ()  # of a kernel whose space is the user's list

    def to_json(self) -> dict[str, Any]:
        sides = {"default": asdict(self.default), "chosen": asdict(self.chosen)}
        return super().to_json() | sides | {"configs": [asdict(each) for each in self.configs]}


def explain_kernel(
    plan: KernelPlan, result: KernelResult, configs: tuple[ConfigResult, ...] = ()
) -> Explanation:
    default, chosen = anatomy_of(plan.default, plan.default_us), anatomy_of(plan, plan.time_us)
    reasons = [_verdict(result, plan.is_default), *filter(None, [result.apply_note])]
    reasons += [*result.caveats, *(f"Assumed: {each}." for each in result.assumed)]
    if plan.entry and plan.entry.stand_in:
        other = "first config that works" if configs else "nearest that ran"
        reasons.append(f"The first default failed to run, so the {other} stands in for it.")
    if chosen.tiling != default.tiling:
        reasons += [
            _changes(default, chosen, result.order),
            *_causes(default, chosen),
            *_credits(plan),
        ]
    if chosen.bottleneck:
        reasons.append(_limit(chosen.bottleneck, chosen, plan.bound_us))
    if plan.timing == MEASURED and chosen.bottleneck:
        reasons.append("Only the two totals are measured: pipes and cores are the model's view.")
    if result.measured_us:
        pipe = result.busiest_pipe
        busiest = f", with {pipe.name} busy for {pipe.share:.0%} of it" if pipe else ""
        reasons.append(
            f"In the profile a launch takes {result.measured_us:,.2f} us{busiest}. Where the "
            "model's view differs, trust the profile."
        )
    reasons += filter(None, [result.roofline_warning])
    return Explanation(
        **vars(result), default=default, chosen=chosen, reasons=tuple(reasons), configs=configs
    )


def _verdict(result: KernelResult, is_default: bool) -> str:
    if result.source == "fixed":
        return f"One launch takes {result.time_us:,.2f} us, simulated."
    if result.source == "default":
        return "This kernel has not been tuned, so this is its default tiling."
    if is_default:
        is_pinned = result.source == "pinned"
        return "The pinned tiling is the default." if is_pinned else "No tiling beat the default."
    subjects = {"pinned": "The pinned tiling", "neighbor": "A tiling borrowed from a similar shape"}
    subject = subjects.get(result.source, "The tuned tiling")
    if result.order:
        subject = _ORDERS.get(result.source, "The tuned order")
    verdict = f"{subject} runs at {result.gain:.2f}x the"
    verdict += f" default's speed, {result.timing}"
    if result.gain_range:
        verdict += " ({:.2f}x to {:.2f}x under other plausible constants)".format(
            *result.gain_range
        )
    if result.is_worth_measuring:
        return f"{verdict}. The range reaches both 1 and a large gain, so it is worth measuring."
    if result.is_tie and 1 / TIE_RATIO < result.gain < TIE_RATIO:
        return f"{verdict}. Under {TIE_RATIO - 1:.0%} is a tie: there is nothing worth applying."
    if result.is_tie:
        return f"{verdict}. The range reaches 1, so it is a tie until a device says otherwise."
    return f"{verdict}."


def _credits(plan: KernelPlan) -> Iterator[str]:
    """What the vendor's other tilings gain is not the tuner's doing."""
    for name, time_us in plan.references_us.items():
        if time_us < plan.default_us:
            yield (
                f"The vendor's own {name} tiling takes {time_us:,.2f} us, so only "
                f"{gain_of(time_us, plan.time_us):.2f}x comes from tuning."
            )


def _changes(default: Anatomy, chosen: Anatomy, order: tuple[int, ...] | None) -> str:
    if order:
        moved = sum(position != request for position, request in enumerate(order))
        return (
            f"The kernel deals its work by position ({chosen.path}). Moving {moved} of the "
            f"{len(order)} requests takes the busiest core from {max(default.keys_per_core):,} "
            f"keys to {max(chosen.keys_per_core):,}."
        )
    changes = (
        f"{name} from {default.tiling.get(name, 'none')} to {value}"
        for name, value in chosen.tiling.items()
        if value != default.tiling.get(name)
    )
    return f"It changes {', '.join(changes)}."


def _causes(default: Anatomy, chosen: Anatomy) -> Iterator[str]:
    if not chosen.bottleneck:
        return
    if len(chosen.core_us) != len(default.core_us):
        yield f"The work runs on {len(chosen.core_us)} cores instead of {len(default.core_us)}."
    if abs(chosen.imbalance - default.imbalance) > _NOTABLE_IMBALANCE:
        before, after = (f"{each.imbalance - 1:.0%}" for each in (default, chosen))
        yield f"The busiest core works {after} longer than the average one; by default, {before}."
    before_us, after_us = default.costs_us, chosen.costs_us
    moves = {
        name: after_us.get(name, 0.0) - before_us.get(name, 0.0) for name in before_us | after_us
    }
    notable = [name for name in moves if abs(moves[name]) > _NOTABLE_SHARE * default.time_us]
    bounding = (default.bottleneck, chosen.bottleneck)
    notable.sort(key=lambda name: (name not in bounding, -abs(moves[name])))
    for name in notable[:_MOST_CAUSES]:
        yield (
            f"Time for {_meaning(name)} {'falls' if moves[name] < 0 else 'rises'} from "
            f"{before_us.get(name, 0.0):,.2f} to {after_us.get(name, 0.0):,.2f} us."
        )
    hidden_before, hidden_after = _unhidden_us(default), _unhidden_us(chosen)
    if abs(hidden_after - hidden_before) > _NOTABLE_SHARE * default.time_us:
        yield (
            f"Loads, work and stores overlap {'better' if hidden_after < hidden_before else 'less'}"
            f": the time beyond the largest cost goes from {hidden_before:,.2f} to "
            f"{hidden_after:,.2f} us."
        )


def _unhidden_us(anatomy: Anatomy) -> float:
    """Filling and draining the pipeline, waits for buffers, and contention."""
    largest_us = max([anatomy.memory_us, *anatomy.pipe_us.values()])
    return max(sum(anatomy.phase_us.values()) - largest_us, 0.0)


def _limit(bottleneck: str, chosen: Anatomy, bound_us: float) -> str:
    simulated_us = chosen.launch_us + sum(chosen.phase_us.values())
    share = chosen.costs_us[bottleneck] / simulated_us if simulated_us else 1.0
    return (
        f"It is bound by {_meaning(bottleneck)}, which takes {share:.0%} of its time; "
        f"no tiling can beat the roofline of {bound_us:,.2f} us."
    )


def _meaning(cost: str) -> str:
    return _MEANINGS.get(cost, f"the {cost} pipe")


@dataclass(frozen=True)
class ScheduledTask:
    waits_for: tuple[int, ...]  # earlier tasks
    start_us: float
    end_us: float


@dataclass(frozen=True)
class GraphExplanation:
    result: KernelResult  # its `default_us` is of the fused kernels at their default tilings
    children: tuple[KernelResult, ...]  # one for each task
    schedule: tuple[ScheduledTask, ...]  # one for each child

    @property
    def unfused_us(self) -> float:
        """A kernel for each node, at default tilings."""
        return self.result.references_us.get("unfused", self.result.default_us)

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {
            "unfused_us": self.unfused_us,
            "children": [each.to_json() for each in self.children],
            "schedule": list(map(asdict, self.schedule)),
        }


def explain_graph(listed: Listed, plan: CompositePlan) -> GraphExplanation:
    schedule = plan.schedule
    tasks = zip(plan.composition.dependencies, schedule.start_us, schedule.end_us, strict=True)
    return GraphExplanation(
        listed.result,
        tuple(each.result for each in listed.children),
        tuple(ScheduledTask(*task) for task in tasks),
    )
