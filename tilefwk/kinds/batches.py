"""What the kinds that work on batches of requests share: their lengths and their mask modes."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any

from pydantic import BeforeValidator

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_SEQUENCE_TOKENS


class SparseMode(IntEnum):
    """The vendor's numbers and names."""

    DEFAULT_MASK = 0
    ALL_MASK = 1
    LEFT_UP_CAUSAL = 2
    RIGHT_DOWN_CAUSAL = 3
    BAND = 4
    TREE = 9


_MODES = {mode.name.replace("_", "").lower(): mode.value for mode in SparseMode}
_MODES |= {"none": 0, "nomask": 0, "default": 0, "causal": 3}
_MODES |= {str(mode.value): mode.value for mode in SparseMode}


def _parse_mode(given: object) -> int:
    word = str(int(given) if isinstance(given, SparseMode) else given).lower()
    word = "".join(word.removeprefix("sparsemode::").replace("_", " ").split())
    if not word.startswith("-"):
        word = word.replace("-", "")
    if word not in _MODES:
        known = ", ".join(f"{mode.value} ({mode.name.lower()})" for mode in SparseMode)
        raise InputError(f"unknown sparse mode {str(given)[:40]!r}", f"choose from {known}")
    return _MODES[word]


def _parse_lengths(given: object) -> tuple[int, ...]:
    lengths = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not 1 <= len(lengths) <= MAX_BATCH:
        raise InputError(f"{len(lengths)} lengths", f"give 1 to {MAX_BATCH}, one for each request")
    for length in lengths:
        if type(length) is not int or not 0 <= length <= MAX_SEQUENCE_TOKENS:
            fix = f"give whole numbers from 0 to {MAX_SEQUENCE_TOKENS}"
            raise InputError(f"{str(length)[:40]!r} is not a length", fix)
    return lengths


Lengths = Annotated[int | tuple[int, ...], BeforeValidator(_parse_lengths)]
Mode = Annotated[int, BeforeValidator(_parse_mode)]


def settled_lengths(batch: int, given: Mapping[str, Any]) -> dict[str, int]:
    """The batch size, if 0, from the parsed lengths; and as one number, those that are equal."""
    batch = batch or max(map(len, given.values()))
    settled = {"batch": batch}
    for name, lengths in given.items():
        if len(lengths) not in (1, batch):
            fix = "give one length for each request, or a single number for all"
            raise InputError(f"{len(lengths)} lengths for {batch} requests", fix, name)
        if lengths.count(lengths[0]) == len(lengths):
            settled[name] = lengths[0]
    return settled


def per_request(lengths: int | tuple[int, ...], batch: int) -> tuple[int, ...]:
    return (lengths,) * batch if isinstance(lengths, int) else lengths
