"""The user's own script, with only some settings changed."""

import shlex
from collections.abc import Iterator

from tilefwk.base.errors import InputError
from tilefwk.workload.server.command import Flag, ServeCommand, flag_text, read_command
from tilefwk.workload.server.record import Changes
from tilefwk.workload.server.shell import Span

_Edit = tuple[Span, str]


def script_with(command: ServeCommand, changes: Changes) -> str:
    """Return the script's text with these changes, and every other byte as it was.

    A flag is changed where it stands, or else added at the end, where it wins. The result is read
    again, and InputError is raised unless it has just the wanted settings.
    """
    variables, flags = command.respelled(changes)
    edits = [edit for name, text in variables.items() for edit in _variable(command, name, text)]
    edits += [edit for name, flag in flags.items() for edit in _flag(command, name, flag)]
    source, done, pieces = command.text.encode(), 0, []
    for (start, end), text in sorted(edits, key=lambda edit: edit[0]):
        pieces += [source[done:start], text.encode()]
        done = max(done, end)
    script = b"".join([*pieces, source[done:]]).decode()
    written, wanted = read_command(command.path, script), command.changed(changes)
    for name in {*variables, *flags, *(flag.name for flag in command.flags)}:
        if _state(written, name) != _state(wanted, name):
            problem = f"{name} cannot be changed in this script's text"
            fix = "write it out in one plain serve command, outside `bash -c`, `eval` and --config"
            raise InputError(problem, fix, command.place(name), str(command.path))
    return script


def _state(command: ServeCommand, name: str) -> object:
    given = command.all_of(name)
    deciding = [flag for flag in given if flag.keys] or given[-1:]
    variable = command.environment.get(name)
    return [(flag.name, flag.keys, flag.values) for flag in deciding], variable and variable.text


def _variable(command: ServeCommand, name: str, text: str | None) -> Iterator[_Edit]:
    old, program = command.environment.get(name), command.launch.words[command.program].span
    if old and old.span and text is not None:
        yield old.span, shlex.quote(text)
    elif program:
        setting = f"-u {name}" if text is None else f"{name}={shlex.quote(text)}"
        yield (program[0], program[0]), f"env {setting} "


def _flag(command: ServeCommand, name: str, new: Flag | None) -> Iterator[_Edit]:
    given = command.all_of(name)
    source, last = command.text.encode(), given[-1] if given else None
    for flag in given:
        spans = [word.span for word in flag.words if word.span]
        if not spans or len(spans) < len(flag.words):
            continue
        if new and flag is last:
            is_plain = len(spans) > 1 and not flag.keys and new.values  # its spelling can stay
            first = spans[1] if is_plain else spans[0]
            yield (first[0], spans[-1][1]), shlex.join(new.values) if is_plain else flag_text(new)
            return
        yield (len(source[: spans[0][0]].rstrip(b" \t\n\\")), spans[-1][1]), ""
    if new and (end := command.launch.end) is not None:
        line = source[:end].rpartition(b"\n")[2].decode()
        indent = line[: len(line) - len(line.lstrip())]
        is_continued = line.lstrip().startswith("-")
        yield (end, end), (f" \\\n{indent}" if is_continued else " ") + flag_text(new)
