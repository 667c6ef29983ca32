"""YAML and JSON as plain values that remember their lines.

PyYAML builds the values. Left to itself it keeps the last of two equal keys, reads `010` as 8 and
`1:30` as 90, and bounds neither nesting nor aliases, so the loader here is stricter.
"""

import json
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import yaml

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_NESTING, MAX_OPS, MAX_WORKLOAD_VALUES, MAX_YAML_ALIAS_NODES

_TEXT_KEYS = frozenset({"soc", "name"})  # `soc: 910_9382` and `name: 1.10` are not numbers
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
# No leading zeros: YAML 1.1 and 1.2 disagree on 010, so it stays text and no size accepts it.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+|0x[0-9a-fA-F]+)")
_REAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_LONGEST_NUMBER = 40
_TAG = "tag:yaml.org,2002:"
_PLAIN = "without quotes"  # a tag that no file can give
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w", re.ASCII)

_SYNTAX_SLIPS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^ *```": "remove the code fence",
    r"(^| )//": "remove the // comment; comments start with #",
    r"^[^#]*[\xa0\u3000\uff0c\uff1a]": "retype the no-break or full-width space, comma or colon",
}
_COMPOSING_FAULTS = {
    "another document": ("a second document starts here", "join the two lists of ops"),
    "second occurrence": ("the anchor is defined twice", "give it another name"),
}


class Section(dict[str, Any]):
    """A mapping of the file, with the line where it starts and the line of each key."""

    __slots__ = ("line", "lines")

    def __init__(self, line: int) -> None:
        self.line = line
        self.lines: dict[str, int] = {}

    def line_of(self, place: str) -> int:
        """The line of a place such as `nodes[2].op`, or of as much of it as exists."""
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
    """The file's one document, made of Section, list, str, int, float, bool and None."""
    if sum(map(text.count, (",", "\n", "[", "{", "- "))) > MAX_WORKLOAD_VALUES:
        raise InputError(f"the file has more than {MAX_WORKLOAD_VALUES:,} values", "split it")
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.YAMLError:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise InputError("there is a control character", "remove it", f"line {line}") from None


def _json_as_yaml(text: str) -> str:
    """JSON is YAML but for tabs between tokens and the escapes of characters past U+FFFF."""
    text = text.replace("\t", " ")
    return _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InputError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if isinstance(error, yaml.composer.ComposerError):
        if "undefined alias" in str(error.problem):
            return _unknown_alias(text, error.problem_mark)
        for words, (problem, fix) in _COMPOSING_FAULTS.items():
            if words in str(error.problem):
                return InputError(problem, fix, f"line {line}")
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
    """`no` and `on` stay text, which a field that wants a truth value still reads as one."""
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


class _Loader(yaml.CSafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text
        self.depth = 0
        self.alias_nodes = 0
        self.extents: dict[yaml.Node, tuple[int, int] | None] = {}  # None while it is walked

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _TAG + "merge" if value == "<<" else _PLAIN
        collections = {yaml.MappingNode: "map", yaml.SequenceNode: "seq"}
        return _TAG + collections.get(kind, "str")

    def descend_resolver(self, current_node: Any, current_index: Any) -> None:
        """Called for each node while it is parsed, which recurses on the C stack."""
        self.depth += 1
        if self.depth > MAX_NESTING + 1:
            raise _too_deep(current_node)
        if isinstance(current_index, int) and current_index >= MAX_OPS:
            raise _error(current_node, f"the list has more than {MAX_OPS:,} entries", "split it")

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def construct_document(self, node: Any) -> Any:
        self.checked_extent(node, 0)
        return self.construct_object(node, deep=True)

    def checked_extent(self, node: Any, depth: int) -> tuple[int, int]:
        """How many values a node holds and how deep they go, with its aliases expanded."""
        if isinstance(node, yaml.ScalarNode):
            return 1, 0
        if node not in self.extents:
            self.extents[node] = None
            children = _checked_values(node) if isinstance(node, yaml.MappingNode) else node.value
            inner = [self.checked_extent(child, depth + 1) for child in children] or [(0, 0)]
            sizes, depths = zip(*inner, strict=True)
            extent = self.extents[node] = 1 + sum(sizes), 1 + max(depths)
        elif known := self.extents[node]:
            extent = known
            self.alias_nodes += extent[0]
        else:
            raise _unknown_alias(self.text, node.start_mark)
        if depth + extent[1] > MAX_NESTING:
            raise _too_deep(node)
        if self.alias_nodes > MAX_YAML_ALIAS_NODES:
            problem = f"aliases expand to more than {MAX_YAML_ALIAS_NODES:,} values"
            raise _error(node, problem, "use `count` to repeat an op")
        return extent

    def construct_section(self, node: Any) -> Section:
        if not isinstance(node, yaml.MappingNode):
            return self.refuse_tag(node)
        self.flatten_mapping(node)  # `<<`: merged keys come first, so the section's own win
        section = Section(_line(node))
        for key, value in node.value:
            section.lines[key.value] = _line(key)
            if value.tag != _PLAIN:
                section[key.value] = self.construct_object(value, deep=True)
            elif key.value in _TEXT_KEYS:
                section[key.value] = "" if value.value in ("null", "~") else value.value
            else:
                section[key.value] = plain_value(value.value)
        return section

    def construct_plain(self, node: Any) -> Any:
        return plain_value(self.construct_scalar(node))

    def refuse_tag(self, node: Any) -> NoReturn:
        raise _error(node, f"the tag {node.tag[:60]!r} is not supported", "remove it")

    yaml_constructors: ClassVar[dict[Any, Any]] = {
        None: refuse_tag,
        _TAG + "map": construct_section,
        _TAG + "seq": yaml.SafeLoader.construct_sequence,
        _TAG + "str": yaml.SafeLoader.construct_scalar,
        **dict.fromkeys((_PLAIN, _TAG + "int", _TAG + "float", _TAG + "bool"), construct_plain),
    }


def _checked_values(mapping: yaml.MappingNode) -> list[yaml.Node]:
    if len(mapping.value) > MAX_OPS:
        raise _error(mapping, f"the mapping has more than {MAX_OPS:,} keys", "split it")
    keys: dict[str, yaml.Node] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _error(key, "a key must be a plain name", "check the brackets and colons")
        if (first := keys.setdefault(key.value, key)) is not key:
            problem = f"the key {key.value[:60]!r} is repeated from line {_line(first)}"
            raise _error(key, problem, "keep one, or start a new op with `-`")
    return [value for _, value in mapping.value]


def _unknown_alias(text: str, mark: Any) -> InputError:
    name = re.split(r"[^\w-]", text[mark.index + 1 : mark.index + 61])[0]
    problem, fix = f"*{name} names no finished value", f"define &{name} above it"
    return InputError(problem, fix, f"line {mark.line + 1}")


def _too_deep(node: yaml.Node) -> InputError:
    return _error(node, f"values are nested more than {MAX_NESTING} deep", "check the brackets")


def _error(node: yaml.Node, problem: str, fix: str) -> InputError:
    return InputError(problem, fix, f"line {_line(node)}")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
