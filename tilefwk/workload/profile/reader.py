"""From a profile's distinct kernels to ops and skipped rows, which add up to its total time."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_SEQUENCE_TOKENS
from tilefwk.hardware import Chip
from tilefwk.kinds import registry
from tilefwk.kinds.profiled import ProfiledKernel
from tilefwk.kinds.record import Op, Skipped
from tilefwk.workload.fields import checked, choose_chip, identity_text
from tilefwk.workload.profile.chip_clues import ChipClues, clues_in
from tilefwk.workload.profile.columns import PROFILE_AGAIN, Header
from tilefwk.workload.profile.table import Group, Table
from tilefwk.workload.profile.tensors import read_slots, require_intact, surely_rewritten
from tilefwk.workload.record import BusiestPipe, ProfileSummary, Workload
from tilefwk.workload.text import TextFile

logger = logging.getLogger(__name__)

_LINES_SHOWN = 5


@dataclass
class _Inferred:
    """The groups of rows that turned out to be the same op."""

    op: Op
    groups: list[Group] = field(default_factory=list)
    assumed: dict[str, None] = field(default_factory=dict)  # an ordered set


def read_profile(
    file: TextFile, header: Header, soc: str | None, kv_lens: Sequence[int] | str | None
) -> Workload:
    options = {} if kv_lens is None else {"kv_lens": kv_lens_text(kv_lens)}
    if soc is None:
        raise _no_chip(clues_in(Table(file, header).groups.values()))
    chip, soc_text = choose_chip(soc, None, file.path, "")
    table = Table(file, header)
    groups = table.groups.values()
    damaged = [_damaged(fault, lines) for fault, lines in table.damaged.items()]
    if not groups:
        problem = damaged[0].reason if damaged else "the profile has a header but no rows"
        raise InputError(problem, "use the profiler's original file, of steps that run kernels")
    for entry in damaged:
        logger.warning("%s: %s; the other rows are used", file.path, entry.reason)
    if not (clues := clues_in(groups)).fits(chip):
        logger.warning(
            "%s was recorded on what looks like %s, but %s has %d at %g MHz; that suggests %s",
            *(file.path, clues, chip.name, chip.cube_cores, chip.clock_mhz, clues.advice(chip)),
        )

    inferred, skipped = _infer(table, chip, options)
    if options and not any(entry.op.kind == "attention" for entry in inferred):
        logger.warning("%s gave no attention op, so --kv-lens has no effect", file.path)
    wall_clock, note = table.timeline.split()
    return Workload(
        chip=chip,
        ops=tuple(map(_merged_op, inferred)),
        skipped=(*skipped, *damaged),
        path=str(file.path),
        places=tuple(f"line {entry.groups[0].line}" for entry in inferred),
        profile=ProfileSummary(
            total_us=_total_us(list(groups)),
            ai_core_us=_total_us([group for group in groups if group.on_ai_core]),
            wall_clock=wall_clock,
            wall_clock_note=note,
            busiest_pipes=tuple(_busiest_pipe(entry.groups) for entry in inferred),
        ),
        soc_text=soc_text,
    )


def kv_lens_text(kv_lens: Sequence[int] | str) -> str:
    words = re.split(r"[,\s]+", kv_lens.strip()) if isinstance(kv_lens, str) else map(str, kv_lens)
    lengths = [int(word) if re.fullmatch(r"0|[1-9][0-9]{0,9}", word) else -1 for word in words]
    if not 1 <= len(lengths) <= MAX_BATCH or min(lengths) < 0 or max(lengths) > MAX_SEQUENCE_TOKENS:
        fix = f"give one length, or one a request, from 0 to {MAX_SEQUENCE_TOKENS}: 4096,950"
        raise InputError(f"{str(kv_lens)[:60]!r} is not a list of lengths", fix, "--kv-lens")
    return ",".join(map(str, lengths))


def _no_chip(clues: ChipClues) -> InputError:
    fix = "pass --soc with the name that `npu-smi info` prints, as in --soc 910B2"
    if str(clues):
        fix = f"pass --soc: its rows look like {clues}, which suggests {clues.advice()}"
    return InputError("a profile does not name its chip", fix)


def _damaged(fault: str, lines: list[int]) -> Skipped:
    shown = ", ".join(map(str, lines[:_LINES_SHOWN]))
    more = f" and {len(lines) - _LINES_SHOWN:,} more" if len(lines) > _LINES_SHOWN else ""
    subject = f"line {shown} has" if len(lines) == 1 else f"lines {shown}{more} have"
    return Skipped("unreadable row", len(lines), 0.0, f"{subject} {fault}")


def _infer(
    table: Table, chip: Chip, options: dict[str, str]
) -> tuple[list[_Inferred], list[Skipped]]:
    groups = table.groups.values()
    from_spreadsheet = (
        table.decimal_mark == ","
        or table.timeline.rounded
        or any(surely_rewritten(cell) for group in groups for cell in group.tensors[::3])
    )
    spreadsheet_mark = table.decimal_mark if from_spreadsheet else None
    inferred: dict[str, _Inferred] = {}
    unusable: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        try:
            op = checked(registry.op_from_profile(_kernel(group, options, spreadsheet_mark)), chip)
        except InputError as error:
            unusable.setdefault((group.op_type, str(error)), []).append(group)
            continue
        entry = inferred.setdefault(identity_text(op), _Inferred(op))
        entry.groups.append(group)
        entry.assumed |= dict.fromkeys(op.assumed)
    skipped = [
        Skipped(op_type, sum(group.count for group in members), _total_us(members), reason)
        for (op_type, reason), members in unusable.items()
    ]
    return list(inferred.values()), skipped


def _kernel(group: Group, options: dict[str, str], spreadsheet_mark: str | None) -> ProfiledKernel:
    if group.communicates:
        raise InputError("communication has no tiling to tune")
    if not group.on_ai_core:
        raise InputError(f"it runs on {group.unit[:40]}, not on the AI cores")
    for shapes in group.tensors[::3]:
        require_intact(shapes, spreadsheet_mark)
    inputs, outputs = read_slots(*group.tensors[:3]), read_slots(*group.tensors[3:])
    if not inputs and not outputs:
        raise InputError("the profiler recorded no shapes", _how_to_get_shapes(group))
    mac_sum_us = group.pipe_sums_us.get("aic_mac") or group.pipe_sums_us.get("mac")
    return ProfiledKernel(
        op_type=group.op_type,
        inputs=inputs,
        outputs=outputs,
        duration_us=group.total_us / group.count,
        mac_us=mac_sum_us / group.pipe_rows if mac_sum_us else None,
        block_dim=group.block_dim,
        clock_mhz=group.clock_mhz,
        attributes=group.attributes | options,
    )


def _how_to_get_shapes(group: Group) -> str:
    if group.op_type == "N/A":
        return PROFILE_AGAIN
    if group.op_type.startswith("_Z"):  # a C++ symbol
        return "it never does for a kernel launched directly, so describe it in a workload file"
    return ""


def _total_us(groups: Sequence[Group]) -> float:
    return round(math.fsum(group.total_us for group in groups), 6)


def _merged_op(entry: _Inferred) -> Op:
    count = sum(group.count for group in entry.groups)
    mean_us = _total_us(entry.groups) / count
    update = {"count": count, "measured_us": mean_us, "assumed": tuple(entry.assumed)}
    return entry.op.model_copy(update=update)


def _busiest_pipe(groups: list[Group]) -> BusiestPipe | None:
    sums_us: dict[str, float] = {}
    for group in groups:
        for pipe, time_us in group.pipe_sums_us.items():
            sums_us[pipe] = sums_us.get(pipe, 0.0) + time_us
    if not sums_us:
        return None
    busiest = max(sums_us, key=sums_us.__getitem__)
    share = sums_us[busiest] / sum(group.pipe_rows_us for group in groups)
    return BusiestPipe(busiest, min(share, 1.0))
