"""Why a config did not compile or run, in one line."""

import re
from typing import NamedTuple

_OVERFLOW = re.compile(r"(\w+) overflow, requires (\d+) bits while (\d+) bits available")
_LONGEST_REASON = 300


class Overflow(NamedTuple):
    buffer: str
    required_bytes: int
    available_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.buffer} overflow: needs {self.required_bytes:,} bytes "
            f"of {self.available_bytes:,}"
        )


def last_overflow(output: str) -> Overflow | None:
    """Returns the overflow of the compiler's last attempt, which has the fewest buffers."""
    if not (found := _OVERFLOW.findall(output)):
        return None
    buffer, required_bits, available_bits = found[-1]
    return Overflow(buffer, -(-int(required_bits) // 8), int(available_bits) // 8)


def first_error(output: str) -> str:
    """Returns the first complaint in a compiler's output, else the output's start."""
    found = re.search(r"error: (?!Failed to run BiSheng)(.+)", output)
    line = found[1] if found else re.sub("///-.*", "", output)  # triton-ascend's frame
    return "".join(filter(str.isprintable, " ".join(line.split())))[:_LONGEST_REASON]


def is_compile_failure(error: BaseException) -> bool:
    """Tells Triton's own errors, which come before a kernel runs, or are the interpreter's."""
    return any(each.__name__ == "TritonError" for each in type(error).__mro__)


def reason_of(error: BaseException) -> str:
    root = _root(error)
    output = getattr(root, "stderr", None) or getattr(root, "error_message", None) or str(root)
    text = output.decode(errors="replace") if isinstance(output, bytes) else str(output)
    if overflow := last_overflow(text):
        return str(overflow)
    return f"{type(root).__name__}: {first_error(text)}".removesuffix(": ")


def _root(error: BaseException) -> BaseException:
    """Unwraps an error, which Triton wraps once for each jitted function that it passes."""
    while error.__cause__ and type(error).__module__.startswith("triton."):
        error = error.__cause__
    return error
