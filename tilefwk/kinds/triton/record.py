"""A Triton kernel at one key of its autotuner."""

from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from tilefwk.kinds.record import Op

Fields: TypeAlias = dict[str, StrictBool | StrictInt | StrictFloat | StrictStr]
INTERPRETER = "interpreter"
RULES = 1


class TritonOp(Op):
    """It holds no code and names no module, so nothing in a store can start a program."""

    kind: ClassVar[str] = "triton"
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset({"configs", "pruned", "check", "rules"})
    has_model: ClassVar[bool] = False
    measured_by_command: ClassVar[bool] = False

    op: str  # the kernel's name
    source: str  # a digest of its text, its callees, its constants and its heuristics
    triton: str  # the version
    device: str  # as Triton's driver names it, or `interpreter`
    key: Fields = Field(default_factory=dict)
    buckets: tuple[str, ...] = ()  # the arguments of the key whose value is that of a bucket
    constants: Fields = Field(default_factory=dict)
    """What else makes it another program: constexprs, options, and how wide its rows may be."""
    dtypes: dict[str, str] = Field(default_factory=dict)  # by argument
    configs: Annotated[tuple[Fields, ...], Field(min_length=1)]  # in the user's order
    pruned: tuple[Fields, ...] = ()  # those that the user's pruning left out
    check: str = ""  # a digest of the user's check
    rules: int = 0  # by which its winner was judged, so that a laxer release's is never served
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Shapes, strides and grids of one launch, to make it again. It is no part of any key."""

    def __hash__(self) -> int:
        return hash((self.op, self.source, *self.key.values()))

    def summary(self) -> str:
        values = (f"{name}={value}" for name, value in sorted((self.key | self.constants).items()))
        dtypes = "/".join(sorted(set(self.dtypes.values())))
        words = [self.op, *values, dtypes, "interpreted" * (self.device == INTERPRETER)]
        return " ".join(filter(None, words))

    def under_first_rules(self) -> "TritonOp":
        """Returns this op as releases before 0.3.0 stored it. Their runs are still good."""
        return self.model_copy(update={"constants": {}, "rules": 0})

    def sizes(self) -> tuple[float, ...]:
        """Returns none, since a winner is never lent: a block for 200 columns is wrong for 300."""
        return ()

    def identity(self) -> dict[str, Any]:
        return {name: each for name, each in super().identity().items() if name != "arguments"}

    def queued_fields(self) -> dict[str, Any]:
        return super().queued_fields() | {"arguments": self.arguments}
