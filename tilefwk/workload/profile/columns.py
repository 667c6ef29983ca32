"""Find a profile's header, and give the columns of every dialect the same names."""

import csv
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from tilefwk.base.errors import InputError

PROFILE_AGAIN = (
    "profile again with record_shapes=True and profiler_level=ProfilerLevel.Level1, "
    "or with `msprof --task-time=l1`"
)
TENSOR_COLUMNS = tuple(
    f"{side}_{part}" for side in ("input", "output") for part in ("shapes", "data_types", "formats")
)
_SINGLE_CORE_PIPES = ("mac", "vec", "scalar", "mte1", "mte2", "mte3")  # the first-generation 910
PIPES = (
    *(f"aic_{pipe}" for pipe in ("mac", "scalar", "mte1", "mte2", "mte3", "fixpipe")),
    *(f"aiv_{pipe}" for pipe in ("vec", "scalar", "mte2", "mte3")),
    *_SINGLE_CORE_PIPES,
)

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_MAX_HEADER_CHARACTERS = 2**14
_MEASURES = ("", "average", "profilingaverage", "microbench")  # msmodeling's prefixes, best first


def _plain(title: str) -> str:
    """Strip a header of case, spacing and punctuation.

    Full-width letters and the micro sign are folded.
    """
    folded = unicodedata.normalize("NFKC", title).lower().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[^a-z0-9]", "", folded)


def _measured(*titles: str) -> tuple[str, ...]:
    return tuple(prefix + _plain(title) for prefix in _MEASURES for title in titles)


_TITLES: dict[str, tuple[str, ...]] = {
    "op_type": ("type", "optype"),
    "unit": ("acceleratorcore", "tasktype"),
    "start": ("starttimeus", "taskstarttimeus"),
    "duration": _measured("duration us", "task duration us"),
    "block_dim": ("blockdim", "blocknum"),
    "cube_time": _measured("aicore time us"),
    "cube_cycles": _measured("aic total cycles", "total cycles"),
    "vector_time": _measured("aiv time us"),
    "vector_cycles": _measured("aiv total cycles"),
    **{name: (_plain(name),) for name in TENSOR_COLUMNS},
    **{pipe: _measured(f"{pipe} time us") for pipe in PIPES},
}
_LABELS = {  # words too common to mark a line as the header
    "name": ("name", "opname"),
    "step": ("stepid", "step"),
    "stream": ("streamid",),
    "device": ("deviceid",),
    "model": ("modelid",),
}
_ATTRIBUTES = {
    prefix + _plain(name): name
    for prefix in ("", "runtime")
    for name in (
        "avg_seq_len",
        "actual_seq_lengths_values",
        "actual_seq_lengths_kv_values",
        "input_layout",
        "num_heads",
        "num_key_value_heads",
        "sparse_mode",
        "block_size",
        "op_state",
    )
}


_OTHER_FILES = {  # what the profiler writes beside its kernels, by name and by typical titles
    "op_statistic": ("totals for each op type", ("optype", "count", "totaltimeus")),
    "api_statistic": ("totals of the host's calls", ("apiname", "count")),
    "operator_details": ("PyTorch's operators on the host", ("hostselfdurationus",)),
    "step_trace": ("totals for each step", ("computing", "overlapped", "free")),
    "task_time": ("tasks without their shapes", ("kernelname", "kerneltype", "tasktimeus")),
    "operator_memory": ("allocations of memory", ("sizekb", "allocationtimeus")),
    "memory_record": ("the memory in use", ("component", "totalallocatedmb")),
    "npu_module_mem": ("the memory in use", ("component", "totalreservedmb")),
    "communication_statistic": ("totals of the collectives", ()),
    "communication_matrix": ("the traffic between ranks", ()),
    "communication": ("details of the collectives", ()),
    "trace_view": ("a timeline for a viewer", ()),
    "msprof": ("a timeline for a viewer", ()),
    "profiler_info": ("the profiler's settings", ()),
    "profiler_metadata": ("the profiler's settings", ()),
}


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    titles: tuple[str, ...]  # without the empty ones that a spreadsheet adds at the end


@dataclass(frozen=True)
class Columns:
    """Where each column is, by the names of `_TITLES` and `_LABELS`."""

    index: Mapping[str, int]
    durations: tuple[int, ...]  # msmodeling has up to three, and a row may fill any of them
    attributes: Mapping[str, int]


def find_header(head: str) -> Header | None:
    """The first line that titles at least three of a profile's columns."""
    known = {title for titles in _TITLES.values() for title in titles}
    for number, line in enumerate(head.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES], 1):
        if len(line) > _MAX_HEADER_CHARACTERS or re.match(r"\s*[{\[#-].*[:{]|\s*\w+: ", line):
            continue  # YAML or JSON, which may mention such words
        for delimiter in _DELIMITERS:
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if len(known.intersection(map(_plain, titles))) >= 3:
                while not titles[-1].strip():
                    titles.pop()
                return Header(number, delimiter, tuple(titles))
    return None


def refuse_other_file(stem: str, head: str) -> None:
    """Raise if this is one of the profiler's files that list no kernels."""
    if re.search(r"\b(ops|model_type|kv_lens)\b", head):
        return  # an input of another kind, whatever its name
    titles = set(map(_plain, re.split(f"[{_DELIMITERS}]", head.partition("\n")[0])))
    for name, (holds, typical) in _OTHER_FILES.items():
        if re.fullmatch(rf"{name}(_time)?[_\d]*", stem) or (typical and titles >= set(typical)):
            fix = "give the kernel_details.csv or op_summary.csv beside it, or the whole folder"
            raise InputError(f"this is the profiler's {name} file, which holds only {holds}", fix)


def no_shapes(cause: str, place: str = "") -> InputError:
    return InputError(f"{cause}, so nothing in it can be tuned", PROFILE_AGAIN, place)


def columns_of(header: Header) -> Columns:
    place = f"line {header.line}"
    plain = [_plain(title) for title in header.titles]
    found = {
        name: [plain.index(title) for title in titles if title in plain]
        for name, titles in _TITLES.items()
    }
    index = {name: positions[0] for name, positions in found.items() if positions}
    for position in index.values():
        if plain.count(plain[position]) > 1:
            problem = f"the column {header.titles[position].strip()!r} is repeated"
            raise InputError(problem, "keep one of them", place)
    if "duration" not in index:
        fix = "use the profiler's own kernel_details.csv or op_summary.csv, in microseconds"
        raise InputError("there is no column `Duration(us)` or `Task Duration(us)`", fix, place)
    if "input_shapes" not in index or "input_data_types" not in index:
        raise no_shapes("the profile records no shapes and dtypes", place)
    index |= {n: plain.index(title) for n in _LABELS for title in _LABELS[n] if title in plain}
    attributes = {_ATTRIBUTES[title]: at for at, title in enumerate(plain) if title in _ATTRIBUTES}
    return Columns(index, tuple(found["duration"]), attributes)
