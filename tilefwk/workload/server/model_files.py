"""Where a served model's config.json is on this machine. Nothing is downloaded."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.workload.server.command import ServeCommand

_CONFIG = "config.json"
_FIX = f"pass --model with a folder that holds its {_CONFIG}; tilefwk downloads nothing"


def config_path(command: ServeCommand, given: str | os.PathLike[str] | None) -> Path:
    """Return the config in `given`, else in the command's folder, else in a hub's local cache."""
    if given is not None:
        if found := _first_file(Path(given, _CONFIG), Path(given)):
            return found
        if found := _first_file(*_cached(command, str(given))):
            return found
        raise InputError(f"there is no {_CONFIG} in {given}", "give the model's folder", "--model")
    try:
        name = command.word("model")
    except InputError as error:
        problem = error.problem.replace("--model", "the model")
        raise InputError(problem, f"set it, or {_FIX}", error.place) from None
    if not name and command.has_unread_config:
        fix = "write --config FILE, with a blank"
        raise InputError("vLLM does not read --config=FILE", fix, command.place("config"))
    if not name:
        raise InputError("the command names no model", "put it right after `vllm serve`")
    folders = [*_mounted(command, name), command.launch.folder / name, Path(name)]
    if found := _first_file(*(folder / _CONFIG for folder in folders), *_cached(command, name)):
        return found
    problem = f"the model {name[:200]} is neither a folder here nor in a local cache"
    raise InputError(problem, _FIX, command.place("model"))


def _first_file(*paths: Path) -> Path | None:
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 (any name)


def _mounted(command: ServeCommand, name: str) -> Iterator[Path]:
    """Yield the host's folders that `docker run -v` shows under the model's path."""
    words = [word.text for word in command.launch.words[: command.program]]
    for flag, volume in pairwise(words):
        host, _, inside = volume.partition(":")
        if flag in ("-v", "--volume") and Path(name).is_relative_to(inside.partition(":")[0]):
            yield command.launch.folder / host / Path(name).relative_to(inside.partition(":")[0])


def _cached(command: ServeCommand, name: str) -> list[Path]:
    """Return the places of a hub's model: Hugging Face's first, unless vLLM is told otherwise."""
    known = os.environ | {key: word.text for key, word in command.environment.items()}
    home = Path(known.get("HOME") or "~").expanduser()
    own = [Path(flag.values[0]) for flag in command.all_of("download-dir")]
    hugging_face = Path(known.get("XDG_CACHE_HOME") or home / ".cache", "huggingface")
    hub = known.get("HF_HUB_CACHE") or known.get("HUGGINGFACE_HUB_CACHE")
    hubs = [*own, Path(hub or Path(known.get("HF_HOME") or hugging_face, "hub"))]
    snapshots = [
        path
        for each in hubs
        for path in _snapshots(each / f"models--{name.replace('/', '--')}", command)
    ]
    scope = Path(known.get("MODELSCOPE_CACHE") or home / ".cache" / "modelscope" / "hub")
    scoped = [
        root / spelled / _CONFIG
        for root in (*own, scope / "models", scope, scope / "hub" / "models", scope / "hub")
        for spelled in (name, name.replace(".", "___"))  # ModelScope's folders have no dots
    ]
    prefers_scope = known.get("VLLM_USE_MODELSCOPE", "").lower() in ("true", "1")
    return [*scoped, *snapshots] if prefers_scope else [*snapshots, *scoped]


def _snapshots(repository: Path, command: ServeCommand) -> Iterator[Path]:
    revision = command.word("revision")
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / (revision or "main")).read_text().strip()
        yield repository / "snapshots" / commit / _CONFIG
    with suppress(OSError, ValueError):
        found = [each / _CONFIG for each in sorted((repository / "snapshots").iterdir())]
        yield from (each for each in found if each.parent.name.startswith(revision or ""))
