"""What only a profile's timeline shows: waiting, and kernels that could be one."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import KernelCost
from tilefwk.report.advice.findings import Finding, launches_text
from tilefwk.workload import ProfileSummary
from tilefwk.workload.profile.launches import Launches, RowGroup
from tilefwk.workload.profile.ranks import excess_by_type
from tilefwk.workload.profile.timeline import covered_us, gaps_us

_MOST_NAMED = 4
_BALANCING = (
    "Under data parallelism, vLLM evens the ranks' loads with enable_balance_scheduling in "
    "--additional-config"
)


def waiting_findings(
    profile: ProfileSummary, costs: Sequence[KernelCost], commands: Commands
) -> Iterator[Finding]:
    """Yield what keeps the shown rank from computing. Among several, that is the late one."""
    if profile.late_rank is not None:
        yield _late_rank_finding(profile, costs, commands)
    collectives = [c for c in costs if c.rows and c.rows.communicates]
    collectives = [c for c in collectives if c.rows and not c.rows.drives_collective] or collectives
    if not profile.wall_clock:
        yield Finding(
            "communication",
            "Find out how much of the communication is exposed",
            f"The collectives' {launches_text(collectives)}. Compute may hide some of that, but "
            f"{profile.wall_clock_note}.",
            None,
            [cost.draw(math.inf, past_roofline=True) for cost in collectives],
        )
        return
    yield from _communication_findings(profile, collectives, commands)
    if pauses_us := profile.pauses_us:
        count = f"{len(pauses_us):,} pauses, in all," if pauses_us[1:] else "one pause"
        yield Finding(
            "pause",
            f"Find the cause of {count} of {sum(pauses_us) / 1e6:,.3g} s",
            "The device stops for far longer than between any usual launches, as when a server has "
            "no request or something is compiled. The other actions' shares leave that time out.",
            None,
            unshared_us=sum(pauses_us),
        )
    yield _idle_finding(profile, costs, commands)


def _late_rank_finding(
    profile: ProfileSummary, costs: Sequence[KernelCost], commands: Commands
) -> Finding:
    """Claim what the late rank computes beyond the others, as far as they wait for it."""
    late = profile.shown
    others = [rank for rank in profile.ranks if rank is not late]
    waiting_us = statistics.median(rank.waiting_us for rank in others)
    left_us = late.compute_us - statistics.median(rank.compute_us for rank in others)
    kernels = []
    for op_type, (own_us, usual_us) in excess_by_type(late, profile.ranks).items():
        if (wanted_us := min(own_us - usual_us, left_us)) > 0:
            left_us -= wanted_us
            members = [c for c in costs if c.op_type == op_type]
            kernels += [
                cost.draw(wanted_us * cost.total_us / own_us, past_roofline=True)
                for cost in members
                if cost.rows and not cost.rows.communicates
            ]
    waits = f" Each of them waits about {waiting_us:,.0f} us in collectives." * bool(waiting_us)
    return Finding(
        "late-rank",
        f"Even out the work: rank {late.rank} is late",
        f"{profile.why_late}{waits} {_BALANCING}. If the same shapes take longer there, check "
        "that chip's clock and what else runs on it.",
        commands.comparing(),
        kernels,
    )


def _communication_findings(
    profile: ProfileSummary, collectives: Sequence[KernelCost], commands: Commands
) -> Iterator[Finding]:
    assert profile.wall_clock
    exposed_us, shown = profile.wall_clock.exposed_communication_us, profile.shown
    named = [cost.advised(None) for cost in collectives]
    evidence = (
        f"Nothing computes during {exposed_us:,.0f} us of the collectives, "
        f"whose {launches_text(collectives)}."
    )
    if profile.ranks[1:]:
        waiting_us = min(shown.waiting_us, exposed_us)
        action = "Hide the transfers of the exposed communication behind compute, or shrink them"
        evidence += f" On rank {shown.rank}, {waiting_us:,.0f} us of that is waiting."
        yield Finding(
            "waiting",
            "Even out the work within each step: the ranks take turns in being late",
            f"Rank {shown.rank} waits {waiting_us:,.0f} us in collectives for other ranks, as "
            f"with uneven batches or experts. No faster transfer shortens that. {_BALANCING}.",
            commands.comparing(),
            named,
            unshared_us=waiting_us,
        )
    else:
        steady_us = sum(sum(phase.totals_us) for phase in shown.phases)
        waiting_us = min(max(profile.total_us - steady_us, 0.0), exposed_us)
        action = "Profile all ranks, to tell waiting from transfer in the exposed communication"
        if round(waiting_us):
            evidence += f" The first one's wait of {waiting_us:,.0f} us for the others is left out."
        evidence += (
            " Their time includes waiting for the slowest rank, which one rank cannot show: give "
            "the folder that holds them all."
        )
    yield Finding(
        "communication",
        action,
        f"{evidence} {_transfer_settings(profile)}",
        commands.comparing(),
        named,
        unshared_us=exposed_us - round(waiting_us, 3),
    )


def _transfer_settings(profile: ProfileSummary) -> str:
    """Name the settings that act on the collectives of this profile."""
    rows = [each for each in profile.launches.groups if each.communicates]
    types = " ".join(each.op_type for each in rows)
    settings = ["HCCL_OP_EXPANSION_MODE=AIV, if it is not set"]
    if any(each.drives_collective for each in rows):
        settings = ["HCCL_OP_EXPANSION_MODE=AIV, since the AI CPU drives them now"]
    if "MoeDistribute" in types:
        settings.append("enable_fused_mc2: 1 in vLLM's --additional-config, for up to 32 ranks")
    if re.search("(?i)allreduce", types) and any(p.name == "prefill" for p in profile.shown.phases):
        settings.append("enable_flashcomm1 in vLLM's --additional-config, for the prefills")
    return f"For the transfers, try {'; '.join(settings)}; or fewer tensor-parallel ranks."


def _idle_finding(
    profile: ProfileSummary, costs: Sequence[KernelCost], commands: Commands
) -> Finding:
    launches, gaps = profile.launches, gaps_us(profile.launches)
    gaps[gaps >= min(profile.pauses_us, default=math.inf)] = 0.0
    waits_us = np.bincount(launches.group_indices, gaps, len(launches.groups))
    late = [costs[at] for at in np.argsort(-waits_us, kind="stable") if round(waits_us[at])]
    longest = f" The longest waits come before {late[0].name}." if late else ""
    in_graph = np.array([context[-1] for context in launches.contexts])
    graph_share = in_graph[np.asarray(launches.context_indices)].mean()
    if graph_share > 1 / 2:
        fix = (
            f"{graph_share:.0%} of the launches are in a graph already, so look at the host's work "
            "between graphs. In vLLM, keep --async-scheduling on."
        )
    else:
        fix = (
            "Capture the step as a graph, and remove what makes the host wait for the device, such "
            "as .item(). In vLLM, drop --enforce-eager and let --cudagraph-capture-sizes reach the "
            "batch's tokens."
        )
    return Finding(
        "idle",
        "Close the idle gaps: the device waits for the host",
        f"Nothing runs during {gaps.sum():,.0f} us, between {len(launches):,} launches.{longest} "
        + fix,
        commands.comparing(),
        [cost.advised(None) for cost in late[:_MOST_NAMED]],
        unshared_us=round(float(gaps.sum()), 6),
    )


def ai_cpu_finding(
    profile: ProfileSummary, costs: Sequence[KernelCost], commands: Commands
) -> Finding:
    found = [cost for cost in costs if cost.rows and cost.rows.on_ai_cpu]
    exposed_us = sum(cost.total_us for cost in found)
    if found and profile.wall_clock:  # the AI CPU may work beside the AI cores
        launches = profile.launches
        on_cores = np.array([not (g.on_ai_cpu or g.communicates) for g in launches.groups])
        rows = on_cores[np.asarray(launches.group_indices)]
        starts_us = np.asarray(launches.starts_us)[rows]
        others_us = covered_us(starts_us, starts_us + np.asarray(launches.durations_us)[rows])
        exposed_us = max(profile.wall_clock.compute_us - others_us, 0.0)
    dtypes = sorted({each.dtype for cost in found for each in cost.operands})
    on_dtypes = f"; these take {' and '.join(dtypes)}" if dtypes else ""
    cause = f"A dtype that they lack, such as int64 or fp64, is the usual cause{on_dtypes}."
    on_cores_too = {rows.op_type for rows in profile.launches.groups if rows.on_ai_core}
    largest = max(found, key=lambda cost: cost.total_us, default=None)
    if largest and largest.op_type in on_cores_too and not largest.operands:
        cause = (
            f"Most is in {largest.op_type}, a task without tensors beside that op's kernel on the "
            "AI cores, so no dtype is the cause."
        )
    for cost in found:
        cost.draw(math.inf, past_roofline=True)
    return Finding(
        "ai-cpu",
        "Move ops off the AI CPU",
        f"{launches_text(found)} there, and the AI cores wait for {exposed_us:,.0f} us "
        f"of that. {cause}",
        commands.comparing(),
        [cost.advised(None) for cost in found],
        unshared_us=exposed_us,
    )


def fusion_finding(
    profile: ProfileSummary, costs: Sequence[KernelCost], commands: Commands
) -> Finding:
    """A fused kernel is taken to be no faster than the slowest of its parts."""
    launches, by_rows = profile.launches, {id(cost.rows): cost for cost in costs}
    groups = [launches.groups[at] for at in launches.group_indices]
    wanted_us: dict[KernelCost, float] = {}
    patterns: dict[str, float] = {}
    chains = list(_chains(launches))
    for chain in chains:
        pattern = " > ".join([groups[row].op_type for row in chain[:_MOST_NAMED]])
        pattern += " and more" * (len(chain) > _MOST_NAMED)
        for row in sorted(chain, key=launches.durations_us.__getitem__)[:-1]:
            cost, duration_us = by_rows[id(groups[row])], launches.durations_us[row]
            wanted_us[cost] = wanted_us.get(cost, 0.0) + duration_us
            if cost.left_us:
                patterns[pattern] = patterns.get(pattern, 0.0) + duration_us
    return Finding(
        "fusion",
        "Fuse sequences of vector kernels",
        f"In {len(chains):,} sequences, each kernel takes a tensor like the one that the kernel "
        f"before it wrote. The costliest is {max(patterns, key=patterns.__getitem__, default='')}. "
        "AutoFuse, a fused operator or a Triton kernel keeps such tensors on the core.",
        commands.comparing(),
        [cost.draw(time_us, past_roofline=True) for cost, time_us in wanted_us.items()],
    )


def _chains(launches: Launches) -> Iterator[list[int]]:
    """Yield each sequence's rows. An equal shape and dtype stands for the same tensor."""
    groups, streams = launches.group_indices, dict[str, list[int]]()
    feeds = cache(lambda first, second: _feeds(launches.groups[first], launches.groups[second]))
    for row, context in enumerate(launches.context_indices):
        chain = streams.get(stream := launches.contexts[context][1], [])
        if chain and feeds(groups[chain[-1]], groups[row]):
            chain.append(row)
            continue
        if len(chain) > 1:
            yield chain
        streams[stream] = [row]
    yield from (chain for chain in streams.values() if chain[1:])


def _feeds(first: RowGroup, second: RowGroup) -> bool:
    if first is second and first.outputs[1:]:  # as an optimiser, which updates one weight a launch
        return False
    return first.unit == second.unit == "AI_VECTOR_CORE" and any(
        slot.shape and slot in second.inputs for slot in first.outputs
    )
