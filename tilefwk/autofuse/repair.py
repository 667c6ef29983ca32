"""Guess what a faulty item of a flag string was meant to say."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from tilefwk.autofuse.settings import SETTINGS, Setting, parse_integer, split_list
from tilefwk.base.errors import InputError

_PADDING = " \t\r\n\"'"
_NEXT_OPTION = re.compile(r"(?<![\s,])[\s,]+(?=--\w|-?\w+=)")
_SWITCH_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "on", ""), "true"),
    **dict.fromkeys(("false", "0", "no", "off"), "false"),
}
_FLAG_KEYS = [key for key, setting in SETTINGS.items() if setting.variable]


def intended(item: str) -> Iterator[tuple[str, str]]:
    """Keys and valid values. One item may hold several options, joined by spaces or commas."""
    for option in _NEXT_OPTION.split(item):
        name, _, text = option.strip(_PADDING).partition("=")
        name = name.strip(_PADDING).lstrip("-").replace("-", "_")
        name = f"autofuse_{name}" if f"autofuse_{name}" in _FLAG_KEYS else name
        # A setting that has no flag is no misspelling of one that has.
        key = None if name in SETTINGS and name not in _FLAG_KEYS else _closest(name, _FLAG_KEYS)
        if key and (value := _repaired(SETTINGS[key], text.partition("=")[0].strip(_PADDING))):
            yield key, value


def _repaired(setting: Setting, text: str) -> str | None:
    if setting.kind == "switch":
        return _SWITCH_WORDS.get(text.lower())
    if setting.kind == "integer":
        return _repaired_integer(setting, text)
    if setting.kind == "word":
        return _closest(text, setting.words)
    if setting.kind == "words":
        words = (_closest(word.strip(), setting.words) for word in split_list(text))
        return ",".join(filter(None, words))
    try:
        return str(setting.parse(text))
    except InputError:
        return None


def _repaired_integer(setting: Setting, text: str) -> str | None:
    is_percent = setting.key in ("att_ub_threshold", "att_corenum_threshold")
    if is_percent and re.fullmatch(r"0?\.[0-9]+|1\.0+", text):
        return str(round(float(text) * 100))
    number = parse_integer(re.sub(r"(\.0*)?%?$", "", text))
    if number is None or number < 0:
        return None
    # Percentages and strides have a nearest meaning; an index or a level has none.
    if is_percent or setting.key in ("autofuse_pgo_step_max", "recomputation_threshold"):
        number = min(number, setting.high)
    return str(number) if setting.low <= number <= setting.high else None


def _closest(word: str, choices: Iterable[str]) -> str | None:
    known = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower()[:100], known, n=1, cutoff=0.8)
    return known[close[0]] if close else None
