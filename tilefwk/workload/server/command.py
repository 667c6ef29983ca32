"""The `vllm serve` command of a script: its flags in vLLM's spellings, and its environment."""

import copy
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, located
from tilefwk.base.limits import MAX_SCRIPT_BYTES
from tilefwk.workload.document import parse_document
from tilefwk.workload.server.record import Changes
from tilefwk.workload.server.shell import (
    ShellLaunch,
    Word,
    is_wholly_unknown,
    launches_of,
    why_unknown,
)
from tilefwk.workload.text import text_file

# The flags that concern us. Only these are completed from a prefix.
SWITCHES = (
    "async-scheduling",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-prefix-caching",
    "enforce-eager",
)
JSON_FLAGS = (
    "additional-config",
    "compilation-config",
    "hf-overrides",
    "kv-transfer-config",
    "speculative-config",
)
SIZES_FLAG = "cudagraph-capture-sizes"
_VALUED = (
    *JSON_FLAGS,
    SIZES_FLAG,
    "block-size",
    "config",
    "cpu-offload-gb",
    "data-parallel-size",
    "decode-context-parallel-size",
    "download-dir",
    "gpu-memory-utilization",
    "kv-cache-dtype",
    "kv-cache-memory-bytes",
    "max-cudagraph-capture-size",
    "max-model-len",
    "max-num-batched-tokens",
    "max-num-seqs",
    "model",
    "nnodes",
    "num-gpu-blocks-override",
    "optimization-level",
    "performance-mode",
    "pipeline-parallel-size",
    "prefill-context-parallel-size",
    "quantization",
    "revision",
    "spec-method",
    "spec-model",
    "spec-tokens",
    "tensor-parallel-size",
)
_KNOWN = (*_VALUED, *SWITCHES, *(f"no-{name}" for name in SWITCHES))
_SHORT = {
    "cc": "compilation-config",
    "dcp": "decode-context-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "O": "optimization-level",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "sc": "speculative-config",
    "tp": "tensor-parallel-size",
}
_FLAG = re.compile(r"(?s)(?:-(O)(\d)|(--?)([A-Za-z][\w-]*)((?:\.[^=]*)?)(?:=(.*))?)")
_API_SERVER = "vllm.entrypoints.openai.api_server"
_CONTAINERS = ("docker", "podman", "nerdctl")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_TYPOGRAPHY = re.compile("^[\u2013\u2014\uff0d]|[\xa0\u3000\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True)
class Flag:
    name: str  # in full, with dashes and without those in front
    values: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # of a dotted flag; the last ends in + for a list
    words: tuple[Word, ...] = ()  # as the script has them; none if it is from elsewhere
    place: str = ""
    spelling: str = ""  # vLLM joins only the dotted keys of one spelling


@dataclass(frozen=True)
class ServeCommand:
    """A getter raises InputError if its setting is malformed, or unknown without a run."""

    path: Path
    text: str  # the whole script
    launch: ShellLaunch
    program: int  # the index of the word `vllm`, or of its Python
    flags: tuple[Flag, ...]  # those of --config first; the model is the flag `model`
    environment: Mapping[str, Word]
    unread: tuple[str, ...] = ()  # why some words are unknown, which may hold further flags
    lost: tuple[Flag, ...] = ()  # written after a broken line continuation
    others: tuple[ShellLaunch, ...] = ()  # the same command again, as on another port

    @property
    def in_container(self) -> bool:
        return any(word.text in _CONTAINERS for word in self.launch.words[: self.program])

    @property
    def has_unread_config(self) -> bool:
        """Return True for `--config=FILE`: vLLM looks only for the word `--config` itself."""
        return any(flag.words[0].text != "--config" for flag in self.all_of("config") if flag.words)

    def all_of(self, name: str) -> list[Flag]:
        return [flag for flag in self.flags if flag.name in (name, f"no-{name}")]

    def place(self, name: str) -> str:
        return next((flag.place for flag in reversed(self.all_of(name))), "")

    def switch(self, name: str) -> bool | None:
        return next((flag.name == name for flag in reversed(self.all_of(name))), None)

    def texts(self, name: str) -> tuple[str, ...] | None:
        given = self.all_of(name)
        return tuple(self.known(each, name) for each in given[-1].values) if given else None

    def word(self, name: str) -> str | None:
        return (self.texts(name) or (None,))[0]

    def integer(self, name: str) -> int | None:
        return self.whole_number(self.word(name), name)

    def whole_number(self, value: object, name: str) -> int | None:
        """Check a positive number of the flag `name`, in which 8k is 8,000 and 8K is 8,192."""
        if value is None:
            return None
        text = self.known(str(value), name).strip()
        if found := re.fullmatch(r"(\d{1,15})([KMG]?)|(\d{1,15}(?:\.\d+)?)([kmg])", text):
            number = int(float(found[1] or found[3]) * _UNITS.get(found[2] or found[4], 1))
            if number > 0:
                return number
        raise self.invalid(name, text, "give a whole number from 1 up")

    def mapping(self, name: str) -> dict[str, Any]:
        """Return a JSON flag's value. Dotted keys replace a whole value; they do not join it."""
        given = self.all_of(name)
        if spellings := list(dict.fromkeys(flag.spelling for flag in given if flag.keys)):
            merged: dict[str, Any] = {}
            for flag in given:
                if flag.keys and flag.spelling == spellings[-1]:
                    _put_dotted(merged, flag)
            return merged
        if not given:
            return {}
        try:
            value = json.loads(text := given[-1].values[0])
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            fix = "give a JSON object with double quotes, and put single quotes around it"
            raise self.invalid(name, self.known(text, name), fix)
        return value

    def json_text(self, name: str) -> str:
        return self.known(_json(self.mapping(name)), name)

    def key(self, name: str, *keys: str) -> Any:
        """Return one nested value of a JSON flag, or None."""
        value: Any = self.mapping(name)
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, dict):
            self.known(str(value) if isinstance(value, str) else _json(value), name)
        return value

    def variable(self, name: str) -> str | None:
        if (word := self.environment.get(name)) and (cause := why_unknown(word.text)):
            fix = "set it, or write the value into the script"
            raise InputError(f"{cause}, so {name} has no value", fix, f"line {word.line}")
        return word.text if word else None

    def known(self, text: str, name: str) -> str:
        if cause := why_unknown(text):
            fix = "set it in the environment, or write the value into the script"
            raise InputError(f"{cause}, so --{name} has no value", fix, self.place(name))
        return text

    def invalid(self, name: str, text: str, fix: str) -> InputError:
        return InputError(f"--{name} cannot be {text[:60]!r}", fix, self.place(name))

    def changed(self, changes: Changes) -> "ServeCommand":
        """Return the command with other settings. `rewriting.script_with` writes its script."""
        variables, flags = self.respelled(changes)
        environment = {
            name: word for name, word in self.environment.items() if name not in variables
        }
        environment |= {name: Word(text) for name, text in variables.items() if text is not None}
        kept = [flag for flag in self.flags if flag.name.removeprefix("no-") not in flags]
        added = [flag for flag in flags.values() if flag]
        return replace(self, flags=(*kept, *added), environment=environment)

    def respelled(self, changes: Changes) -> tuple[dict[str, str | None], dict[str, Flag | None]]:
        """Return the changes as whole variables and whole flags; None stands for a removal."""
        variables: dict[str, str | None] = {}
        values: dict[str, Any] = {}
        for target, value in changes.items():
            if re.fullmatch(r"[A-Z_][A-Z0-9_]+", target):
                text = str(int(value) if isinstance(value, bool) else value)
                variables[target] = None if value is None else text
                continue
            written, *keys = target.lstrip("-").split(".")
            name = _SHORT.get(written) or _full_name(written)
            if name.removeprefix("no-") in SWITCHES and name not in SWITCHES:
                name, value = name.removeprefix("no-"), value if value is None else not value
            if keys:
                whole = values.get(name) or copy.deepcopy(self.mapping(name))
                _put(whole, keys, value)
                value = whole
            values[name] = value
        return variables, {name: _flag_of(name, value) for name, value in values.items()}

    def spelled(self, changes: Changes) -> str:
        """Return the changes as a user would type them, with dotted keys if the user has such."""
        dotted = {}
        for target, value in changes.items():
            name, dot, keys = target.partition(".")
            spellings = [flag.spelling for flag in self.all_of(name) if flag.keys]
            if dot and spellings and value is not None:
                start = "-" if spellings[-1] in _SHORT else "--"
                text = value if isinstance(value, str) else _json(value).replace(" ", "")
                dotted[target] = f"{start}{spellings[-1]}.{keys}={shlex.quote(text)}"
        whole = {target: value for target, value in changes.items() if target not in dotted}
        variables, flags = self.respelled(whole)
        lines = [
            f"unset {name}" if text is None else f"export {name}={shlex.quote(text)}"
            for name, text in variables.items()
        ]
        lines.append(" ".join([*map(flag_text, filter(None, flags.values())), *dotted.values()]))
        return "; ".join(filter(None, lines))


def flag_text(flag: Flag) -> str:
    text = shlex.join([f"--{flag.name}", *flag.values])
    return re.sub("\ue000[0-9a-f]*\ue001", "...", text)


def read_command(path: Path, text: str | None = None) -> ServeCommand:
    """Read the one serve command of a script, or of `text` as if it were saved at `path`."""
    with located(file=str(path)):
        if text is None:
            (file := text_file(path)).require_at_most(MAX_SCRIPT_BYTES)
            text = file.read()
        launches = launches_of(text, path, os.environ, _is_wanted)
        commands = [_command(path, text, each) for each in launches if _start(each.words)]
        if not commands:
            fix = "give the script that has the command, outside comments and uncalled functions"
            raise InputError("the script starts no `vllm serve`", fix)
        first, *others = commands
        for other in others:
            if _settings(other) != _settings(first):
                lines = [each.launch.words[0].line for each in (first, other)]
                where = "on lines {} and {}" if lines[0] != lines[1] else "from line {}"
                problem = f"there are two different serve commands, {where.format(*lines)}"
                raise InputError(problem, "keep one in each file")
        after = [each.words for each in launches if not _start(each.words)]
        lost = [flag for words in after for flag in _flags(words, [], is_strict=False)]
        return replace(first, lost=tuple(lost), others=tuple(each.launch for each in others))


def _is_wanted(words: Sequence[Word]) -> bool:
    """Say whether this starts a server, or is flags that were cut off from their command."""
    return words[0].text.startswith("--") or _start(words) is not None


def _start(words: Sequence[Word]) -> tuple[int, int] | None:
    """Return the indexes of the program and of its first argument."""
    texts = [word.text for word in words]
    if texts[0] == "pkill":  # its pattern may look like the command
        return None
    for index, (one, two) in enumerate(pairwise(texts)):
        if two == "serve" and one.rpartition("/")[2] == "vllm":
            return index, index + 2
        if (one, two) in (("-m", _API_SERVER), ("vllm.entrypoints.cli.main", "serve")):
            pythons = [at for at in range(index) if not texts[at].startswith("-")]
            return (pythons or [0])[-1], index + 2
    return None


def _settings(command: ServeCommand) -> dict[object, tuple[str, ...]]:
    return {(flag.name, flag.keys): flag.values for flag in command.flags if flag.name in _KNOWN}


def _command(path: Path, text: str, launch: ShellLaunch) -> ServeCommand:
    program, first = _start(launch.words) or (0, 0)
    strays: list[Word] = []
    flags = list(_flags(launch.words[first:], strays))
    command = ServeCommand(path, text, launch, program, tuple(flags), {})
    if not command.has_unread_config and (name := command.word("config")):
        flags = [*_config_flags(launch.folder / name, command.place("config")), *flags]
    has_model = any(flag.name == "model" for flag in flags)
    if strays and (strays[0] is launch.words[first] or not has_model):
        model = strays.pop(0)
        flags.append(Flag("model", (model.text,), words=(model,), place=f"line {model.line}"))
    for word in strays:
        if not is_wholly_unknown(word.text):
            fix = "remove it, or quote the value that it belongs to"
            if not word.text.strip():
                fix = "remove the blank after the backslash, which ends the command there"
            problem = f"vLLM would refuse the stray word {word.text[:60]!r}"
            raise InputError(problem, fix, f"line {word.line}")
    return replace(
        command,
        flags=tuple(flags),
        environment=_environment(launch, program, command.in_container),
        unread=tuple(why_unknown(word.text) for word in strays),
    )


def _flags(words: Sequence[Word], strays: list[Word], *, is_strict: bool = True) -> Iterator[Flag]:
    """Yield the flags, and add to `strays` the words that belong to none."""
    groups: list[list[Word]] = [[]]
    for word in words:
        if is_strict and (odd := _TYPOGRAPHY.search(word.text)) and "{" not in word.text[1:-1]:
            fix = "retype it as a plain dash, blank or quote"
            raise InputError(f"the shell does not know {odd[0]!r}", fix, f"line {word.line}")
        if _FLAG.fullmatch(word.text):
            groups.append([])
        groups[-1].append(word)
    strays += groups[0]
    for head, *rest in groups[1:]:
        found = _FLAG.fullmatch(head.text)
        assert found
        level, digit, dashes, written, dotted, attached = found.groups()
        written, attached, place = written or level, digit or attached, f"line {head.line}"
        with located(place=place):
            name = _full_name(written) if dashes == "--" else _SHORT.get(written, written)
        keys = tuple(dotted.split(".")[1:]) if dotted else ()
        if attached is not None or name.removeprefix("no-") in SWITCHES:
            count = 0
        else:  # an unknown flag may take any number
            count = 1 if keys or (name in _VALUED and name != SIZES_FLAG) else len(rest)
        values = [attached] if attached is not None else [word.text for word in rest[:count]]
        if is_strict and (keys or name in _VALUED) and not values:
            raise InputError(f"--{name} has no value", "add one after it", place)
        if is_strict and values and name.removeprefix("no-") in SWITCHES:
            raise InputError(f"--{name} takes no value", "remove it; --no- turns it off", place)
        strays += rest[count:]
        spelling = written.replace("_", "-")
        yield Flag(name, tuple(values), keys, (head, *rest[:count]), place, spelling)


def _full_name(written: str) -> str:
    name = written.replace("_", "-")
    longer = [name] if name in _KNOWN else [each for each in _KNOWN if each.startswith(name)]
    if len(longer) > 1:
        fix = f"write it out, as --{' or --'.join(longer[:3])}"
        raise InputError(f"--{name} is short for several flags", fix)
    return longer[0] if longer else name


def _config_flags(path: Path, place: str) -> Iterator[Flag]:
    """Yield the flags of a --config file. The stable release passes over a switch that is false."""
    if not os.path.lexists(path):
        fix = "put it beside the script, or give its whole path"
        raise InputError(f"the --config file {path} is not there", fix, place)
    with located(file=str(path)):
        (file := text_file(path)).require_at_most(MAX_SCRIPT_BYTES)
        document = parse_document(file.read())
        if not hasattr(document, "lines"):
            raise InputError("this is not a mapping of flags", "write `max-num-seqs: 16`")
        for key, value in document.items():
            name = _full_name(key)
            if name in SWITCHES and isinstance(value, str):  # vLLM reads YAML 1.1
                value = value.lower() in ("true", "yes", "on")
            if value not in (None, [], False) and (flag := _flag_of(name, value)):
                yield replace(flag, place=f"{place}, {path.name} line {document.lines[key]}")


def _environment(launch: ShellLaunch, program: int, in_container: bool) -> dict[str, Word]:
    """Add what `env` and `docker run -e` set. A container inherits nothing."""
    environment = {} if in_container else dict(launch.environment)
    before = launch.words[:program]
    for previous, word in pairwise(before):
        name, equals, value = word.text.removeprefix("--env=").partition("=")
        if previous.text == "-u":
            environment.pop(name, None)
        elif equals and name.isidentifier():
            environment[name] = Word(value, word.line)
        elif previous.text in ("-e", "--env") and name in launch.environment:
            environment[name] = launch.environment[name]
    return environment


def _flag_of(name: str, value: Any) -> Flag | None:
    if value is None:
        return None
    if isinstance(value, bool):
        return Flag(name if value else f"no-{name}")
    items = value if isinstance(value, list | tuple) else [value]
    return Flag(name, tuple(_json(each) if isinstance(each, dict) else str(each) for each in items))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)


def _put_dotted(merged: dict[str, Any], flag: Flag) -> None:
    *outer, last = flag.keys
    try:
        value = flag.values[0].split(",") if last.endswith("+") else json.loads(flag.values[0])
    except (ValueError, RecursionError):
        value = flag.values[0]
    _put(merged, [*outer, last.removesuffix("+")], value, joins_lists=True)


def _put(
    mapping: dict[str, Any], keys: Sequence[str], value: Any, *, joins_lists: bool = False
) -> None:
    for key in keys[:-1]:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    if value is None:
        mapping.pop(keys[-1], None)
    elif joins_lists and isinstance(value, list) and isinstance(mapping.get(keys[-1]), list):
        mapping[keys[-1]] += value
    else:
        mapping[keys[-1]] = value
