"""The errors that users see: one line each, with the file, the place and the fix."""

from collections.abc import Iterable


class TilefwkError(Exception):
    """A failure that the command line prints as one line, without a traceback."""

    exit_code = 1


class InputError(TilefwkError, ValueError):
    """Bad input. Whoever knows the file or the place adds it through `located`."""

    exit_code = 2

    def __init__(self, problem: str, fix: str = "", place: str = "", file: str = "") -> None:
        super().__init__(problem, fix, place, file)  # all four, so that it survives pickling
        self.problem, self.fix, self.place, self.file = problem, fix, place, file

    def __str__(self) -> str:
        where = ", ".join(part for part in (self.file, self.place) if part)
        text = f"{where}: {self.problem}" if where else self.problem
        return f"{text}; {self.fix}" if self.fix else text


class StoreError(TilefwkError):
    """The database cannot be opened, read or written."""


class ServerDownError(StoreError):
    """The database's server does not answer now, and may later."""


class NotInstalledError(TilefwkError, ImportError):
    """tilefwk-runtime was asked for a part that only the full distribution has."""

    def __init__(self, part: str, instead: str = "") -> None:
        super().__init__(
            f"this needs {part}, which tilefwk-runtime leaves out; {instead and f'{instead}, or '}"
            "get all of tilefwk on Python 3.11 or later: in its checkout, run "
            "`pip uninstall -y tilefwk-runtime && pip install .`"
        )


class DamagedEntryError(TilefwkError):
    """Stored bytes fail their checksum, or do not decode to a legal plan."""


class MissError(TilefwkError):
    """A strict replay met a kernel that was never tuned."""

    exit_code = 3


class RegressionError(TilefwkError):
    """A comparison's total grew past the user's limit."""

    exit_code = 4


class located:
    """Adds the file and an enclosing place to any InputError raised inside its `with` block."""

    def __init__(self, *, file: str = "", place: str = "") -> None:
        self._file, self._place = file, place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InputError):
            places = ", ".join(part for part in (self._place, error.place) if part)
            raise InputError(error.problem, error.fix, places, error.file or self._file) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for an unknown name: the closest known ones, else a few of them."""
    from difflib import get_close_matches

    known = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower()[:100], known, n=3, cutoff=0.6)
    if close:
        return f"did you mean {' or '.join(known[name] for name in close)}?"
    shown = list(known.values())[:12]
    return f"choose from {', '.join(shown)}{', ...' if len(known) > len(shown) else ''}"
