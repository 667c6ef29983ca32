"""The gradient of the sparse lightning indexer's KL loss: lengths, heads and a top-k width."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator
from typing_extensions import Self

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_INDEXER_TOKENS
from tilefwk.kinds.batches import Lengths, Mode, per_request, settled_lengths
from tilefwk.kinds.indexer.rules import CAUSAL, INPUT_NAMES, Call, first_broken_rule
from tilefwk.kinds.record import Dtype, Op, Tensor

MAX_KEY_ROWS = 2**31 - 1  # an int32 in the tiling data
MAX_HEAD_DIM = 576  # the widest head of any attention kernel


class IndexerGradOp(Op):
    """Lengths are per request, never cumulative; equal ones are kept as a single number."""

    kind: ClassVar[str] = "sparse_indexer_grad"
    size_fields: ClassVar[frozenset[str]] = frozenset(
        {"batch", "q_lens", "kv_lens", "cmp_residual"}
    )

    dtype: Dtype = "bf16"
    layout: Annotated[str, BeforeValidator(lambda given: str(given).strip().upper()[:40])] = "BSND"
    batch: Annotated[StrictInt, Field(ge=1, le=MAX_BATCH)] = 0  # left out: as many as the lengths
    q_lens: Lengths
    kv_lens: Lengths  # after compression
    q_heads: StrictInt
    head_dim: Annotated[StrictInt, Field(ge=1, le=MAX_HEAD_DIM)] = 128
    topk: StrictInt
    sparse_mode: Mode = CAUSAL
    cmp_ratio: StrictInt = 1  # tokens that make one key
    cmp_residual: Lengths = Field(
        default=0, validate_default=True
    )  # tokens after the last whole key
    deterministic: StrictBool = False

    @model_validator(mode="after")
    def _normalise(self) -> Self:
        given = {name: getattr(self, name) for name in ("q_lens", "kv_lens", "cmp_residual")}
        self.__dict__.update(settled_lengths(self.batch, given))  # it is frozen once built
        if broken := first_broken_rule(self.call()):
            raise InputError(broken.problem, broken.fix, broken.field)
        _check_lengths(self)
        return self

    def each(self, lengths: int | tuple[int, ...]) -> tuple[int, ...]:
        """One of the length fields, with an entry for every request."""
        return per_request(lengths, self.batch)

    @property
    def query_rows(self) -> int:
        return sum(self.each(self.q_lens))

    @property
    def key_rows(self) -> int:
        return sum(self.each(self.kv_lens))

    def token_axes(self, lengths: int | tuple[int, ...]) -> tuple[int, ...]:
        """Return the leading axes of a tensor that holds requests of these lengths."""
        each = self.each(lengths)
        return (sum(each),) if self.layout == "TND" else (self.batch, max(each))

    def call(self) -> Call:
        queries, keys = self.token_axes(self.q_lens), self.token_axes(self.kv_lens)
        ends = [Tensor((self.batch + 1,), "int32")] * 2 if self.layout == "TND" else []
        tensors = [
            Tensor((*queries, self.q_heads, self.head_dim), self.dtype),
            Tensor((*keys, 1, self.head_dim), self.dtype),
            Tensor((*queries, self.q_heads), "fp32"),
            Tensor((*queries, 1, self.topk), "int32"),
            Tensor((*queries, 1, self.topk), "fp32"),
            *ends,
        ]
        named = dict(zip(INPUT_NAMES, tensors, strict=False))
        if any(self.each(self.cmp_residual)):
            named["cmp_residual_k"] = Tensor((self.batch,), "int32")
        return Call(named, self.layout, self.layout, self.sparse_mode, self.cmp_ratio)

    def summary(self) -> str:
        return (
            f"SparseIndexerGrad {self.dtype} {self.q_heads}x{self.head_dim} top{self.topk} "
            f"b{self.batch} q{self.query_rows} kv{self.key_rows}"
        )

    def size_meanings(self) -> dict[str, str]:
        return {
            "requests": "batch",
            "total_queries": "the sum of q_lens",
            "total_keys": "the sum of kv_lens",
        }

    def sizes(self) -> tuple[float, ...]:
        return float(self.batch), float(self.query_rows), float(max(self.key_rows, 1))


def _check_lengths(op: IndexerGradOp) -> None:
    for name, rows, most in (
        ("q_lens", op.query_rows, MAX_INDEXER_TOKENS),
        ("kv_lens", op.key_rows, MAX_KEY_ROWS),
    ):
        if op.layout == "BSND" and not isinstance(getattr(op, name), int):
            raise InputError("BSND holds requests of one length", "use layout TND", name)
        if rows > most:
            fix = "give one length a request, not cumulative ones"
            raise InputError(f"{rows} tokens in all, over the limit of {most}", fix, name)
    residual = max(op.each(op.cmp_residual))
    if residual and op.sparse_mode != CAUSAL:
        raise InputError("only a causal mask has a residual", "remove it", "cmp_residual")
    if residual >= op.cmp_ratio:
        problem = f"{residual} tokens left over would make another key"
        raise InputError(problem, f"keep it below cmp_ratio, {op.cmp_ratio}", "cmp_residual")
