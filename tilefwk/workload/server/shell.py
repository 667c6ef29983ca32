"""The commands that a shell script would start, found without running any of it.

Tree-sitter parses the script, and this module follows its variables. What only a run could tell,
such as another program's output, becomes a mark within the text that says why it is unknown. So it
is an error only where a setting depends on it.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_NESTING, MAX_SCRIPT_BYTES, MAX_SCRIPT_STEPS
from tilefwk.workload.text import text_file

Span = tuple[int, int]  # of bytes, in the script as UTF-8

_UNKNOWN = re.compile("\ue000([0-9a-f]*)\ue001")
_UNSET = "the variable {} is unset"
_BLANK = "\ue002"  # where an unquoted expansion splits into words
# What the grammar misreads: the fence around pasted code, a comment within a command, and a
# backslash that continues the last line.
_INLINE_COMMENT = re.compile(rb"(?m)^```.*|`#[^`\n]*`|(?<=\s)\\(?=\n*\Z)")
# A manual's `--host <host_ip>`. As a redirection it would swallow the next flag.
_PLACEHOLDER = re.compile(rb"(?<=[\s=])<([A-Za-z][\w.-]*)>(?!\S)")
_ESCAPED_BLANK = re.compile(rb"[ \t]*\\[ \t]")  # a word to the shell, but none to the grammar
_OWN_FOLDER = re.compile(r"dirname\b.*\$\{?(0|BASH_SOURCE)")
_SHELLS = ("bash", "sh", "zsh")
_PRINTERS = ("echo", "printf", "grep", "pgrep", "logger")
_BRANCHES = ("case_item", "while_statement", "c_style_for_statement")
_GROUPS = (*_BRANCHES, "compound_statement", "subshell", "if_statement", "for_statement")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
    "%": operator.mod,
}
_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "-eq": operator.eq,
    "-ne": operator.ne,
}


def unknown(cause: str) -> str:
    """Return the mark for a value. It has no blank, quote or dot, so it survives as a word."""
    return f"\ue000{cause.encode(errors='replace').hex()}\ue001"


def why_unknown(text: str) -> str:
    """Return the cause in the text's first mark, or an empty text."""
    return bytes.fromhex(found[1]).decode() if (found := _UNKNOWN.search(text)) else ""


def is_wholly_unknown(text: str) -> bool:
    return bool(_UNKNOWN.fullmatch(text))


@dataclass(frozen=True)
class Word:
    text: str
    line: int = 0
    span: Span | None = None  # None unless the script spells this word, and no other, there


@dataclass(frozen=True)
class Variable:
    words: tuple[Word, ...]  # one, unless it is an array
    is_exported: bool = False

    @property
    def text(self) -> str:
        return self.words[0].text if self.words else ""


@dataclass(frozen=True)
class ShellLaunch:
    """One simple command, expanded."""

    words: tuple[Word, ...]
    environment: Mapping[str, Word]
    folder: Path
    end: int | None  # where another argument would go; None within `bash -c` or `eval`


@dataclass
class _Reader:
    script: Path
    folder: Path
    variables: dict[str, Variable]
    is_wanted: Callable[[Sequence[Word]], bool]
    launches: list[ShellLaunch] = field(default_factory=list)
    functions: dict[str, Node] = field(default_factory=dict)
    arguments: tuple[Word, ...] = ()
    source_bytes: bytes = b""
    outer_line: int = 0  # of the command whose text is being read, as for `bash -c`
    depth: int = 0
    steps: int = 0

    def read(self, text: str, outer_line: int = 0) -> Node:
        source, root = _parsed(text)
        before = self.source_bytes, self.outer_line
        self.source_bytes, self.outer_line = source, self.outer_line or outer_line
        self.run(root)
        self.source_bytes, self.outer_line = before
        return root

    def line(self, node: Node) -> int:
        return self.outer_line or node.start_point[0] + 1

    def run(self, node: Node) -> None:
        self.count_step()
        if node.type == "command":
            self.command(node)
        elif node.type == "variable_assignment":
            self.assign(node)
        elif node.type in ("declaration_command", "unset_command"):
            self.declare(node)
        elif node.type == "function_definition":
            self.functions[_text(node.child_by_field_name("name"))] = node.named_children[-1]
        elif node.type in ("if_statement", "elif_clause"):
            self.choose(node, node.children_by_field_name("condition"), node.named_children)
        elif node.type == "for_statement":
            self.loop(node)
        elif node.type == "list":
            self.chain(node)
        else:
            self.run_all(node.named_children, None if node.type in _BRANCHES else True, node)

    def count_step(self) -> None:
        self.steps += 1
        if self.steps > MAX_SCRIPT_STEPS or self.depth > MAX_NESTING:
            fix = "put the serve command and its variables in a file of their own"
            raise InputError("the script is too long or nests too deep to follow", fix)

    def run_all(self, nodes: Sequence[Node], happens: bool | None, branch: Node) -> None:
        """Read statements unless they cannot run. `happens` is None if only a run could tell."""
        before = dict(self.variables) if happens is None else {}
        for node in nodes if happens is not False else ():
            self.run(node)
        for name, now in self.variables.items() if happens is None else ():
            old = before.get(name, Variable(()))
            if now is not old and [w.text for w in now.words] != [w.text for w in old.words]:
                line = self.line(branch)
                cause = unknown(f"the variable {name} depends on the condition on line {line}")
                self.variables[name] = Variable((Word(cause, line),), now.is_exported)

    def choose(self, node: Node, tests: list[Node], parts: list[Node]) -> None:
        others = [each for each in parts if each.type in ("elif_clause", "else_clause")]
        test = next(iter(tests or parts))
        holds = self.decided(test) if len([each for each in tests if each.is_named]) < 2 else None
        self.run_all([each for each in parts if each not in (test, *others)], holds, node)
        if holds is False and others[1:]:
            self.choose(others[0], [], [*others[0].named_children, *others[1:]])
        else:
            self.run_all(others, None if holds is None else not holds, node)

    def chain(self, node: Node) -> None:
        """Read `a && b` or `a || b`. A command that is no test is taken to succeed."""
        first, *rest = node.named_children
        self.run(first)
        is_and = any(child.type == "&&" for child in node.children)
        holds = self.decided(first) if first.type == "test_command" else is_and or None
        self.run_all(rest, None if holds is None else holds == is_and, node)

    def decided(self, test: Node) -> bool | None:
        """Return the result of a plain test of texts, or None."""
        if test.type != "test_command" or len(test.named_children) != 1:
            return None
        parts = test.named_children[0].children
        if len(parts) == 2 and _text(parts[0]) in ("-z", "-n"):
            value = self.quoted(parts[1])
            is_unset = is_wholly_unknown(value) and why_unknown(value).endswith(" is unset")
            if is_unset or not why_unknown(value):
                return (is_unset or not value) == (_text(parts[0]) == "-z")
        elif len(parts) == 3 and (compare := _COMPARISONS.get(_text(parts[1]))):
            left, right = self.quoted(parts[0]), self.quoted(parts[2])
            if not why_unknown(left + right) and "*" not in right:
                return compare(left, right)
        return None

    def loop(self, node: Node) -> None:
        name = _text(node.child_by_field_name("variable"))
        for word in self.words(node.children_by_field_name("value")) or self.arguments:
            self.set(name, (Word(word.text, word.line),))
            self.run(node.named_children[-1])

    def declare(self, node: Node) -> None:
        exports = _text(node.children[0]) == "export" or "-x" in map(_text, node.children)
        for child in node.named_children:
            name = self.assign(child) if child.type == "variable_assignment" else _text(child)
            if node.type == "unset_command":
                self.variables.pop(name, None)
            elif exports and name in self.variables:
                self.variables[name] = Variable(self.variables[name].words, is_exported=True)

    def assign(self, node: Node) -> str:
        name, value = _text(node.child_by_field_name("name")), node.child_by_field_name("value")
        old = self.variables.get(name) if _text(node.children[1]) == "+=" else None
        if value and value.type == "array":
            self.set(name, (*(old.words if old else ()), *self.words(value.named_children)))
        else:
            text = (old.text if old else "") + (self.quoted(value) if value else "")
            span = None if old or not value or self.outer_line else value.byte_range
            self.set(name, (Word(text, self.line(node), span),))
        return name

    def set(self, name: str, words: tuple[Word, ...]) -> None:
        if sum(len(word.text) + 1 for word in words) > MAX_SCRIPT_BYTES:
            raise InputError(f"the variable {name[:60]} grows too long", "shorten it")
        old = self.variables.get(name, Variable(()))
        self.variables[name] = Variable(words, old.is_exported)

    def command(self, node: Node) -> None:
        own = [each for each in node.named_children if each.type == "variable_assignment"]
        parts = [each for each in node.named_children if each not in own]
        end = node.end_byte
        if node.parent and node.parent.type == "redirected_statement":  # `> log --port 1`
            for redirect in node.parent.children_by_field_name("redirect"):
                parts += redirect.children_by_field_name("destination")[1:]
                end = max(end, parts[-1].end_byte)
        words = self.words([each for each in parts if not each.type.endswith("_redirect")])
        if not words or words[0].text in _PRINTERS:
            return
        if _ESCAPED_BLANK.match(self.source_bytes, end):
            words += (Word(" ", self.outer_line or node.end_point[0] + 1),)
        name, texts = words[0].text, [word.text for word in words]
        self.depth += 1
        if name == "cd" and not why_unknown(texts[-1]):
            self.folder /= texts[-1] if words[1:] else ""
        elif name in ("source", ".") and words[1:]:
            self.source(words[1])
        elif name in self.functions:
            before, self.arguments = self.arguments, words[1:]
            self.run(self.functions[name])
            self.arguments = before
        elif inner := _inner_script(texts):
            self.read(inner, self.line(node))
        elif self.is_wanted(words):
            before_own = dict(self.variables)
            own_names = [self.assign(each) for each in own]
            environment = {
                name: variable.words[0]
                for name, variable in self.variables.items()
                if variable.words and (variable.is_exported or name in own_names)
            }
            self.variables = before_own
            place = None if self.outer_line else end
            self.launches.append(ShellLaunch(words, environment, self.folder, place))
        self.depth -= 1

    def source(self, word: Word) -> None:
        """Take the variables of a file that is there. CANN's own sets only search paths."""
        path = self.folder / word.text
        if path.name != "set_env.sh":
            try:
                (file := text_file(path)).require_at_most(MAX_SCRIPT_BYTES)
            except (InputError, ValueError):
                return
            self.read(file.read(), word.line)

    def words(self, nodes: Sequence[Node]) -> tuple[Word, ...]:
        return tuple(word for node in nodes if node.type != "comment" for word in self.split(node))

    def split(self, node: Node) -> Iterator[Word]:
        """Yield the words that one argument becomes."""
        whole = re.fullmatch(r'"\$(?:@|\{@\}|\{(\w+)\[@\]\})"', _text(node))
        if whole:
            array = self.variables.get(whole[1], Variable(())) if whole[1] else None
            yield from self.arguments if array is None else array.words
            return
        texts = [each for each in self.expand(node).split(_BLANK) if each]
        if not texts and node.type in ("string", "raw_string"):
            texts = [""]
        for text in texts:
            is_alone = len(texts) == 1 and not self.outer_line
            yield Word(text, self.line(node), node.byte_range if is_alone else None)

    def quoted(self, node: Node) -> str:
        return self.expand(node, is_quoted=True)

    def expand(self, node: Node, *, is_quoted: bool = False) -> str:
        self.count_step()
        text = _text(node)
        if node.type == "raw_string":
            return text[1:-1]
        if node.type == "ansi_c_string":
            return text[2:-1].replace("\\n", "\n").replace("\\'", "'")
        if node.type == "string":
            return self.string(node)
        if node.type in ("concatenation", "command_name"):
            return "".join(self.expand(each, is_quoted=is_quoted) for each in node.children)
        if node.type in ("simple_expansion", "expansion"):
            value = self.parameter(node)
            return value if is_quoted else re.sub(r"\s+", _BLANK, value)
        if node.type == "arithmetic_expansion":
            return self.number(node)
        if node.type == "command_substitution":
            if _OWN_FOLDER.search(text) and text.count("dirname") == 1 and ".." not in text:
                return str(self.script.parent.absolute())
            if (printed := self.printed(node)) is not None:
                return printed if is_quoted else re.sub(r"\s+", _BLANK, printed)
            shown = " ".join(text.replace("\\\n", "").split())[:40]
            return unknown(f"{shown} on line {self.line(node)} would have to be run")
        if re.search(r"(^|=)%[\w.-]+%$", text):
            start, name, _ = text.rsplit("%", 2)
            return start + unknown(f"<{name}> on line {self.line(node)} is a placeholder")
        if text.startswith("~/") and "HOME" in self.variables:
            text = self.variables["HOME"].text + text[1:]
        return re.sub(r"\\(.)", r"\1", text)

    def printed(self, node: Node) -> str | None:
        """Return the output of one `printf` that fills in words, as scripts build their JSON."""
        command, *others = node.named_children or [node]
        if others or _text(command.child_by_field_name("name")) != "printf":
            return None
        words = self.words(command.children_by_field_name("argument"))
        form, *values = [word.text for word in words] or ["-"]
        pieces = re.split("%[sd]", form.replace("\\n", "\n"))
        if len(pieces) != len(values) + 1 or re.search(r"^-|[%\\]", "".join(pieces)):
            return None
        return "".join(map(operator.add, pieces, [*values, ""])).rstrip("\n")

    def string(self, node: Node) -> str:
        """Expand double quotes. The grammar leaves line ends and some blanks between its parts."""
        source, pieces, done = node.text or b"", [], 1
        for part in node.named_children:
            if part.type != "string_content":
                written = _text(part)
                start = part.start_byte - node.start_byte + len(written) - len(written.lstrip())
                pieces += [_unescaped(source[done:start]), self.quoted(part)]
                done = part.end_byte - node.start_byte
        return "".join([*pieces, _unescaped(source[done:-1])])

    def parameter(self, node: Node) -> str:
        written = _text(node).strip()
        found = re.match(r"\$\{?(\w+|[@*])(\[[@*]\])?(\}?$|:?[-=+?])", written)
        if not found:
            return unknown(f"tilefwk does not expand {written[:40]} on line {self.line(node)}")
        name, form = found[1], found[3].rstrip("}")
        value = self.value(name, is_whole=bool(found[2]))
        is_set = bool(value) if form.startswith(":") else value is not None
        if form[-1:] in ("-", "=", "+") and is_set == form.endswith("+"):
            value = "".join(self.quoted(each) for each in node.named_children[1:])
            if form.endswith("="):
                self.set(name, (Word(value, self.line(node)),))
        elif form.endswith("+"):
            value = value if why_unknown(value or "") else ""
        return (
            unknown(_UNSET.format(f"${name}" if name.isdigit() else name))
            if value is None
            else value
        )

    def value(self, name: str, *, is_whole: bool = False) -> str | None:
        if name in ("@", "*"):
            return " ".join(word.text for word in self.arguments)
        if re.fullmatch(r"[1-9]\d?", name):
            return next((word.text for word in self.arguments[int(name) - 1 :]), None)
        if (variable := self.variables.get(name)) is None:
            return None
        return " ".join(word.text for word in variable.words) if is_whole else variable.text

    def number(self, node: Node) -> str:
        parts = node.named_children
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and len(parts) == 1:
            return self.number(parts[0])
        if node.type == "variable_name":
            return self.value(_text(node)) or unknown(_UNSET.format(_text(node)))
        if node.type in ("number", "simple_expansion", "expansion"):
            return self.quoted(node)
        if node.type == "binary_expression":
            left, right = self.number(parts[0]), self.number(parts[-1])
            if marked := _UNKNOWN.search(left + right):
                return marked[0]
            with suppress(KeyError, ValueError, ArithmeticError):
                compute = _ARITHMETIC[_text(node.child_by_field_name("operator"))]
                return str(compute(int(left), int(right)))
        return unknown(f"tilefwk does not work out {_text(node)[:40]} on line {self.line(node)}")


def launches_of(
    text: str,
    script: Path,
    environment: Mapping[str, str],
    is_wanted: Callable[[Sequence[Word]], bool],
) -> list[ShellLaunch]:
    """Return the wanted commands of a script that is started with no arguments."""
    variables = {name: Variable((Word(value),), True) for name, value in environment.items()}
    reader = _Reader(script, script.parent, variables, is_wanted)
    try:
        root = reader.read(text)
    except RecursionError:
        raise InputError("the script nests too deep to follow", "simplify it") from None
    if root.has_error:
        _refuse_faults(root, reader.launches)
    return reader.launches


def _refuse_faults(root: Node, launches: Sequence[ShellLaunch]) -> None:
    """Refuse a fault of syntax that may have cut a command short. Others do not concern us."""
    lines = {word.line + after for each in launches for word in each.words for after in (0, 1)}
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if node.is_error or node.is_missing:
            first, last = node.start_point[0] + 1, node.end_point[0] + 1
            if not lines or any(first <= line <= last for line in lines):
                fix = "check the quotes and brackets from here on, as `bash -n` does"
                raise InputError("this is not valid shell", fix, f"line {first}")
        nodes += [child for child in reversed(node.children) if child.has_error]


def _inner_script(texts: Sequence[str]) -> str:
    """Return the text that `eval` or `bash -c` would run."""
    if texts[0] == "eval":
        return " ".join(texts[1:])
    for shell, flag, script in zip(texts, texts[1:], texts[2:], strict=False):
        if shell.rpartition("/")[2] in _SHELLS and re.fullmatch(r"-[a-z]*c", flag):
            return script
    return ""


def _text(node: Node | None) -> str:
    return ((node and node.text) or b"").decode(errors="replace")


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\\n|\\([$`"\\])', r"\1", source.decode(errors="replace"))


def _parsed(text: str) -> tuple[bytes, Node]:
    source = _INLINE_COMMENT.sub(lambda found: b" " * len(found[0]), text.encode())
    source = _PLACEHOLDER.sub(rb"%\1%", source)
    return source, Parser(Language(tree_sitter_bash.language())).parse(source).root_node


def wrapping_line(text: str, program: Word) -> int:
    """Return the line that redirects, pipes or backgrounds more than this command, or else 0.

    That is an `exec >`, or a group or function that holds the command.
    """
    nodes = [root := _parsed(text)[1]]
    for node in nodes:
        nodes += node.named_children
        if _replaces_a_file(node) and node.children[0].text == b"exec":
            return node.start_point[0] + 1
    own = root.descendant_for_byte_range(*program.span) if program.span else None
    holders, followed = [(own, False)], set()
    for holder, is_more in holders:
        while holder:
            is_more = is_more or holder.type in _GROUPS
            is_behind = holder.next_sibling is not None and holder.next_sibling.type == "&"
            if is_more and (is_behind or holder.type == "pipeline" or _replaces_a_file(holder)):
                return holder.start_point[0] + 1
            name = holder.type == "function_definition" and holder.child_by_field_name("name")
            if name and name.text not in followed:
                followed.add(name.text)
                calls = (each for each in nodes if each.type == "command_name")
                holders += [(each, True) for each in calls if each.text == name.text]
            holder = holder.parent
    return 0


def _replaces_a_file(statement: Node) -> bool:
    redirects = (each.text or b"" for each in statement.children if each.type == "file_redirect")
    return any(re.match(rb"[\d&]?>(?![>&]|\s*/dev/)", each) for each in redirects)
