"""The profiler's SQLite file, as the rows that its kernel_details.csv would have.

Columns are selected by name, since versions rename them and MindStudio Insight adds its own.
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.workload.profile.columns import PIPES, Header, no_shapes
from tilefwk.workload.profile.sheet import Row, Sheet

_MAGIC = b"SQLite format 3\0"
_PROFILE_FILES = (
    "give ascend_pytorch_profiler_RANK.db or msprof_TIME.db, of a run that used the NPU; "
    "analysis.db holds only totals"
)
_NEEDED = {
    "TASK": ("globalTaskId", "startNs", "endNs"),
    "COMPUTE_TASK_INFO": ("globalTaskId", "opType", "inputShapes", "inputDataTypes"),
    "STRING_IDS": ("id", "value"),
}
_TEXTS = {  # the CSV's title: the column of COMPUTE_TASK_INFO, which holds an id of STRING_IDS
    "Name": "name",
    "Type": "opType",
    "Accelerator Core": "taskType",
    "OP State": "opState",
    **{
        f"{side} {part}": side.lower() + part.replace(" ", "")
        for side in ("Input", "Output")
        for part in ("Shapes", "Data Types", "Formats")
    },
}
_TIMES = {  # the CSV's title: the counter, which is in nanoseconds
    "aicore_time(us)": "aic_total_time",
    "aiv_time(us)": "aiv_total_time",
    **{f"{pipe}_time(us)": f"{pipe}_time" for pipe in PIPES},
}
_CYCLES = ("aic_total_cycles", "aiv_total_cycles")
_TITLES = (
    *("Step Id", "Start Time(us)", "Duration(us)", "Device_id", "Stream ID"),
    *("Model ID", "Block Dim"),
    *(*_TEXTS, *_TIMES, *_CYCLES),
)


def is_database(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False  # the reader of text says why


@contextmanager
def database_sheet(path: Path) -> Iterator[Sheet]:
    # Unless it is told that nothing changes, SQLite makes files beside one in WAL mode.
    is_settled = not any(Path(f"{path.resolve()}-{end}").exists() for end in ("wal", "journal"))
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable={int(is_settled)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield Sheet(str(path), Header(0, ",", _TITLES), _Profile(connection).rows(), False)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter in a damaged name
        fix = "copy it again, or export it again with `msprof --export=on`"
        raise InputError(f"the database is damaged or cut short ({error})", fix) from None


class _Profile:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute
        tables = self._run("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        self._tables = {str(name).upper() for (name,) in tables}
        self._require_kernels()
        self._strings = {
            at: str(text) for at, text in self._run("SELECT id, value FROM STRING_IDS")
        }
        shapes = self._run("SELECT DISTINCT opType, inputShapes FROM COMPUTE_TASK_INFO").fetchall()
        if shapes and all(self._text(each) == "N/A" for row in shapes for each in row):
            raise no_shapes("the profile was taken at level 0, without types and shapes")

    def rows(self) -> Iterator[Row]:
        steps = []
        if self._has("STEP_TIME", "id", "startNs"):
            query = "SELECT startNs, id FROM STEP_TIME WHERE typeof(startNs) = 'integer' ORDER BY 1"
            steps = self._run(query).fetchall()
        starts_ns = [start_ns for start_ns, _ in steps]
        query = " UNION ALL ".join([self._kernels(), *self._collectives()]) + " ORDER BY 1"
        for number, (start, end, *values) in enumerate(self._run(query), 1):
            is_timed = isinstance(start, int | float) and isinstance(end, int | float)
            times = [_microseconds(start), _microseconds(end - start)] if is_timed else ["", ""]
            # The device lags behind the host, so a task belongs to the last step that had begun.
            step = (
                steps[max(bisect_right(starts_ns, start) - 1, 0)][1] if steps and is_timed else ""
            )
            numbers, texts = values[:4], values[4 : 4 + len(_TEXTS)]
            cells = [step, *times, *numbers, *map(self._text, texts), *values[4 + len(_TEXTS) :]]
            yield number, ["" if cell is None else str(cell) for cell in cells]

    def _kernels(self) -> str:
        info, task = "COMPUTE_TASK_INFO", "TASK"
        # From version 1.2 on, blockDim counts the threads of a SIMT kernel.
        blocks = "blockNum" if self._has(info, "blockNum") else "blockDim"
        columns = [
            *(self._column(task, name) for name in ("startNs", "endNs", "deviceId", "streamId")),
            self._column(task, "modelId"),
            *(self._column(info, name) for name in (blocks, *_TEXTS.values())),
        ]
        tables = f"{info} LEFT JOIN {task} USING (globalTaskId)"
        counters = [*_TIMES.values(), *_CYCLES]
        if not self._has("TASK_PMU_INFO", "globalTaskId", "name", "value"):
            return f"SELECT {', '.join(columns + ['NULL'] * len(counters))} FROM {tables}"
        ids = {text: at for at, text in self._strings.items() if isinstance(at, int)}
        picked = ", ".join(
            f"max(CASE name WHEN {ids[name]} THEN value END) AS {name}"
            if name in ids
            else f"NULL AS {name}"
            for name in counters
        )
        tables += (
            f" LEFT JOIN (SELECT globalTaskId, {picked} FROM TASK_PMU_INFO GROUP BY 1) AS counters"
            " USING (globalTaskId)"
        )
        columns += [f"counters.{name} / 1000.0" for name in _TIMES.values()]
        columns += [f"counters.{name}" for name in _CYCLES]
        return f"SELECT {', '.join(columns)} FROM {tables}"

    def _collectives(self) -> list[str]:
        table = "COMMUNICATION_OP"
        if not self._has(table, "startNs", "endNs"):
            return []
        device, tables = self._column(table, "deviceId"), table
        linked = self._has(table, "connectionId") and self._has("TASK", "connectionId", "deviceId")
        if device == "NULL" and linked:  # version 1.0 gives the device only for its steps
            device = "steps.deviceId"
            tables += (
                " LEFT JOIN (SELECT connectionId, min(deviceId) AS deviceId FROM TASK GROUP BY 1)"
                " AS steps USING (connectionId)"
            )
        names = (self._column(table, name) for name in ("opName", "opType"))
        columns = ["startNs", "endNs", device, "NULL", "NULL", "0", *names, "'COMMUNICATION'"]
        columns += ["NULL"] * (len(_TITLES) - 1 - len(columns))
        return [f"SELECT {', '.join(columns)} FROM {tables}"]

    def _require_kernels(self) -> None:
        for table, columns in _NEEDED.items():
            if table not in self._tables:
                problem = f"the database has no table {table}, so it lists no kernels"
                raise InputError(problem, _PROFILE_FILES)
            for column in columns:
                if not self._has(table, column):
                    problem = f"the table {table} has no column {column}, as schemas 1.0 to 1.2 do"
                    raise InputError(problem, "export the profile as text, and give its CSV")

    def _has(self, table: str, *columns: str) -> bool:
        found = self._run("SELECT lower(name) FROM pragma_table_info(?)", (table,)).fetchall()
        return table in self._tables and all((name.lower(),) in found for name in columns)

    def _column(self, table: str, name: str) -> str:
        return f"{table}.{name}" if self._has(table, name) else "NULL"

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) else self._strings.get(value, "N/A")


def _microseconds(time_ns: float) -> str:
    """Write a time as text, since a double cannot hold a start time's 19 digits."""
    if not 0 <= time_ns < 2**63:
        return ""
    return "{}.{:03}".format(*divmod(round(time_ns), 1000))
