"""One pass over a profile's rows, which keeps a total for each distinct kernel."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter
from tempfile import SpooledTemporaryFile

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_OPS, MAX_PROFILE_RANKS
from tilefwk.workload.fields import too_many_ops
from tilefwk.workload.profile.columns import PIPES, TENSOR_COLUMNS, columns_of
from tilefwk.workload.profile.numbers import (
    has_ambiguous_comma,
    is_missing,
    proven_mark,
    read_number,
    read_start_ns,
)
from tilefwk.workload.profile.ranks import Collectives
from tilefwk.workload.profile.sheet import Row, Sheet
from tilefwk.workload.profile.timeline import Timeline

_ROWS_FOR_DECIMAL_MARK = 1000
_ROWS_FOR_COUNTERS = 32  # of each kernel: reading every row's would triple the time
# A causal mask nearly halves the cube's time and leaves no other trace, so rows of attention
# whose cube times differ by this factor are inferred apart.
_MAC_STEP = math.log(1.25)
_ATTENTION = re.compile(r"(?i)attention")
_COUNTER_SLACK = 1.05  # counters and durations come from different clocks
_COMMUNICATION = re.compile(
    r"(?i)hcom|hccl|communication|MoeDistribute|AivKernel"
    r"|(all(reduce|gather|toall)|reduce_?scatter|broadcast|(batch)?send|rec[ev])\w*AicpuKernel"
)
_SPOOLED_BYTES = 2**20  # of one device's timeline, beyond which it waits on disk
_SECOND_LISTING = "AivKernel"  # the name of the task that runs a collective on the vector cores
_AI_CORE_UNITS = ("AI_CORE", "AI_VECTOR_CORE", "MIX_AIC", "MIX_AIV")
_DTYPES = re.compile(r"DT_|FLOAT|U?INT|BOOL|DOUBLE|UNDEFINED")
_SIGN_OF_DECIMAL_COMMAS = re.compile(r",|\.\d{3}\.")
_PLACING = ("device", "start", "step", "stream", "model")
_SHORT, _LONG = "fewer fields than the header", "more fields than the header"


@dataclass(slots=True)
class Group:
    """The rows that describe the same kernel."""

    index: int
    line: int
    key: object  # equal for the same kernel on another rank
    name: str
    op_type: str
    unit: str  # empty where the profile does not say
    tensors: tuple[str, ...]  # the cells of TENSOR_COLUMNS
    attributes: dict[str, str]
    block_dim: int
    clock_mhz: float | None
    communicates: bool
    count: int = 0
    total_us: float = 0.0
    pipe_sums_us: dict[str, float] = field(default_factory=dict)
    pipe_rows: int = 0
    pipe_rows_us: float = 0.0

    @property
    def mac_us(self) -> float | None:
        mac_sum_us = self.pipe_sums_us.get("aic_mac") or self.pipe_sums_us.get("mac")
        return mac_sum_us / self.pipe_rows if mac_sum_us else None

    @property
    def on_ai_core(self) -> bool:
        return self.unit in ("", *_AI_CORE_UNITS) and not self.communicates


@dataclass
class DeviceRows:
    """The rows of one device. `groups` are in the order first seen."""

    timeline: Timeline
    groups: dict[object, Group] = field(default_factory=dict)
    collectives: Collectives = field(default_factory=Collectives)


def too_many_ranks() -> InputError:
    problem = f"the profile holds more than {MAX_PROFILE_RANKS} ranks"
    return InputError(problem, "give those of a few nodes")


class Table:
    """One file's rows by device. `damaged` lists lines by what is wrong with them."""

    def __init__(self, sheet: Sheet, files: ExitStack) -> None:
        """`files` closes the timelines' temporary files."""
        header = sheet.header
        self.devices: dict[str, DeviceRows] = {}
        self.damaged: dict[str, list[int]] = {}
        self._files, self._is_text = files, sheet.is_text
        self._device = ""  # of the last row that named one
        self._listed_once: set[int] = set()  # hashes of collectives
        self._traits: dict[object, tuple[bool, bool]] = {}
        self._header = header
        self._columns = columns = columns_of(header)
        self._index = columns.index
        self._pipes = {pipe: columns.index[pipe] for pipe in PIPES if pipe in columns.index}
        names = ("op_type", "unit", "block_dim", *TENSOR_COLUMNS)
        described = [columns.index[name] for name in names if name in columns.index]
        self._description = itemgetter(*described, *columns.attributes.values())
        self._placing = itemgetter(*(columns.index.get(name, -1) for name in _PLACING))
        self._file_op_type = sheet.op_type

        rows = self._whole_rows(sheet.rows)
        first_rows = list(islice(rows, _ROWS_FOR_DECIMAL_MARK))
        self.decimal_mark = self._decimal_mark(first_rows)
        # The counters' columns hold N/A too, so a program may have saved them as text.
        sample = first_rows[:_ROWS_FOR_COUNTERS]
        counters = [cells[at] for _, cells in sample for at in self._pipes.values()]
        has_points = any("." in cell for cell in counters)
        self._counter_mark = proven_mark(counters) or ("." if has_points else self.decimal_mark)
        for line, cells in chain(first_rows, rows):
            self._add(line, cells)
        for device in self.devices.values():
            device.timeline.spool()

    def _whole_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield each with an empty last cell, which stands for the columns that the file lacks."""
        titles, shapes = self._header.titles, self._index["input_shapes"]
        width = len(titles)
        for line, cells in rows:
            while len(cells) > width and not cells[-1].strip():
                cells.pop()
            if not any(map(str.strip, cells)):
                continue
            if len(cells) != width:
                self._note(_SHORT if len(cells) < width else _LONG, line)
            elif cells[shapes] != titles[shapes]:  # joined files repeat their header
                cells.append("")
                yield line, cells

    def _note(self, fault: str, line: int) -> None:
        self.damaged.setdefault(fault, []).append(line)

    def _decimal_mark(self, rows: list[Row]) -> str:
        durations = [(line, cells[at]) for line, cells in rows for at in self._columns.durations]
        titles = enumerate(self._header.titles)
        others = [at for at, title in titles if re.search(r"(?i)time|ratio", title)]
        others = [at for at in others if at != self._index.get("start")]
        mark = proven_mark(cell for _, cell in durations)
        if mark is None:  # 48.680 reads either way, but most files have no sign of a comma at all
            numbers = [cells[at] for _, cells in rows for at in (*self._columns.durations, *others)]
            if not _SIGN_OF_DECIMAL_COMMAS.search("\n".join(numbers)):
                return "."
            # A column of text keeps its points in a file of decimal commas.
            marks = {proven_mark(cells[at] for _, cells in rows) for at in others}
            mark = next((each for each in ",." if each in marks), None)
        has_commas = any("," in cell for _, cell in durations)
        for line, cell in durations:
            if mark is None and has_ambiguous_comma(cell):
                problem = f"the comma in the duration {cell!r} may mark decimals or thousands"
                raise InputError(problem, "save the file with decimal points", f"line {line}")
            # A spreadsheet that expects decimal commas turns 1892.920 into 1.892.920.
            if mark == "," and not has_commas and "." in cell:
                problem = f"a spreadsheet took the decimal point of {cell[:40]!r} for thousands"
                raise InputError(problem, "use the profiler's original file", f"line {line}")
        return mark or "."

    def _add(self, line: int, cells: list[str]) -> None:
        mark = self.decimal_mark
        for position in self._columns.durations:
            if (duration_us := read_number(cells[position], mark)) is not None:
                break
        else:
            return self._note("no duration that can be read", line)
        device, start, step, stream, model = self._placing(cells)
        if device != self._device or not self.devices:
            self._turn_to(device)
        rows = self.devices[self._device]
        start_ns = read_start_ns(start, mark)
        description = self._description(cells)
        if (traits := self._traits.get(description)) is None:
            traits = self._traits[description] = self._traits_of(cells)
        communicates, is_attention = traits
        if communicates:
            name = self._cell(cells, "name").strip()
            is_task = name.startswith(_SECOND_LISTING)
            if not is_task and "CPU" not in self._cell(cells, "unit").upper():
                rows.collectives.add(name or self._op_type(cells), start_ns, duration_us)
            if self._was_listed(is_task, start_ns, duration_us):
                return None
        mac_us = is_attention and self._number(cells, "aic_mac")
        key = (description, mac_us and round(math.log(mac_us) / _MAC_STEP))
        if (group := rows.groups.get(key)) is None:
            if fault := self._fault(cells):
                return self._note(fault, line)
            if len(rows.groups) == MAX_OPS:
                raise too_many_ops()
            group = rows.groups[key] = self._group(len(rows.groups), line, key, cells)
        group.count += 1
        group.total_us += duration_us
        if group.count <= _ROWS_FOR_COUNTERS:
            self._add_counters(group, cells, duration_us)
        return rows.timeline.add(start_ns, duration_us, group.index, (step, stream, model))

    def _turn_to(self, cell: str) -> None:
        """Choose the device of the next row. One that names none stays with the row before it."""
        if not is_missing(cell):
            self._device = re.sub(r"[.,]0+$", "", cell.strip())  # as pandas saves such a column
            if "" in self.devices:
                self.devices[self._device] = self.devices.pop("")
        if self._device not in self.devices:
            if len(self.devices) == MAX_PROFILE_RANKS:
                raise too_many_ranks()
            file = self._files.enter_context(SpooledTemporaryFile(_SPOOLED_BYTES))  # noqa: SIM115
            self.devices[self._device] = DeviceRows(Timeline(file, may_be_rounded=self._is_text))

    def _op_type(self, cells: list[str]) -> str:
        has_type = "op_type" in self._index
        op_type = self._cell(cells, "op_type").strip() if has_type else self._file_op_type
        return op_type if op_type and op_type != "0" else "N/A"  # CANN 7 gives a MemSet the type 0

    def _traits_of(self, cells: list[str]) -> tuple[bool, bool]:
        """Whether the row communicates, and whether it is attention."""
        op_type = self._op_type(cells)
        labels = (op_type, self._cell(cells, "unit").strip(), self._cell(cells, "name").strip())
        communicates = any(map(_COMMUNICATION.match, labels[:2])) or labels[2] == _SECOND_LISTING
        return communicates, bool(_ATTENTION.search(op_type))

    def _was_listed(self, is_task: bool, start_ns: int | None, duration_us: float) -> bool:
        """A collective may be listed again as the task that runs it, with the same times."""
        if start_ns is None:
            return False
        if (other := hash((self._device, start_ns, duration_us, not is_task))) in self._listed_once:
            self._listed_once.remove(other)
            return True
        self._listed_once.add(hash((self._device, start_ns, duration_us, is_task)))
        return False

    def _fault(self, cells: list[str]) -> str:
        """Why a row's duration is not a kernel's; empty if it is."""
        # A spreadsheet pads a short row, whose dtypes then stand in the shapes' column.
        if _DTYPES.match(self._cell(cells, "input_shapes")):
            return _SHORT
        labels = [self._cell(cells, name) for name in ("op_type", "unit") if name in self._index]
        has_tensors = any(self._cell(cells, name).strip() for name in TENSOR_COLUMNS)
        if not has_tensors and not (labels and all(map(str.strip, labels))):
            return "a duration but no kernel, as a row of totals has"
        return ""

    def _add_counters(self, group: Group, cells: list[str], duration_us: float) -> None:
        mark, pipes = self._counter_mark, self._pipes.items()
        times_us = {pipe: time for pipe, at in pipes if (time := read_number(cells[at], mark))}
        # One counter above the duration shows that the row's counters are not this task's.
        if times_us and max(times_us.values()) <= duration_us * _COUNTER_SLACK:
            group.pipe_rows += 1
            group.pipe_rows_us += duration_us
            for pipe, time_us in times_us.items():
                group.pipe_sums_us[pipe] = group.pipe_sums_us.get(pipe, 0.0) + time_us

    def _group(self, index: int, line: int, key: object, cells: list[str]) -> Group:
        unit = self._cell(cells, "unit").strip().upper()
        block_dim = int(self._number(cells, "block_dim") or 0)
        attributes = self._columns.attributes.items()
        return Group(
            index=index,
            line=line,
            key=key,
            name=self._cell(cells, "name").strip(),
            op_type=self._op_type(cells),
            unit="" if is_missing(unit) else unit,
            tensors=tuple(self._cell(cells, name) for name in TENSOR_COLUMNS),
            attributes={
                name: cells[at].strip(' \t"')
                for name, at in attributes
                if not is_missing(cells[at])
            },
            block_dim=block_dim,
            clock_mhz=self._clock_mhz(cells, block_dim),
            communicates=self._traits[self._description(cells)][0],
        )

    def _clock_mhz(self, cells: list[str], block_dim: int) -> float | None:
        """The profiler derives a core's time from the cycles of all blocks and its clock."""
        for core in ("cube", "vector"):
            cycles = self._number(cells, f"{core}_cycles")
            time_us = self._number(cells, f"{core}_time")
            if cycles and time_us and block_dim:
                return cycles / time_us / block_dim
        return None

    def _cell(self, cells: list[str], name: str) -> str:
        return cells[self._index.get(name, -1)]

    def _number(self, cells: list[str], name: str) -> float | None:
        return read_number(self._cell(cells, name), self._counter_mark)
