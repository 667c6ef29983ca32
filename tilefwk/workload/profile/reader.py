"""From a profile's distinct kernels to ops and skipped rows, which add up to its total time."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.limits import MAX_BATCH, MAX_SEQUENCE_TOKENS
from tilefwk.kinds import registry
from tilefwk.kinds.profiled import ProfiledKernel
from tilefwk.kinds.record import Op, Skipped
from tilefwk.kinds.target import Target
from tilefwk.workload.fields import checked, choose_chip, identity_text
from tilefwk.workload.profile.chip_clues import ChipClues, clues_in
from tilefwk.workload.profile.columns import PROFILE_AGAIN
from tilefwk.workload.profile.launches import RowGroup
from tilefwk.workload.profile.sheet import Sheet
from tilefwk.workload.profile.table import Group, Table
from tilefwk.workload.profile.tensors import read_slots, require_intact, surely_rewritten
from tilefwk.workload.record import BusiestPipe, ProfileSummary, Workload

logger = logging.getLogger(__name__)

_LINES_SHOWN = 5
_DEVICES_SHOWN = 16
_ROUNDING = 1.02  # of the counters, and of a clock to 50 MHz


@dataclass
class _Inferred:
    """The groups of rows that turned out to be the same op."""

    op: Op
    index: int
    groups: list[Group] = field(default_factory=list)
    assumed: dict[str, None] = field(default_factory=dict)  # an ordered set


def read_profile(
    sheet: Sheet, soc: str | None, kv_lens: Sequence[int] | str | None, guesses_chip: bool = False
) -> Workload:
    """A guessed chip will do where nothing is simulated."""
    options = {} if kv_lens is None else {"kv_lens": kv_lens_text(kv_lens)}
    named = None if soc is None else choose_chip(soc, None, Path(sheet.path), "")
    table = Table(sheet)
    groups = list(table.groups.values())
    clues = clues_in(groups)
    if not (named or guesses_chip):
        raise _no_chip(clues)
    chip, soc_text = named or choose_chip(clues.likely_soc(), None, Path(sheet.path), "")
    unread = _unread_rows(table, sheet)
    inferred, skipped, rows = _infer(table, chip, clues, options)
    if _refutes_clock(inferred, chip, clues.clock_on(chip)):
        clues = replace(clues, clock_mhz=None)
    if named and not clues.fits(chip):
        logger.warning(
            "%s was recorded on what looks like %s, but %s has %d at %g MHz; that suggests %s",
            *(sheet.path, clues, chip.name, chip.cube_cores, chip.clock_mhz, clues.advice(chip)),
        )
    if options and not any(entry.op.kind == "attention" for entry in inferred):
        logger.warning("%s gave no attention op, so --kv-lens has no effect", sheet.path)
    wall_clock, note = table.timeline.split(rows)
    return Workload(
        chip=chip,
        ops=tuple(map(_merged_op, inferred)),
        skipped=(*skipped, *unread),
        path=sheet.path,
        places=tuple(f"{sheet.row_word} {entry.groups[0].line}" for entry in inferred),
        profile=ProfileSummary(
            total_us=_total_us(groups),
            ai_core_us=_total_us([group for group in groups if group.on_ai_core]),
            wall_clock=wall_clock,
            wall_clock_note=note,
            busiest_pipes=tuple(_busiest_pipe(entry.groups) for entry in inferred),
            launches=table.timeline.launches(rows),
            kv_lens=options.get("kv_lens"),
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


def _unread_rows(table: Table, sheet: Sheet) -> list[Skipped]:
    """The rows whose time is in no total, each with a warning."""
    damaged = [_damaged(fault, lines, sheet.row_word) for fault, lines in table.damaged.items()]
    if not table.groups:
        problem = damaged[0].reason if damaged else "the profile has a header but no rows"
        raise InputError(problem, "use the profiler's original file, of steps that run kernels")
    for entry in damaged:
        logger.warning("%s: %s; the other rows are used", sheet.path, entry.reason)
    if not (others := table.other_devices):
        return damaged
    names = ", ".join(name[:20] for name in list(others)[:_DEVICES_SHOWN])
    reason = f"only device {table.device[:20]} is read, and not {names}"
    logger.warning("%s holds %d devices: %s", sheet.path, len(others) + 1, reason)
    return [*damaged, Skipped("other devices", others.total(), 0.0, reason)]


def _damaged(fault: str, lines: list[int], word: str) -> Skipped:
    shown = ", ".join(map(str, lines[:_LINES_SHOWN]))
    more = f" and {len(lines) - _LINES_SHOWN:,} more" if len(lines) > _LINES_SHOWN else ""
    subject = f"{word} {shown} has" if len(lines) == 1 else f"{word}s {shown}{more} have"
    return Skipped("unreadable row", len(lines), 0.0, f"{subject} {fault}")


def _refutes_clock(inferred: list[_Inferred], chip: Chip, clock_mhz: float) -> bool:
    """Whether the cubes finished some op sooner than they could have at that slower clock."""
    if clock_mhz >= chip.clock_mhz:
        return False
    targets = Target(chip), Target(replace(chip, clock_mhz=clock_mhz))
    for entry in inferred:
        group = entry.groups[0]
        if group.unit not in ("AI_VECTOR_CORE", "MIX_AIV") and not entry.assumed:
            with suppress(InputError):  # an op of several kernels has no one roofline
                own_us, slow_us = (registry.model_for(entry.op, t).bound_us() for t in targets)
                if slow_us > max(
                    own_us, _ROUNDING * (group.mac_us or group.total_us / group.count)
                ):
                    return True
    return False


def _infer(
    table: Table, chip: Chip, clues: ChipClues, options: dict[str, str]
) -> tuple[list[_Inferred], list[Skipped], list[RowGroup]]:
    groups = table.groups.values()
    from_spreadsheet = (
        table.decimal_mark == ","
        or table.timeline.rounded
        or any(surely_rewritten(cell) for group in groups for cell in group.tensors[::3])
    )
    spreadsheet_mark = table.decimal_mark if from_spreadsheet else None
    inferred: dict[str, _Inferred] = {}
    unusable: dict[tuple[str, str], list[Group]] = {}
    rows = []
    for group in groups:
        kernel = ProfiledKernel(
            group.op_type,
            inputs=(),
            outputs=(),
            duration_us=group.total_us / group.count,
            mac_us=group.mac_us,
            block_dim=group.block_dim,
            clock_mhz=clues.clock_on(chip),
            attributes=group.attributes | options,
            chip=chip,
        )
        try:
            kernel = _with_tensors(kernel, group, spreadsheet_mark)
            op = checked(_op_of(kernel, group), chip)
        except InputError as error:
            reason = _why_no_kernel(group) or str(error)
            unusable.setdefault((group.op_type, reason), []).append(group)
            rows.append(_row_group(group, kernel, None, reason))
            continue
        entry = inferred.setdefault(identity_text(op), _Inferred(op, len(inferred)))
        entry.groups.append(group)
        entry.assumed |= dict.fromkeys(op.assumed)
        rows.append(_row_group(group, kernel, entry.index, ""))
    skipped = [
        Skipped(op_type, sum(group.count for group in members), _total_us(members), reason)
        for (op_type, reason), members in unusable.items()
    ]
    return list(inferred.values()), skipped, rows


def _with_tensors(kernel: ProfiledKernel, group: Group, mark: str | None) -> ProfiledKernel:
    for shapes in group.tensors[::3]:
        require_intact(shapes, mark)
    inputs, outputs = read_slots(*group.tensors[:3]), read_slots(*group.tensors[3:])
    return replace(kernel, inputs=inputs, outputs=outputs)


def _op_of(kernel: ProfiledKernel, group: Group) -> Op:
    if reason := _why_no_kernel(group):
        raise InputError(reason)
    if not kernel.inputs and not kernel.outputs:
        raise InputError("the profiler recorded no shapes", _how_to_get_shapes(group))
    return registry.op_from_profile(kernel)


def _why_no_kernel(group: Group) -> str:
    if group.communicates:
        return "communication has no tiling to tune"
    return "" if group.on_ai_core else f"it runs on {group.unit[:40]}, not on the AI cores"


def _row_group(group: Group, kernel: ProfiledKernel, op_index: int | None, reason: str) -> RowGroup:
    return RowGroup(
        name=group.name,
        op_type=group.op_type,
        unit=group.unit,
        on_ai_core=group.on_ai_core,
        communicates=group.communicates,
        block_dim=group.block_dim,
        inputs=kernel.inputs,
        outputs=kernel.outputs,
        count=group.count,
        total_us=_total_us([group]),
        pipe_shares=_pipe_shares([group]),
        op_index=op_index,
        skip_reason=reason,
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


def _pipe_shares(groups: list[Group]) -> dict[str, float]:
    sums_us: dict[str, float] = {}
    for group in groups:
        for pipe, time_us in group.pipe_sums_us.items():
            sums_us[pipe] = sums_us.get(pipe, 0.0) + time_us
    rows_us = sum(group.pipe_rows_us for group in groups)
    return {pipe: min(time_us / rows_us, 1.0) for pipe, time_us in sums_us.items()}


def _busiest_pipe(groups: list[Group]) -> BusiestPipe | None:
    shares = _pipe_shares(groups)
    return BusiestPipe(*max(shares.items(), key=lambda item: item[1])) if shares else None
