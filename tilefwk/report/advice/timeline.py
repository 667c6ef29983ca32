"""What only a profile's timeline shows: waiting, and kernels that could be one."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import Cost
from tilefwk.report.advice.findings import Finding, launches_text
from tilefwk.workload import ProfileSummary
from tilefwk.workload.profile.launches import Launch, RowGroup

_MOST_NAMED = 4


def waiting_findings(
    profile: ProfileSummary, costs: Sequence[Cost], commands: Commands
) -> Iterator[Finding]:
    collectives = [cost for cost in costs if cost.rows and cost.rows.communicates]
    if not (clock := profile.wall_clock):
        yield Finding(
            "communication",
            "Find out how much of the communication is exposed",
            f"The collectives' {launches_text(collectives)}. Compute may hide some of that, but "
            f"{profile.wall_clock_note}.",
            None,
            [cost.draw(math.inf, past_roofline=True) for cost in collectives],
        )
        return
    yield Finding(
        "communication",
        "Hide the exposed communication behind compute, or shrink it",
        f"Nothing computes during {clock.exposed_communication_us:,.0f} us of the collectives, "
        f"whose {launches_text(collectives)}. Switch on your framework's overlap options, or "
        "change the parallel layout. Their time includes waiting for the slowest rank, so profile "
        "that one too. No tiling changes this; the command checks a profile taken afterwards.",
        commands.comparing(),
        [cost.advised(None) for cost in collectives],
        unshared_us=clock.exposed_communication_us,
    )
    if clock.idle_us:
        waits_us = _waits_us(profile)
        late = sorted(
            (c for c in costs if waits_us[id(c.rows)]), key=lambda c: -waits_us[id(c.rows)]
        )
        longest = f" The longest waits come before {late[0].name}." if late else ""
        yield Finding(
            "idle",
            "Close the idle gaps: the device waits for the host",
            f"Nothing runs during {clock.idle_us:,.0f} us, between {len(profile.launches):,} "
            f"launches.{longest} Capture the step as a graph, and remove what makes the host wait "
            "for the device, such as .item().",
            commands.comparing(),
            [cost.advised(None) for cost in late[:_MOST_NAMED]],
            unshared_us=clock.idle_us,
        )


def _waits_us(profile: ProfileSummary) -> Counter[int]:
    """The idle time before the launches of each group of rows, by the group's id."""
    waits_us: Counter[int] = Counter()
    reached_us = None
    for group, start_us, duration_us, *_ in profile.launches:
        assert start_us is not None
        reached_us = start_us if reached_us is None else reached_us
        waits_us[id(group)] += round(max(start_us - reached_us, 0))
        reached_us = max(reached_us, start_us + duration_us)
    return waits_us


def ai_cpu_finding(profile: ProfileSummary, costs: Sequence[Cost], commands: Commands) -> Finding:
    found = [cost for cost in costs if cost.rows and cost.rows.on_ai_cpu]
    exposed_us = sum(cost.total_us for cost in found)
    if found and profile.wall_clock:  # the AI CPU may work beside the AI cores
        others = (each for each in profile.launches if not each.group.on_ai_cpu)
        others_us = _covered_us(each for each in others if not each.group.communicates)
        exposed_us = max(profile.wall_clock.compute_us - others_us, 0.0)
    dtypes = sorted({each.dtype for cost in found for each in cost.operands})
    on_dtypes = f", on {' and '.join(dtypes)}" if dtypes else ""
    for cost in found:
        cost.draw(math.inf, past_roofline=True)
    return Finding(
        "ai-cpu",
        "Move ops off the AI CPU",
        f"{launches_text(found)} there{on_dtypes}, and the AI cores wait for {exposed_us:,.0f} us "
        "of that. A dtype that they lack, such as int64 or fp64, is the usual cause.",
        commands.comparing(),
        [cost.advised(None) for cost in found],
        unshared_us=exposed_us,
    )


def _covered_us(launches: Iterable[Launch]) -> float:
    covered_us, reached_us = 0.0, -math.inf
    for _, start_us, duration_us, *_ in launches:
        assert start_us is not None
        covered_us += max(start_us + duration_us - max(start_us, reached_us), 0.0)
        reached_us = max(reached_us, start_us + duration_us)
    return covered_us


def fusion_finding(profile: ProfileSummary, costs: Sequence[Cost], commands: Commands) -> Finding:
    """A fused kernel is taken to be no faster than the slowest of its parts."""
    by_rows = {id(cost.rows): cost for cost in costs}
    wanted_us: dict[Cost, float] = {}
    patterns: dict[str, float] = {}
    chains = list(_chains(profile))
    for chain in chains:
        pattern = " > ".join(each.group.op_type for each in chain[:_MOST_NAMED])
        pattern += " and more" * (len(chain) > _MOST_NAMED)
        for launch in sorted(chain, key=lambda each: each.duration_us)[:-1]:
            cost = by_rows[id(launch.group)]
            wanted_us[cost] = wanted_us.get(cost, 0.0) + launch.duration_us
            if cost.left_us:
                patterns[pattern] = patterns.get(pattern, 0.0) + launch.duration_us
    return Finding(
        "fusion",
        "Fuse sequences of vector kernels",
        f"In {len(chains):,} sequences, each kernel takes a tensor like the one that the kernel "
        f"before it wrote. The costliest is {max(patterns, key=patterns.__getitem__, default='')}. "
        "AutoFuse, a fused operator or a Triton kernel keeps such tensors on the core.",
        commands.comparing(),
        [cost.draw(time_us, past_roofline=True) for cost, time_us in wanted_us.items()],
    )


def _chains(profile: ProfileSummary) -> Iterator[list[Launch]]:
    """A profile has no addresses, so an equal shape and dtype stands for the same tensor."""
    streams: dict[str, list[Launch]] = {}
    for launch in profile.launches:
        chain = streams.setdefault(launch.stream, [])
        if not (chain and _feeds(chain[-1].group, launch.group)):
            if chain[1:]:
                yield chain
            chain = streams[launch.stream] = []
        chain.append(launch)
    yield from (chain for chain in streams.values() if chain[1:])


def _feeds(first: RowGroup, second: RowGroup) -> bool:
    if first is second and first.outputs[1:]:  # as an optimiser, which updates one weight a launch
        return False
    return first.unit == second.unit == "AI_VECTOR_CORE" and any(
        slot.shape and slot in second.inputs for slot in first.outputs
    )
