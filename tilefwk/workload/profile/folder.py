"""The ranks inside a profiler's output folder, which may hold each in several forms."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_PROFILE_FOLDERS

logger = logging.getLogger(__name__)

# The forms of a run, the preferred one first. Only the PyTorch profiler's record the steps.
_FORMS = (
    "*kernel_details*.csv",
    "*ascend_*_profiler*.db",
    "*op_summary*.csv",
    "*msprof*.db",
)
_PROFILERS_FOLDER = re.compile(
    r"ASCEND_PROFILER_OUTPUT|PROF_.*|mindstudio_profiler_output|device_\d+|summary"
)
_NAMES_SHOWN = 3
_RANK_IN_NAME = re.compile(r"(?i)(?<![a-z])(dp|pp|tp|rank)[_-]?(\d{1,6})(?!\d)")
_RANK_IN_FILE = re.compile(r"(?:profiler_info|ascend_[a-z]+_profiler)_(\d{1,6})\.(?:json|db)")


def profiles_in(folder: Path) -> list[Path]:
    """Return one file for each rank, or for each device that msprof wrote apart."""
    forms = dict(_profiles_under(folder))
    if not forms:
        raise InputError(
            "the folder holds no kernel_details.csv, op_summary.csv or profiler's database",
            "name a file, or export the raw data first with `msprof --export=on --output=FOLDER`",
        )
    by_root = defaultdict(list)
    for path in sorted(forms, key=lambda path: (forms[path], path)):
        by_root[_root(path)].append(path)
    runs = []
    for root, paths in by_root.items():
        runs += (own := _runs(paths, forms))
        if len(paths) > len(own) == 1 and any(root == path.absolute().parent for path in paths):
            message = "%s is read; %s is left out, as it seems to be the same run in another form"
            logger.warning(message, own[0], _shown(paths[1:], folder))
    places = [place for path in runs if (place := place_of(path))]
    if len(set(places)) < len(places):
        raise several_runs(runs, folder)
    return sorted(runs, key=lambda path: (place_of(path), path))


def several_runs(paths: Sequence[Path], folder: Path) -> InputError:
    problem = f"the folder holds {len(paths)} profiles that are not the ranks of one run"
    return InputError(problem, f"keep one run's ranks in it, or name one: {_shown(paths, folder)}")


def place_of(path: Path) -> tuple[int, ...]:
    """Return the numbers that name a profile's rank, with the rank itself last; or none.

    vLLM names a folder as in dp0_pp0_tp1_rank1. PyTorch's profiler numbers two of its files.
    """
    folder = path if path.is_dir() else _root(path)
    for name in (path.name, folder.name):
        found = {word.lower(): int(number) for word, number in _RANK_IN_NAME.findall(name)}
        if "rank" in found:
            return tuple(found.get(word, 0) for word in ("dp", "pp", "tp", "rank"))
    names = [path.name, *(each.name for each in folder.glob("profiler_info_*.json"))]
    ranks = [int(match[1]) for name in names if (match := _RANK_IN_FILE.fullmatch(name))]
    return (0, 0, 0, ranks[0]) if len(set(ranks)) == 1 else ()


def _profiles_under(folder: Path) -> Iterator[tuple[Path, int]]:
    """Each with its form, at any depth. Links are followed, and lead to no file twice."""
    seen: set[str] = set()

    def is_new(path: Path) -> bool:
        count = len(seen)
        seen.add(os.path.realpath(path))
        return len(seen) > count

    def warn(error: OSError) -> None:
        logger.warning("%s is left out: it cannot be read (%s)", error.filename, error.strerror)

    is_new(folder)
    for parent, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        folders[:] = [name for name in sorted(folders) if is_new(Path(parent, name))]
        if len(seen) > MAX_PROFILE_FOLDERS:
            problem = f"the folder holds more than {MAX_PROFILE_FOLDERS:,} folders"
            raise InputError(problem, "name the folder of one run, or its file")
        for name in sorted(files):
            form = next((at for at, each in enumerate(_FORMS) if fnmatch(name.lower(), each)), None)
            # macOS and Excel leave files of their own beside one, under a prefix.
            if form is not None and name[0] not in ".~" and is_new(path := Path(parent, name)):
                yield path, form


def _root(path: Path) -> Path:
    """The folder that the user gave the profiler."""
    return next(p for p in path.absolute().parents if not _PROFILERS_FOLDER.fullmatch(p.name))


def _runs(paths: list[Path], forms: dict[Path, int]) -> list[Path]:
    """A file for each run under one root. A run has each form once, and one PROF_ folder."""
    by_form, by_capture = defaultdict(list), dict[str, Path]()
    for path in paths:
        by_form[forms[path]].append(path)
        for part in path.absolute().relative_to(_root(path)).parts[:-1]:
            if part.startswith("PROF_"):
                by_capture.setdefault(part, path)
    return max([*by_form.values(), list(by_capture.values())], key=len)


def _shown(paths: Sequence[Path], folder: Path) -> str:
    names = [str(path.relative_to(folder)) for path in paths[:_NAMES_SHOWN]]
    return ", ".join(names) + ", ..." * (len(paths) > _NAMES_SHOWN)
