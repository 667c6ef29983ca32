"""An op that has a time and no tiling."""

from typing import ClassVar

from pydantic import field_validator, model_validator
from typing_extensions import Self

from tilefwk.base.errors import InputError, suggest
from tilefwk.kinds.fixed.sizes import Sizes
from tilefwk.kinds.fixed.table import TABLE
from tilefwk.kinds.pinning import plain_name

_NAMES = {plain_name(name): name for name in TABLE} | {"alltoallv": "AllToAll"}
_AT_MOST = {"requests": "tokens", "busy_experts": "experts", "ep": "experts", "topk": "experts"}


class FixedOp(Sizes):
    kind: ClassVar[str] = "fixed"
    has_tiling: ClassVar[bool] = False

    @field_validator("op")
    @classmethod
    def _known(cls, name: str) -> str:
        if known := _NAMES.get(plain_name(name).removeprefix("hcom")):
            return known
        raise InputError(f"unknown op {name[:60]!r}", suggest(name, TABLE))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        needs = TABLE[self.op].needs.split()
        if missing := next((name for name in needs if not getattr(self, name)), None):
            fix = f"give {', '.join(needs)}, each above 0"
            raise InputError(f"{self.op} needs this key", fix, missing)
        for part, whole in _AT_MOST.items():
            if 0 < getattr(self, whole) < getattr(self, part):
                raise InputError(f"this is more than `{whole}`", "correct one of them", part)
        if self.ranks == 1:
            raise InputError("one rank has nothing to exchange", "remove the op", "ranks")
        if self.tiling:
            raise InputError(f"{self.op} has no tiling", "remove it", "tiling")
        return self

    def summary(self) -> str:
        sizes = (f"{name}={getattr(self, name)}" for name in TABLE[self.op].needs.split())
        return " ".join([self.op, *sizes])

    def sizes(self) -> tuple[float, ...]:
        return ()
