"""The lengths of a server's requests: from a log in CSV or JSON lines, or a stated default."""

import csv
import json
import random
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from tilefwk.base.errors import InputError, located
from tilefwk.base.limits import MAX_SEQUENCE_TOKENS, MAX_TRAFFIC_BYTES
from tilefwk.workload.text import TextFile, text_file


class Request(NamedTuple):
    prompt_tokens: int
    output_tokens: int


# The mean and deviation of the logarithms of the lengths in Azure's trace of conversations
# (Patel and others, "Splitwise", ISCA 2024; CC BY 4.0).
_CHAT_PROMPT = (6.707, 0.935)
_CHAT_OUTPUT = (5.230, 0.917)
CHAT_TRAFFIC = "default chat lengths (medians of 820 in and 190 out; see --traffic)"
_CHAT_REQUESTS = 3000

# Titles without their case and marks: Azure's, Mooncake's, BurstGPT's, OpenAI's and vLLM's.
_TITLES = (
    re.compile(r"contexttokens|requesttokens|(num)?(input|prompt)(length|len|tokens)"),
    re.compile(r"responsetokens|(num)?(output|generated|generation|completion)(length|len|tokens)"),
)
_WANTED = (
    "give a CSV with the columns ContextTokens and GeneratedTokens, or JSON lines with "
    "input_length and output_length"
)
_TITLE_LINES = 20
_LENGTH = re.compile(
    r"(\d{1,9})(?:[.,]0{1,2})?|([1-9]\d{0,2}(?:[,.' \xa0\u202f\u2019]\d{3})+)(?:[.,]0{1,2})?"
)
# A spreadsheet's error, such as #N/A or #DIV/0!, is no comment, and a task "summarize" is no sum.
_REMARK = re.compile(r"#(?!n/a$|[a-z/0]+[!?]$)|```|((grand |sub)?total|sum)(s|e|me)?(?![\w-])")
_Row = tuple[int, Sequence[object]]  # a line's number, and its two lengths as written


def chat_requests(count: int = _CHAT_REQUESTS, seed: int = 0) -> list[Request]:
    draw = random.Random(seed).lognormvariate
    return [
        Request(1 + int(draw(*_CHAT_PROMPT)), 1 + int(draw(*_CHAT_OUTPUT))) for _ in range(count)
    ]


def read_traffic(path: Path) -> list[Request]:
    """Return a log's requests in its order, less those that failed and so have no tokens."""
    with located(file=str(path)):
        (file := text_file(path)).require_at_most(MAX_TRAFFIC_BYTES)
        start = re.sub(r"(?m)^\s*(#|//|```).*", "", file.read(10_000)).lstrip()[:1]
        rows = _json_rows(file) if start in ("{", "[") else _csv_rows(file)
        lengths = []
        for line, (one, other) in rows:
            lengths.append(Request(_length(one, line), _length(other, line)))
        # A spreadsheet's sum may have any label, or none.
        sums_above = tuple(sum(map(itemgetter(column), lengths[:-1])) for column in (0, 1))
        if len(lengths) > 2 and lengths[-1] == sums_above:
            fix = "delete the line if it is a total, or move it up if it is a request"
            raise InputError("these lengths are the sums of all above", fix, f"line {line}")
        if not (requests := [each for each in lengths if all(each)]):
            raise InputError("the file has no requests", _WANTED)
        return requests


def _length(cell: object, line: int) -> int:
    if type(cell) is str and len(cell) < 10 and cell.isdecimal():  # as nearly all are
        if (tokens := int(cell)) <= MAX_SEQUENCE_TOKENS:
            return tokens
    elif type(cell) is int and 0 <= cell <= MAX_SEQUENCE_TOKENS:
        return cell
    text = str(cell).strip()
    if re.fullmatch(r"\d\.?\d*[eE]\+?0?\d", text):  # as a spreadsheet may show it
        text = f"{float(text):.0f}"
    found = _LENGTH.fullmatch(text)
    if found and (tokens := int(re.sub(r"\D", "", found[1] or found[2]))) <= MAX_SEQUENCE_TOKENS:
        return tokens
    fix = f"give a whole number of tokens up to {MAX_SEQUENCE_TOKENS:,}, or delete the line"
    raise InputError(f"{str(cell)[:40]!r} is not a length", fix, f"line {line}")


def _columns(titles: Sequence[str]) -> list[int]:
    """Return the positions of the two lengths, or none."""
    plain = [re.sub("[^a-z]", "", title.lower()) for title in titles]
    found = [[at for at, each in enumerate(plain) if known.fullmatch(each)] for known in _TITLES]
    return [each[0] for each in found] if all(found) else []


def _csv_rows(file: TextFile) -> Iterator[_Row]:
    headers = (
        (number, delimiter, titles)
        for number, line in enumerate(islice(file.lines(), _TITLE_LINES), 1)
        for delimiter in ",;\t|"
        if _columns(titles := line.split(delimiter))
    )
    if not (header := next(headers, None)):
        raise InputError("no line titles the prompts' and the outputs' lengths", _WANTED)
    number, delimiter, titles = header
    columns = _columns(titles)
    lengths_in, last = itemgetter(*columns), max(columns)
    reader = csv.reader(
        islice(file.lines(), number, None), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            is_plain = len(cells) > last and cells[last].isdigit() and cells[0][:1].isdigit()
            if not is_plain and _is_remark(cells, len(titles)):
                continue
            line = number + reader.line_num
            if len(cells) <= last or any(map(str.strip, cells[len(titles) :])):
                problem = f"there are {len(cells)} cells under {len(titles)} titles"
                raise InputError(problem, "mend or delete the line", f"line {line}")
            yield line, lengths_in(cells)
    except csv.Error:
        place = f"line {number + reader.line_num}"
        raise InputError("a quote is never closed", "mend or delete the line", place) from None


def _is_remark(cells: list[str], width: int) -> bool:
    """Say whether a row is blank, a comment, a total or the titles again."""
    first = next((cell.strip().lower() for cell in cells if cell.strip()), "#")
    return bool(_REMARK.match(first) or _columns(cells[:width]))


def _json_rows(file: TextFile) -> Iterator[_Row]:
    """Yield the objects of JSON lines. They may also span lines, or stand in one list."""
    text, decoder, between = (
        file.read(),
        json.JSONDecoder(),
        re.compile(r"(?:[\s,[\]]|(?:#|//|```).*)*"),
    )
    at, line, keys, known = 0, 1, list[str](), tuple[str, ...]()
    while (gap := between.match(text, at)) and gap.end() < len(text):
        line += text.count("\n", at, gap.end())
        try:
            fields, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InputError("this is not a JSON object", "mend or delete it", f"line {line}")
        if known != (known := tuple(fields)):
            keys = [known[each] for each in _columns(known)]
        if not keys:
            raise InputError("the request's two lengths are missing", _WANTED, f"line {line}")
        yield line, [fields[key] for key in keys]
        line += text.count("\n", gap.end(), at)
