"""YAML and JSON as plain values that remember their lines.

libyaml parses, and the values are built here in one pass. PyYAML's own builder keeps the last of
two equal keys, reads `010` as 8 and `1:30` as 90, bounds neither nesting nor aliases, and takes
five times as long for a large file. ruamel.yaml keeps lines, but is slower still.
"""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import yaml

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_NESTING, MAX_OPS, MAX_WORKLOAD_VALUES, MAX_YAML_ALIAS_NODES

_TEXT_KEYS = frozenset({"soc", "name"})  # `soc: 910_9382` and `name: 1.10` are not numbers
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
# No leading zeros: YAML 1.1 and 1.2 disagree on 010, so it stays text and no size accepts it.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+|0x[0-9a-fA-F]+)")
_REAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_LONGEST_NUMBER = 40
_TEXT_TAG = "tag:yaml.org,2002:str"
_KNOWN_TAGS = {None, _TEXT_TAG} | {
    f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "map", "seq")
}
_SURROGATE_PAIR = re.compile(r"\\(?<!\\\\)u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w", re.ASCII)

_SYNTAX_SLIPS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^ *```": "remove the code fence",
    r"(^| )//": "remove the // comment; comments start with #",
    r"^[^#]*[\xa0\u3000\uff0c\uff1a]": "retype the no-break or full-width space, comma or colon",
}


class Section(dict[str, Any]):
    """A mapping of the file, with the line where it starts and the line of each key."""

    __slots__ = ("line", "lines")

    def __init__(self, line: int) -> None:
        self.line = line
        self.lines: dict[str, int] = {}

    def line_of(self, place: str) -> int:
        """Return the line of a place such as `nodes[2].op`, or of as much of it as exists."""
        line, value = self.line, self
        for key, index in re.findall(r"([^.\[\], ]+)|\[(\d+)\]", place):
            if isinstance(value, Section) and key in value:
                line, value = value.lines[key], value[key]
            elif isinstance(value, list) and index and int(index) < len(value):
                value = value[int(index)]
                line = value.line if isinstance(value, Section) else line
            else:
                break
        return line


def parse_document(text: str) -> Any:
    """Return the file's one document, made of Section, list, str, int, float, bool and None."""
    if sum(map(text.count, (",", "\n", "[", "{", "- "))) > MAX_WORKLOAD_VALUES:
        raise InputError(f"the file has more than {MAX_WORKLOAD_VALUES:,} values", "split it")
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        return _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.YAMLError:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        fix = "remove it, or save the file as UTF-8"
        raise InputError("there is a control character", fix, f"line {line}") from None


def _json_as_yaml(text: str) -> str:
    """Replace what only JSON has: tabs between tokens, and escapes of characters past U+FFFF."""
    text = text.replace("\t", " ")
    return _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InputError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = f"this is not valid YAML or JSON ({error.problem})"
    # The parser may stumble a few lines after the cause.
    first = max(line - 2, 1)
    for number, words in enumerate(text.split("\n", line)[first - 1 : line], first):
        for pattern, fix in _SYNTAX_SLIPS.items():
            if re.search(pattern, words[:1000]):
                return InputError(problem, fix, f"line {number}")
    fix = "check the indentation, brackets and quotes"
    if error.context_mark and error.context_mark.line + 1 != line:
        fix += f" from line {error.context_mark.line + 1} on"
    return InputError(problem, fix, f"line {line}")


@lru_cache(4096)  # most scalars repeat
def plain_value(text: str) -> Any:
    """Read an unquoted scalar. `no` and `on` stay text, which a field may still read as truths."""
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _REAL.fullmatch(text):
        # 1e3 and 4096.0 are whole numbers; 1.000 may be a thousand, so no size accepts it.
        exact = Decimal(text)
        may_be_whole = ("e" in text.lower() or text.endswith(".0")) and abs(exact) < 2**63
        return int(exact) if may_be_whole and exact == int(exact) else float(text)
    return _WORDS.get(text.lower(), text)


@dataclass
class _Anchor:
    value: Any
    nodes: int
    depth: int


@dataclass
class _Builder:
    """Builds the values from libyaml's events, and stops at the first one past a limit."""

    text: str
    anchors: dict[str, _Anchor] = field(default_factory=dict)
    nodes: int = 0
    alias_nodes: int = 0
    deepest: int = 0

    def __post_init__(self) -> None:
        self.next_event: Any = yaml.CSafeLoader(self.text).get_event

    def document(self) -> Any:
        self.next_event()  # the stream's start
        if isinstance(self.next_event(), yaml.StreamEndEvent):
            return None
        value = self.value(self.next_event(), 0)
        self.next_event()  # the document's end
        if isinstance(event := self.next_event(), yaml.DocumentStartEvent):
            raise _error(event, "a second document starts here", "join the two lists of ops")
        return value

    def value(self, event: Any, depth: int, as_text: bool = False) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        if event.tag not in _KNOWN_TAGS:
            raise _error(event, f"the tag {event.tag[:60]!r} is not supported", "remove it")
        nodes_before, deepest_before = self.nodes, self.deepest
        self.nodes += 1
        self.deepest = depth
        if isinstance(event, yaml.ScalarEvent):
            value = self.scalar(event, as_text)
        elif depth >= MAX_NESTING:
            raise _too_deep(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self.section(event, depth + 1)
        else:
            value = self.sequence(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(
                value, self.nodes - nodes_before, self.deepest - depth
            )
        if deepest_before > self.deepest:
            self.deepest = deepest_before
        return value

    def scalar(self, event: Any, as_text: bool) -> Any:
        text = event.value
        if event.style or event.tag == _TEXT_TAG:
            return text
        if as_text:
            return "" if text in ("null", "~") else text
        return plain_value(text)

    def alias(self, event: Any, depth: int) -> Any:
        if (anchor := self.anchors.get(event.anchor)) is None:
            name = event.anchor[:60]
            raise _error(event, f"*{name} names no finished value", f"define &{name} above it")
        self.nodes += anchor.nodes
        self.alias_nodes += anchor.nodes
        self.deepest = max(self.deepest, depth + anchor.depth)
        if self.alias_nodes > MAX_YAML_ALIAS_NODES:
            problem = f"aliases expand to more than {MAX_YAML_ALIAS_NODES:,} values"
            raise _error(event, problem, "use `count` to repeat an op")
        if self.deepest > MAX_NESTING:
            raise _too_deep(event)
        return anchor.value

    def sequence(self, start: Any, depth: int) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := self.next_event(), yaml.SequenceEndEvent):
            if len(items) == MAX_OPS:
                raise _error(start, f"the list has more than {MAX_OPS:,} entries", "split it")
            items.append(self.value(event, depth))
        return items

    def section(self, start: Any, depth: int) -> Section:
        section = Section(_line(start))
        while not isinstance(event := self.next_event(), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise _error(event, "a key must be a plain name", "check the brackets and colons")
            if len(section) == MAX_OPS:
                raise _error(start, f"the mapping has more than {MAX_OPS:,} keys", "split it")
            key = event.value
            if key in section:
                problem = f"the key {key[:60]!r} is repeated from line {section.lines[key]}"
                raise _error(event, problem, "keep one, or start a new op with `-`")
            section.lines[key] = _line(event)
            section[key] = self.value(self.next_event(), depth, key in _TEXT_KEYS)
        if "<<" in section:
            _merge(section)
        return section


def _merge(section: Section) -> None:
    """Apply YAML's merge key: the section's own keys win, then those of the earlier source."""
    sources, line = section.pop("<<"), section.lines.pop("<<")
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, Section):
            raise InputError("`<<` merges only mappings", "write `<<: *anchor`", f"line {line}")
        for key, value in source.items():
            if key not in section:
                section[key], section.lines[key] = value, source.lines[key]


def _too_deep(event: Any) -> InputError:
    return _error(event, f"values are nested more than {MAX_NESTING} deep", "check the brackets")


def _error(event: Any, problem: str, fix: str) -> InputError:
    return InputError(problem, fix, f"line {_line(event)}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
