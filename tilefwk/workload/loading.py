"""Tell the input formats apart by their content. Only the reader of that format is loaded."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import Unpack

from tilefwk.base.errors import InputError, located
from tilefwk.base.keywords import takes
from tilefwk.base.limits import MAX_LINE_CHARACTERS
from tilefwk.workload.options import InputOptions, from_anywhere, is_recording
from tilefwk.workload.profile.columns import find_header, refuse_other_file
from tilefwk.workload.profile.database import database_sheet, is_database
from tilefwk.workload.profile.folder import profiles_in
from tilefwk.workload.profile.sheet import Sheet, csv_sheet
from tilefwk.workload.record import Workload
from tilefwk.workload.text import text_file

if TYPE_CHECKING:
    from tilefwk.workload.model.serving_shape import ServingShape

_SERVE = re.compile(r"vllm[\s\\]{1,200}serve\b|vllm\.entrypoints\.")
_DATA = re.compile(r"\A\s*\{|^(ops|soc) ?:", re.MULTILINE)

logger = logging.getLogger(__name__)


@takes(InputOptions)
def load(
    path: str | os.PathLike[str], soc: str | None = None, **options: Unpack[InputOptions]
) -> Workload:
    """Read a serve script, a profile or its folder, a config, a workload or a log of batches.

    `server:NAME` reads what the vLLM plugin has recorded in the store.
    `soc` overrides the file's chip. `kv_lens` gives the KV lengths that a profile does not record.
    `release`, `model`, `traffic` and `clients` are those of the server that a script starts.
    """
    return _load(Path(path), soc, options)


def load_to_compare(
    paths: Sequence[Path], soc: str | None, options: InputOptions
) -> list[Workload]:
    """A profile needs no chip beside another, since both are measured, nor beside a workload."""
    loaded = [_load(path, soc, options, guesses_chip=True) for path in paths]
    named = next((each.soc for each in loaded if not each.profile), None)
    if soc or not named:
        return loaded
    pairs = zip(paths, loaded, strict=True)
    return [_load(path, named, options) if each.profile else each for path, each in pairs]


def _load(
    path: Path, soc: str | None, options: InputOptions, guesses_chip: bool = False
) -> Workload:
    workload = _read(path, soc, options, guesses_chip)
    is_script = workload.server and not workload.recording
    for name in options if not (is_script or guesses_chip) else ():
        if name != "kv_lens":
            logger.warning("%s is not a serve script, so --%s has no effect", path, name)
    return replace(workload, options=from_anywhere(options))


def _read(path: Path, soc: str | None, options: InputOptions, guesses_chip: bool) -> Workload:
    if is_recording(path):
        from tilefwk.workload.server.recorded import read_recording

        return read_recording(str(path), soc)
    given = options.get("kv_lens")
    kv_lens = [given] if isinstance(given, int) else given

    def profile(name: Path, sheets: Iterable[AbstractContextManager[Sheet]]) -> Workload:
        from tilefwk.workload.profile.reader import read_profile

        return read_profile(name, sheets, soc, kv_lens, guesses_chip)

    with located(file=str(path)):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            paths = profiles_in(path)
            path = path if paths[1:] else paths[0]
            with located(file=str(path)):
                return profile(path, map(_sheet, paths))
        if is_database(path):
            return profile(path, [_sheet(path)])
        file = text_file(path)
        head = file.read(MAX_LINE_CHARACTERS)
        if header := find_header(head):
            return profile(path, [nullcontext(csv_sheet(file, header))])
        if kv_lens is not None:
            logger.warning("%s is not a profile, so --kv-lens has no effect", path)
        if _is_script(path, head):
            from tilefwk.workload.server.script import read_script

            return read_script(path, soc, options)
        refuse_other_file(path.stem, head)
        from tilefwk.workload.structured import read_structured

        return read_structured(file, head, soc)


def _is_script(path: Path, head: str) -> bool:
    """Say whether a file is shell. A workload or a log may well mention a serve command."""
    if path.suffix in (".sh", ".bash") or head.startswith("#!"):
        return True
    return bool(_SERVE.search(head)) and not _DATA.search(head)


@contextmanager
def _sheet(path: Path) -> Iterator[Sheet]:
    with located(file=str(path)):
        if is_database(path):
            with database_sheet(path) as sheet:
                yield sheet
        elif header := find_header((file := text_file(path)).read(MAX_LINE_CHARACTERS)):
            yield csv_sheet(file, header)
        else:
            raise InputError("the file has no header of a profile", "use the profiler's original")


def workload_from_model(
    path: str | os.PathLike[str], soc: str | None, serving: "ServingShape"
) -> Workload:
    """The prefill and decode kernels that one chip runs for a Hugging Face config.json."""
    from tilefwk.workload.structured import read_model_config

    with located(file=str(Path(path))):
        return read_model_config(text_file(Path(path)), soc, serving)
