"""What single kernels could do better, whatever their tiling."""

import math
from collections.abc import Iterator, Sequence

from tilefwk.base.dtypes import dtype_bytes
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.registry import kind_named
from tilefwk.report.advice.commands import Commands
from tilefwk.report.advice.costs import KernelCost
from tilefwk.report.advice.findings import Finding, grouped, launches_text

_CONVERSIONS = ("cast", "transpose", "transdata", "transposed")
_BUSY_CORES_SHARE = 0.75
_LEAST_SPLITTABLE_US = 10  # a shorter launch is mostly its start, which more cores make longer
_FAR_FROM_ROOFLINE = 1.25
_LEAST_BOUNDING_SHARE = 0.5
_LAUNCH_US = 5  # an empty kernel takes 1 to 4 us, by the number of its cores
_LAUNCH_SHARE = 0.75
_SHORT_US, _NEXT_TO_NO_WORK = 20, 0.02  # such a kernel has next to no bytes to move or to compute
_HINTS = {
    "mte2": "It waits for reads: keep its inputs in L2, or fuse it with what writes them",
    "memory": "It waits for memory: move fewer bytes, with a smaller dtype or by fusing",
    "mte3": "It waits for writes: fuse it with what reads its output",
    "fixpipe": "It waits for its output: write a smaller dtype",
    "scalar": "It runs scalar code: use larger tiles, or static shapes",
    "mac": "The cube is busy: look for work on masked or padded elements",
    "cube": "The cube is busy: look for work on masked or padded elements",
    "vec": "The vector unit is busy: use fewer passes, or a smaller dtype",
    "launch": "It is mostly its own start: fuse it, or batch its launches",
}


def conversion_finding(costs: Sequence[KernelCost], commands: Commands) -> Finding:
    found = [cost for cost in costs if cost.op_type.lower() in _CONVERSIONS]
    evidence = f"{launches_text(found)} and compute nothing."
    steps = {
        (c.rows.inputs[0], c.rows.outputs[0]): c
        for c in found
        if c.rows and c.rows.inputs and c.rows.outputs
    }
    if undone := [cost for (before, after), cost in steps.items() if (after, before) in steps]:
        evidence += f" Of these, {launches_text(undone)} to convert tensors there and back."
    return Finding(
        "conversions",
        "Remove needless casts and transposes",
        f"{evidence} Keep one dtype and layout between kernels; a matmul transposes for free.",
        commands.comparing(),
        [cost.draw(math.inf, past_roofline=True) for cost in found],
    )


def launch_finding(costs: Sequence[KernelCost], commands: Commands) -> Finding:
    found = [cost for cost in costs if cost.left_us and _is_launch_bound(cost)]
    return Finding(
        "launches",
        "Remove or fuse the kernels that are bound by their launch",
        f"{launches_text(found)}, with next to no work in any. No tiling or rewrite shortens a "
        "launch: drop these ops, or fuse them into their neighbours.",
        commands.comparing(),
        [cost.draw(math.inf, past_roofline=True) for cost in found],
    )


def _is_launch_bound(cost: KernelCost) -> bool:
    each_us, work_share = cost.total_us / cost.count, cost.floor_us / cost.total_us
    if cost.rows and not cost.rows.on_ai_core:
        return False
    if each_us <= _LAUNCH_US:
        return work_share <= 1 - _LAUNCH_SHARE
    return each_us <= _SHORT_US and 0 < work_share <= _NEXT_TO_NO_WORK


def idle_cores_finding(costs: Sequence[KernelCost], commands: Commands) -> Finding | None:
    found = [
        cost
        for cost in costs
        if 0 < cost.cores_used <= _BUSY_CORES_SHARE * cost.cores
        and cost.left_us >= _LEAST_SPLITTABLE_US * cost.count
    ]
    if not found:
        return None
    drawn = {cost: cost.draw(cost.left_us * (1 - cost.cores_used / cost.cores)) for cost in found}
    worst = max(drawn, key=lambda cost: drawn[cost].saves_us or 0.0)
    return Finding(
        "idle-cores",
        "Give more cores to kernels that leave cores idle",
        f"{worst.name} runs on {worst.cores_used} of {worst.cores} cores. Batch such launches, or "
        "split their work along another axis.",
        _explaining(worst, commands),
        list(drawn.values()),
    )


def alignment_finding(costs: Sequence[KernelCost], commands: Commands) -> Finding | None:
    found = {cost: operand for cost in costs if _is_far(cost) and (operand := _unaligned(cost))}
    if not found:
        return None
    worst = max(found, key=lambda cost: cost.left_us - cost.floor_us)
    operand, alignment_bytes = found[worst], _alignment_bytes(worst)
    is_weight = "matmul" in worst.op_type.lower() and operand is not worst.operands[0]
    in_nz = ", or store that weight as NZ: in vLLM, weight_nz_mode: 2 in --additional-config"
    return Finding(
        "alignment",
        "Pad unaligned inner axes",
        f"{worst.name} reads rows of {operand.shape[-1]:,} elements, which is no multiple of "
        f"{alignment_bytes} bytes. Pad that axis{in_nz * is_weight}.",
        _explaining(worst, commands),
        [cost.draw(math.inf) for cost in found],
    )


def roofline_findings(costs: Sequence[KernelCost], commands: Commands) -> Iterator[Finding]:
    """Yield, for each op type, what the other rules have left of its time over the roofline."""
    for op_type, members in grouped(filter(_is_far, costs), lambda cost: cost.op_type).items():
        worst = max(members, key=lambda cost: cost.left_us - cost.floor_us)
        times = sum(each.total_us for each in members) / sum(each.floor_us for each in members)
        evidence = f"{launches_text(members)}, {times:,.1f} times the roofline."
        if claimed_us := round(sum(each.total_us - each.left_us for each in members)):
            evidence += f" Other actions already count {claimed_us:,} us of that."
        if worst.busiest:
            evidence += f" The busiest pipe is {worst.busiest}.{_hint(worst)}"
        yield Finding(
            "roofline",
            f"Bring {op_type} nearer to its roofline",
            evidence,
            _explaining(worst, commands),
            [cost.draw(math.inf) for cost in members],
        )


def unmodelled_findings(costs: Sequence[KernelCost], commands: Commands) -> Iterator[Finding]:
    """Yield the op types that have no roofline, whose bound is all of their measured time."""
    found = (c for c in costs if c.rows and c.rows.on_ai_core and c.left_us and not c.floor_us)
    for op_type, members in grouped(found, lambda cost: cost.op_type).items():
        worst = members[0]
        assert worst.rows
        reason = worst.rows.skip_reason or "its kind has no roofline"
        evidence = f"{launches_text(members)}. Nothing says how much of that is needed: {reason}."
        if worst.busiest:
            evidence += f" The busiest pipe is {worst.busiest}.{_hint(worst)}"
        yield Finding(
            "unmodelled",
            f"Look into {worst.rows.name if op_type == 'N/A' else op_type}, which has no model",
            evidence,
            commands.comparing(),
            [cost.draw(math.inf) for cost in members],
        )


def _hint(cost: KernelCost) -> str:
    if cost.busiest_share < _LEAST_BOUNDING_SHARE:
        return " So no pipe bounds it: fuse it or batch it if it is short, else overlap its steps."
    return next((f" {hint}." for key, hint in _HINTS.items() if key in cost.busiest.lower()), "")


def _is_far(cost: KernelCost) -> bool:
    return cost.left_us > _FAR_FROM_ROOFLINE * cost.floor_us > 0


def _alignment_bytes(cost: KernelCost) -> int:
    return kind_named(cost.result.kind).row_alignment_bytes if cost.result else 0


def _unaligned(cost: KernelCost) -> Tensor | None:
    """Return the larger main operand if it is unaligned; a small one costs little anyway."""
    alignment_bytes = _alignment_bytes(cost)
    main = cost.rows.inputs[:2] if cost.rows else ()
    if main and max(main, key=lambda slot: slot.elements).format != "ND":
        return None  # a fractal format is padded already
    matrices = [each for each in cost.operands[:2] if len(each.shape) > 1]
    if not (alignment_bytes and matrices):
        return None
    largest = max(matrices, key=lambda each: each.size_bytes)
    row_bytes = dtype_bytes(largest.dtype, largest.shape[-1])
    divides_a_line = row_bytes and alignment_bytes % row_bytes == 0
    return largest if row_bytes % alignment_bytes and not divides_a_line else None


def _explaining(cost: KernelCost, commands: Commands) -> str | None:
    return commands.line("explain", "--kernel", cost.index) if cost.index else commands.comparing()
