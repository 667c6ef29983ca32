"""The matmul op as a workload file writes it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt, ValidationInfo, field_validator, model_validator
from typing_extensions import Self

from tilefwk.base.dtypes import parse_dtype
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_ELEMENTS, MAX_EXPERTS, MAX_MATMUL_AXIS
from tilefwk.kinds.record import Dtype, Op, Tensor

V3, OWN = "MatMulV3", "own"
# What MatMulV3 can load without converting it first.
ALIGNED_BYTES = 256
LONGEST_ROW = 65535  # elements that one transfer can stride over
CONVERTED_ON_THE_FLY = (32, 64, 96, 128, 160, 192, 224, 256, 384)

Axis = Annotated[StrictInt, Field(ge=0, le=MAX_MATMUL_AXIS)]

# By the type of A: the types that B may have, and those of the output with the default first.
_OPERANDS = {
    "fp16": (("fp16", "int8", "int4"), ("fp16", "bf16", "fp32", "int8")),
    "bf16": (("bf16", "int8", "int4"), ("bf16", "fp16", "fp32", "int8")),
    "fp32": (("fp32",), ("fp32", "fp16", "bf16")),
    "fp8": (("fp8",), ("bf16", "fp16", "fp32", "fp8")),
    "int8": (("int8", "int4"), ("bf16", "fp16", "fp32", "int8", "int32")),
    "int4": (("int4",), ("bf16", "fp16", "fp32", "int8", "int32")),
}
_QUANTISED = ("fp8", "int8", "int4")


class MatmulOp(Op):
    """(m x k) times (k x n). Validators read the fields above their own, so the order matters."""

    kind: ClassVar[str] = "matmul"
    size_fields: ClassVar[frozenset[str]] = frozenset({"m", "n", "k", "batch", "group_tokens"})
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset({"operator"})

    dtype: tuple[str, str]  # of A and of B
    out_dtype: Dtype = Field(default=None, validate_default=True)
    group_tokens: (
        Annotated[tuple[Axis, ...], Field(min_length=1, max_length=MAX_EXPERTS)] | None
    ) = None
    m: Axis = Field(default=None, validate_default=True)
    n: Axis
    k: Axis
    batch: Axis = 1
    shared: Literal["none", "a", "b"] = "none"  # the operand that the whole batch has in common
    trans_a: StrictBool = False  # A is stored k x m
    trans_b: StrictBool = False  # B is stored n x k
    bias: StrictBool = False
    weight_format: Literal["ND", "FRACTAL_NZ"] = "ND"
    operator: Annotated[str, Field(max_length=100)] = ""  # the stock one that runs it, or `own`

    @field_validator("dtype", mode="before")
    @classmethod
    def _one_for_each_operand(cls, value: Any) -> tuple[str, str]:
        spellings = value if isinstance(value, list | tuple) else [value]
        if len(spellings) not in (1, 2):
            raise InputError(f"{len(spellings)} dtypes for two operands", "give one, or [A, B]")
        a, b = parse_dtype(spellings[0]), parse_dtype(spellings[-1])
        if a not in _OPERANDS:
            raise InputError(f"the cube cannot multiply {a}", f"use {', '.join(_OPERANDS)}")
        if b not in _OPERANDS[a][0]:
            fix = f"with {a}, B may be {', '.join(_OPERANDS[a][0])}"
            raise InputError(f"the cube cannot multiply {a} by {b}", fix)
        return a, b

    @field_validator("out_dtype", mode="before")
    @classmethod
    def _output_suits_operands(cls, value: Any, info: ValidationInfo) -> Any:
        if "dtype" not in info.data:
            return value
        a = info.data["dtype"][0]
        choices = _OPERANDS[a][1]
        dtype = choices[0] if value is None else parse_dtype(value)
        if dtype not in choices:
            raise InputError(f"{a} operands cannot give {dtype}", f"use {', '.join(choices)}")
        return dtype

    @field_validator("m", mode="before")
    @classmethod
    def _rows_are_the_tokens(cls, value: Any, info: ValidationInfo) -> Any:
        tokens = info.data.get("group_tokens")
        if tokens is None:
            if value is None:
                raise InputError("this key is required", "add it, or give group_tokens")
            return value
        if value is not None and value != sum(tokens):
            problem = f"m is {str(value)[:40]}, but group_tokens add up to {sum(tokens)}"
            raise InputError(problem, "leave m out")
        return sum(tokens)

    @field_validator("shared", mode="before")
    @classmethod
    def _nothing_is_shared_by_one(cls, value: Any, info: ValidationInfo) -> Any:
        word = str(value).lower()
        return "none" if word in ("a", "b") and info.data.get("batch") == 1 else word

    @field_validator("weight_format", mode="before")
    @classmethod
    def _format_name(cls, value: Any) -> str:
        word = str(value).upper().removeprefix("FORMAT_")
        return "FRACTAL_NZ" if word == "NZ" else word

    @field_validator("operator")
    @classmethod
    def _operator_name(cls, value: str) -> str:
        known = {V3.lower(): V3, "v3": V3, OWN: OWN}
        return known.get(value.strip().lower().replace("_", ""), value.strip())

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.group_tokens and self.batch != 1:
            raise InputError("a grouped matmul has no batch", "remove one of the two", "batch")
        if self.group_tokens and self.trans_a:
            raise InputError(
                "groups are rows of A, so A cannot be transposed", "remove it", "trans_a"
            )
        for name, tensor in (("A", self.a), ("B", self.b), ("the output", self.output)):
            if tensor.elements > MAX_ELEMENTS:
                problem = f"{name} has {tensor.elements} elements, over the limit of {MAX_ELEMENTS}"
                raise InputError(problem, "check m, n, k and batch")
        return self

    @property
    def a(self) -> Tensor:
        matrix = (self.k, self.m) if self.trans_a else (self.m, self.k)
        return Tensor(matrix if self.shared == "a" else self._batch_axis + matrix, self.dtype[0])

    @property
    def b(self) -> Tensor:
        matrix = (self.n, self.k) if self.trans_b else (self.k, self.n)
        stack = self._expert_axis + self._batch_axis
        return Tensor(matrix if self.shared == "b" else stack + matrix, self.dtype[1])

    @property
    def output(self) -> Tensor:
        return Tensor((*self._batch_axis, self.m, self.n), self.out_dtype)

    @property
    def scaled(self) -> bool:
        """Whether each output column is multiplied by a dequantisation scale."""
        return self.dtype[1] in _QUANTISED and self.out_dtype != "int32"

    @property
    def column_inputs(self) -> tuple[Tensor, ...]:
        """The scale and then the bias, where there is one: a value per column and expert."""
        return (Tensor((*self._expert_axis, self.n), "fp32"),) * (self.scaled + self.bias)

    @property
    def suits_v3(self) -> bool:
        """Whether it is a product for which MatMulV3's rule and its bank's key are known."""
        types = ("fp16", "bf16", "fp32") if self.weight_format == "ND" else ("fp16", "bf16")
        is_single = self.batch == 1 and not self.group_tokens and self.m * self.n * self.k > 0
        return is_single and set(self.dtype) == {self.out_dtype} and self.out_dtype in types

    @property
    def is_incremental(self) -> bool:
        """Whether it is a Linear layer in decode, whose block MatMulV2's closed tiler chooses."""
        is_linear = self.trans_b and not (self.trans_a or self.bias) and self.weight_format == "ND"
        is_direct = 2 * self.k % ALIGNED_BYTES == 0 or 2 * self.k in CONVERTED_ON_THE_FLY
        is_small = self.m <= 128 and self.k <= LONGEST_ROW
        return is_linear and is_direct and is_small and self.out_dtype != "fp32"

    @property
    def is_likely_v3(self) -> bool:
        """Whether its shape is like those on which records acted on a 910B3, or in training."""
        shorter = min(self.m, self.n)
        is_large = shorter >= 1152 and self.k >= 1024 and self.out_dtype != "fp32"
        return is_large or self.k >= 27392 or (shorter <= 64 and self.k >= 16384)

    def under_cann(self, version: tuple[int, int]) -> Self:
        """Name MatMulV3 as its operator where the open code of this CANN release chooses it."""
        is_plain = self.suits_v3 and self.out_dtype != "fp32" and self.weight_format == "ND"
        is_decode = self.m <= 256 and 9216 <= self.k <= 20480 and 9216 < self.n <= 32768
        is_aligned = self.n % 128 == self.k % 128 == 0
        if version >= (9, 2) and is_plain and is_decode and is_aligned and not self.trans_a:
            return self.model_copy(update={"operator": self.operator or V3})
        return self

    def takes_v3_tilings(self, operator: str) -> bool:
        """Say whether, under this operator, it is tuned in MatMulV3's space.

        Keys depend on the answer, so it changes only with a new stored format.
        """
        is_v3 = operator == V3 if operator else not self.is_incremental or self.is_likely_v3
        return is_v3 and self.suits_v3

    @property
    def _batch_axis(self) -> tuple[int, ...]:
        return () if self.batch == 1 else (self.batch,)

    @property
    def _expert_axis(self) -> tuple[int, ...]:
        return (len(self.group_tokens),) if self.group_tokens else ()

    def identity(self) -> dict[str, Any]:
        """Keep the operator only where it changes the template, and then as one of two names.

        A program that looks a shape up thus finds what was tuned from a profile.
        """
        fields = super().identity()
        del fields["operator"]
        if not self.operator or self.takes_v3_tilings(self.operator) == self.takes_v3_tilings(""):
            return fields
        return fields | {"operator": V3 if self.operator == V3 else "MatMulV2"}

    def queued_fields(self) -> dict[str, Any]:
        return super().queued_fields() | ({"operator": self.operator} if self.operator else {})

    def summary(self) -> str:
        dtypes, sizes = "/".join(dict.fromkeys(self.dtype)), f"{self.m}x{self.n}x{self.k}"
        if self.group_tokens:
            return f"GroupedMatmul {dtypes} {sizes}, {len(self.group_tokens)} experts"
        quantised = "Quant" if self.dtype[1] in _QUANTISED else ""
        if self.batch != 1:
            return f"{quantised}BatchMatMul {dtypes} {self.batch}x{sizes}"
        return f"{quantised}MatMul {dtypes} {sizes}"

    def size_meanings(self) -> dict[str, str]:
        return {
            "m": "m; the sum of group_tokens for a grouped matmul",
            "n": "n",
            "k": "k",
            "products": "batch; the experts that have tokens for a grouped matmul",
        }

    def sizes(self) -> tuple[float, ...]:
        products = sum(map(bool, self.group_tokens)) if self.group_tokens else self.batch
        return (self.m, self.n, self.k, products)

    def family(self, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return super().family(identity) | {"grouped": self.group_tokens is not None}
