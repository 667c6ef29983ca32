"""What every op has, whatever its kind."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError
from pydantic_core import to_jsonable_python
from typing_extensions import Self

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.dtypes import dtype_bytes, parse_dtype
from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_COUNT, MAX_ELEMENTS, MAX_MEASURED_US

Dtype = Annotated[str, BeforeValidator(parse_dtype)]
Size = Annotated[StrictInt, Field(ge=0, le=MAX_ELEMENTS)]
PositiveSize = Annotated[StrictInt, Field(ge=1, le=MAX_ELEMENTS)]

BOOKKEEPING = frozenset({"name", "step", "count", "measured_us", "work_share", "assumed"})
"""The fields that say where an op came from. Every other field is part of its hash."""

_FOREIGN_KEYS = {
    "axis": ("dim", "dims", "axes", "split_dim", "concat_dim", "begin_norm_axis"),
    "groups": ("num_groups", "num_split", "chunks"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "kv_lens": ("actual_seq_lengths_kv", "context_lens"),
    "layout": ("input_layout",),
    "page_size": ("block_size",),
    "q_heads": ("num_heads", "head_num", "num_attention_heads"),
    "q_lens": ("actual_seq_lengths",),
    "sparse_mode": ("causal", "is_causal", "mask", "mask_mode"),
    "trans_a": ("transpose_x1", "adj_x1"),
    "trans_b": ("transpose_x2", "adj_x2"),
}


class Op(BaseModel):
    """One kernel launch to be tiled. Subclasses normalise, so equal problems compare equal."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    kind: ClassVar[str]
    size_fields: ClassVar[frozenset[str]] = frozenset()
    """The fields in which a neighbour may differ."""
    has_plain_sizes: ClassVar[bool] = False
    """True if they are whole numbers or tuples of them, which every key holds as they are."""
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset()
    """The fields that change no tiling's time on a device."""
    has_model: ClassVar[bool] = True
    """False for a kind that nothing simulates, whose only times are measured ones."""
    has_tiling: ClassVar[bool] = True
    """False for a kind with nothing to tune, which is never searched, stored or missed."""
    measured_by_command: ClassVar[bool] = True
    """False for a kind that only the program which defines it can run."""

    name: Annotated[str, Field(max_length=1000, coerce_numbers_to_str=True)] = ""
    step: Annotated[str, Field(max_length=1000, coerce_numbers_to_str=True)] = ""  # a forward pass
    count: Annotated[StrictInt, Field(ge=1, le=MAX_COUNT)] = 1
    l2: Literal["cold", "warm"] = "cold"
    tiling: dict[str, StrictInt | str] | None = None
    measured_us: Annotated[float, Field(ge=0, le=MAX_MEASURED_US)] | None = None
    work_share: Annotated[float, Field(gt=0, le=1)] = 1.0  # of what its shapes hold, as guessed
    assumed: tuple[str, ...] = ()  # what a reader had to guess, in words

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Build the record; the first fault becomes an InputError whose place is the field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise input_error(error, cls) from None

    @property
    def label(self) -> str:
        return self.name or self.summary()

    def summary(self) -> str:
        """The problem in a few words, such as `MatMul bf16 16x4096x12288`."""
        raise NotImplementedError

    def sizes(self) -> tuple[float, ...]:
        """Figures whose ratios say how far away a neighbour is; as many for a whole family."""
        raise NotImplementedError

    def size_meanings(self) -> dict[str, str]:
        """A name and a definition for each figure of `sizes`, for readers of an export."""
        return {f"size_{index}": "" for index in range(len(self.sizes()))}

    def identity(self) -> dict[str, Any]:
        """All that changes the answer, as JSON values. `parse_op` reads it back."""
        return {"kind": self.kind, **self.model_dump(mode="json", exclude=set(BOOKKEEPING))}

    def key_fields(self) -> dict[str, Any]:
        """The identity less the fields at their defaults, so that a new field changes no key."""
        return without_defaults(type(self), self.identity())

    def queued_fields(self) -> dict[str, Any]:
        """What a queued miss holds: all that is needed to tune it later."""
        return self.identity() | {"name": self.name}

    def family(self, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What a neighbour must share for its tiling to mean the same here.

        A caller that holds this op's `identity` passes it, as building that takes a while.
        """
        fields = identity or self.identity()
        return {key: value for key, value in fields.items() if key not in self.size_fields}

    def measured_identity(self) -> dict[str, Any]:
        """All that changes how long one tiling takes on a device."""
        fields = self.key_fields()
        return {key: value for key, value in fields.items() if key not in self.unmeasured_fields}

    def hashed_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        """The settings that change which tilings this op may have, such as a forcing flag."""
        return {}

    def baseline_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        """The settings that change only its default tiling."""
        return {}


class NoTimingsError(InputError):
    """The op is sound, but nothing says how long it takes on this chip. Readers skip it."""


@dataclass(frozen=True)
class Skipped:
    """Rows of the input that became no op."""

    op: str
    count: int
    measured_us: float  # of all these rows together; 0 where it is unknown
    reason: str
    steps: tuple[str, ...] = ()  # the steps of a model whose times lack it


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return dtype_bytes(self.dtype, self.elements)


def without_defaults(record: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _json_defaults(record)
    return {key: value for key, value in fields.items() if value != defaults.get(key, ...)}


@cache
def _json_defaults(record: type[BaseModel]) -> dict[str, Any]:
    return {
        name: to_jsonable_python(field.get_default(call_default_factory=True), fallback=repr)
        for name, field in record.model_fields.items()
        if not field.is_required()
    }


def suggest_key(key: str, known: Collection[str]) -> str:
    """The fix for an unknown key, which may be what CANN or PyTorch calls a known one."""
    for ours, theirs in _FOREIGN_KEYS.items():
        if key in theirs and ours in known:
            return f"did you mean {ours}?"
    if key in ("eps", "epsilon", "scale", "scale_value", "alpha"):
        return "remove it, since its value changes no tiling"
    return suggest(key, known)


def input_error(error: ValidationError, record: type[BaseModel]) -> InputError:
    """Word pydantic's first complaint for users. A misspelt key comes before what it leaves out."""
    fault = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    location = fault["loc"]
    place = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in location
        if isinstance(part, int) or (part.isidentifier() and part not in ("int", "str"))
    ).lstrip(".")
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return InputError(cause.problem, cause.fix, place or cause.place)
    if fault["type"] == "extra_forbidden":
        key = str(location[-1])
        fix = suggest_key(key, record.model_fields) if len(location) == 1 else "remove it"
        return InputError(f"unknown key {key[:60]!r}", fix, place)
    if fault["type"] == "missing":
        return InputError("this key is required", "add it", place)
    wanted = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    wanted = wanted.replace("a valid tuple", "a list, in square brackets")
    return InputError(f"{str(fault['input'])[:60]!r} is not valid", wanted, place)
