"""From all ranks' distinct kernels to ops and skipped rows, which add up to the total time."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.base.limits import MAX_BATCH, MAX_PROFILE_RANKS, MAX_SEQUENCE_TOKENS
from tilefwk.kinds import registry
from tilefwk.kinds.profiled import ProfiledKernel
from tilefwk.kinds.record import Op, Skipped
from tilefwk.kinds.target import Target
from tilefwk.workload.fields import checked, choose_chip, identity_text
from tilefwk.workload.profile.chip_clues import ChipClues, clues_in
from tilefwk.workload.profile.columns import PROFILE_AGAIN
from tilefwk.workload.profile.folder import place_of, several_runs
from tilefwk.workload.profile.launches import RowGroup
from tilefwk.workload.profile.ranks import late_rank, waits_among, why_late
from tilefwk.workload.profile.sheet import Sheet
from tilefwk.workload.profile.steps import phases_of
from tilefwk.workload.profile.table import DeviceRows, Group, Table, too_many_ranks
from tilefwk.workload.profile.tensors import (
    MangledCellError,
    read_slots,
    require_intact,
    surely_rewritten,
)
from tilefwk.workload.profile.timeline import pauses_in, wall_clock_of
from tilefwk.workload.record import BusiestPipe, ProfiledSteps, ProfileSummary, Rank, Workload

logger = logging.getLogger(__name__)

_LINES_SHOWN = 5
_MOST_SKEW_SECONDS = 60  # between the starts of ranks that only their devices tell apart
_HAS_KEYS = re.compile(r"(?i)atten|attn|indexer|mla")
_ROUNDING = 1.02  # of the counters, and of a clock to 50 MHz


@dataclass
class _Inferred:
    """The groups of rows that turned out to be the same op."""

    op: Op
    index: int
    place: str
    groups: list[Group] = field(default_factory=list)
    assumed: dict[str, None] = field(default_factory=dict)  # an ordered set


@dataclass(frozen=True)
class _Source:
    """One rank's rows, and where they came from."""

    path: Path
    row_word: str
    device: str
    rows: DeviceRows
    spreadsheet_mark: str | None  # the decimal mark, if a spreadsheet surely saved the file


def read_profile(
    path: Path,
    sheets: Iterable[AbstractContextManager[Sheet]],
    soc: str | None,
    kv_lens: Sequence[int] | str | None,
    guesses_chip: bool = False,
) -> Workload:
    """Read the sheets as the ranks of one run. A guessed chip will do if nothing is simulated."""
    with ExitStack() as files:
        return _read(path, sheets, files, soc, kv_lens, guesses_chip)


def _read(
    path: Path,
    sheets: Iterable[AbstractContextManager[Sheet]],
    files: ExitStack,
    soc: str | None,
    kv_lens: Sequence[int] | str | None,
    guesses_chip: bool,
) -> Workload:
    options = {} if kv_lens is None else {"kv_lens": kv_lens_text(kv_lens)}
    named = None if soc is None else choose_chip(soc, None, path, "")
    sources: list[_Source] = []
    unread: list[Skipped] = []
    for opened in sheets:  # one at a time, so that only one file is in memory
        with opened as sheet:
            table = Table(sheet, files)
            unread += _unread_rows(table, sheet)
        sources += _sources_in(table, sheet)
        if len(sources) > MAX_PROFILE_RANKS:
            raise too_many_ranks()
    by_rank = _by_rank(sources, path)
    groups = [group for source in sources for group in source.rows.groups.values()]
    clues = clues_in(groups)
    if not (named or guesses_chip):
        raise _no_chip(clues)
    chip, soc_text = named or choose_chip(clues.likely_soc(), None, path, "")
    inferred, skipped, rows = _infer(list(by_rank.values()), chip, clues, options)
    if _refutes_clock(inferred, chip, clues.clock_on(chip)):
        clues = replace(clues, clock_mhz=None)
    if named and not clues.fits(chip):
        logger.warning(
            "%s was recorded on what looks like %s, but %s has %d at %g MHz; that suggests %s",
            *(path, clues, chip.name, chip.cube_cores, chip.clock_mhz, clues.advice(chip)),
        )
    if options and not any(_HAS_KEYS.search(group.op_type) for group in groups):
        logger.warning("%s has no attention row, so --kv-lens has no effect", path)
    profile = _summary(by_rank, rows, inferred)
    whole = profile.shown.phases
    return Workload(
        chip=chip,
        ops=tuple(map(_merged_op, inferred)),
        skipped=(*skipped, *unread),
        path=str(path),
        places=tuple(entry.place for entry in inferred),
        profile=replace(profile, kv_lens=options.get("kv_lens")),
        soc_text=soc_text,
        # Totals over unlike steps, or over a part of one, cannot be divided.
        profiled_steps=whole[0].steps if len(whole) == 1 and len(whole[0].by_batch) < 2 else 0,
        profiled_ranks=len(by_rank),
    )


def _sources_in(table: Table, sheet: Sheet) -> Iterator[_Source]:
    for device, rows in table.devices.items():
        shapes = (cell for group in rows.groups.values() for cell in group.tensors[::3])
        is_resaved = table.decimal_mark == "," or rows.timeline.rounded
        mark = table.decimal_mark if is_resaved or any(map(surely_rewritten, shapes)) else None
        if rows.groups:
            yield _Source(Path(sheet.path), sheet.row_word, device, rows, mark)


def _by_rank(sources: list[_Source], folder: Path) -> dict[int, _Source]:
    """Number the ranks as their files are named, else as their devices, else in order."""
    places = [place_of(each.path) for each in sources]
    paths = list(dict.fromkeys(each.path for each in sources))
    devices = [int(each.device) for each in sources if re.fullmatch("[0-9]{1,9}", each.device)]
    if len(paths) > 1 and not all(places):
        moments = [each.rows.timeline.recorded_at or 0.0 for each in sources]
        if len(set(devices)) < len(sources) or max(moments) - min(moments) > _MOST_SKEW_SECONDS:
            raise several_runs(paths, folder)
    for numbers in ([place[-1] for place in places if place], devices):
        if len(set(numbers)) == len(sources):
            return dict(sorted(zip(numbers, sources, strict=True), key=lambda pair: pair[0]))
    return dict(enumerate(sources))


def _summary(
    by_rank: dict[int, _Source], rows: list[list[RowGroup]], inferred: list[_Inferred]
) -> ProfileSummary:
    waits_us, caused_us = waits_among([each.rows.collectives for each in by_rank.values()])
    ranks = []
    for (number, source), own, waiting_us in zip(by_rank.items(), rows, waits_us, strict=True):
        launches = source.rows.timeline.launches(own)
        clock = None if source.rows.timeline.why_untimed else wall_clock_of(launches)
        ranks.append(Rank(number, clock, waiting_us, phases_of(launches), tuple(own)))
    ranks = _with_shared_steps(ranks)
    late = late_rank(ranks, caused_us)
    shown = late or ranks[0]
    timeline = by_rank[shown.rank].rows.timeline
    launches = timeline.launches(shown.groups)
    groups = [group for source in by_rank.values() for group in source.rows.groups.values()]
    return ProfileSummary(
        total_us=_total_us(groups),
        ai_core_us=_total_us([group for group in groups if group.on_ai_core]),
        wall_clock=shown.wall_clock,
        wall_clock_note=timeline.why_untimed,
        busiest_pipes=tuple(_busiest_pipe(entry.groups) for entry in inferred),
        launches=launches,
        ranks=tuple(ranks),
        late_rank=late.rank if late else None,
        why_late=why_late(late, ranks) if late else "",
        pauses_us=pauses_in(launches, shown.steps) if shown.wall_clock else (),
        recorded_at=by_rank[ranks[0].rank].rows.timeline.recorded_at,
    )


def _with_shared_steps(ranks: list[Rank]) -> list[Rank]:
    """Give a pipeline's earlier stages the steps of the last, which alone samples."""
    known = {(phase.name, phase.steps) for rank in ranks if rank.steps for phase in rank.phases}
    if len(known) != 1:
        return ranks
    ((name, steps),) = known
    # Their rows cannot be cut into steps, so they compare only with the same mix of batches.
    sizes = next(rank for rank in ranks if rank.steps).phases[0].by_batch
    mix = [f"{each.steps / steps:.4f} of {batch}" for batch, each in sorted(sizes.items())]

    def stepped(phase: ProfiledSteps) -> tuple[ProfiledSteps]:
        named = replace(phase, name=name, steps=steps)
        return (replace(named, by_batch={" and ".join(mix): named} if mix else {}),)

    return [each if each.steps else replace(each, phases=stepped(*each.phases)) for each in ranks]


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
    if not any(rows.groups for rows in table.devices.values()):
        problem = damaged[0].reason if damaged else "the profile has a header but no rows"
        raise InputError(problem, "use the profiler's original file, of steps that run kernels")
    for entry in damaged:
        logger.warning("%s: %s; the other rows are used", sheet.path, entry.reason)
    return damaged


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
    sources: list[_Source], chip: Chip, clues: ChipClues, options: dict[str, str]
) -> tuple[list[_Inferred], list[Skipped], list[list[RowGroup]]]:
    """Return the ops and skipped rows of all ranks together, and each rank's groups of rows."""
    inferred: dict[str, _Inferred] = {}
    unusable: dict[tuple[str, str], list[Group]] = {}
    readings: dict[object, tuple[ProfiledKernel, Op | str]] = {}  # ranks share most kernels
    entries: dict[object, _Inferred] = {}
    rows: list[list[RowGroup]] = []
    for source in sources:
        rows.append([])
        for group in source.rows.groups.values():
            if group.key not in readings:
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
                readings[group.key] = _reading(kernel, group, source, chip)
            kernel, op = readings[group.key]
            if isinstance(op, str):
                unusable.setdefault((group.op_type, op), []).append(group)
                rows[-1].append(_row_group(group, kernel, None, op))
                continue
            if (entry := entries.get(group.key)) is None:
                place = f"{source.row_word} {group.line}"
                if source.path != sources[0].path:
                    place += f" of {source.path}"
                new = _Inferred(op, len(inferred), place)
                entry = entries[group.key] = inferred.setdefault(identity_text(op), new)
            entry.groups.append(group)
            entry.assumed |= dict.fromkeys(op.assumed)
            rows[-1].append(_row_group(group, kernel, entry.index, ""))
    skipped = [
        Skipped(op_type, sum(group.count for group in members), _total_us(members), reason)
        for (op_type, reason), members in unusable.items()
    ]
    return list(inferred.values()), skipped, rows


def _reading(
    kernel: ProfiledKernel, group: Group, source: _Source, chip: Chip
) -> tuple[ProfiledKernel, Op | str]:
    """Return the kernel with its tensors, and its op or the reason why it has none."""
    try:
        for shapes in group.tensors[::3]:
            require_intact(shapes, source.spreadsheet_mark)
        inputs = read_slots("Input", *group.tensors[:3])
        kernel = replace(kernel, inputs=inputs, outputs=read_slots("Output", *group.tensors[3:]))
        return kernel, checked(_op_of(kernel, group), chip)
    except InputError as error:
        if isinstance(error, MangledCellError) and group.on_ai_core:
            message = "%s, %s %d: %s is skipped, as %s"
            logger.warning(message, source.path, source.row_word, group.line, group.op_type, error)
        return kernel, _why_no_kernel(group) or str(error)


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
