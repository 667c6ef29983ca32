"""The grammar of `force_tiling_case`: `N`, `N_R`, or a comma list of `gG_N` and `gG_N_R`."""

import re
from typing import NamedTuple

from tilefwk.base.errors import InputError

_CASE = r"(?P<case>[0-9]{1,10})(?P<tag>_R)?"
_FIX = "write N or N_R for every group, or a list such as g0_1,g1_0_R"


class ForcedCase(NamedTuple):
    group: int | None  # None: every group
    case: int
    r_variant: bool

    def __str__(self) -> str:
        group = "" if self.group is None else f"g{self.group}_"
        return f"{group}{self.case}{'_R' if self.r_variant else ''}"


def parse_forced_cases(text: str) -> tuple[ForcedCase, ...]:
    """Ordered by group; empty text forces nothing."""
    if not text:
        return ()
    if match := re.fullmatch(_CASE, text):
        return (ForcedCase(None, int(match["case"]), bool(match["tag"])),)
    groups: dict[int, ForcedCase] = {}
    for item in text.removesuffix(",").split(","):
        match = re.fullmatch(r"g(?P<group>[0-9]{1,10})_" + _CASE, re.sub(r"(?a)\s", "", item))
        if not match:
            raise InputError(f"{text[:60]!r} is not a tiling case", _FIX)
        group = int(match["group"])
        if group in groups:
            raise InputError(f"{text[:60]!r} names group {group} twice", "name each group once")
        groups[group] = ForcedCase(group, int(match["case"]), bool(match["tag"]))
    return tuple(groups[group] for group in sorted(groups))
