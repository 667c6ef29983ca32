"""The fields of an op without a tiling, and the figures that several forms derive from them."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt

from tilefwk.base.dtypes import dtype_bits, parse_dtype
from tilefwk.base.limits import MAX_HEADS, MAX_SEQUENCE_TOKENS
from tilefwk.kinds.record import Op, Size

_WEIGHT_BITS = {"w8a8": 8, "w8a16": 8, "w4a8": 4, "w4a16": 4}
_Count = Annotated[StrictInt, Field(ge=0, le=MAX_SEQUENCE_TOKENS)]
_Heads = Annotated[StrictInt, Field(ge=0, le=MAX_HEADS)]


def _dtype(spelling: object) -> str:
    word = str(spelling).strip().lower()
    return word if word in _WEIGHT_BITS else parse_dtype(spelling or "bf16")


class Sizes(Op):
    """Each size is that on one chip. A size of 0 is not given."""

    op: str
    dtype: Annotated[str, BeforeValidator(_dtype)] = "bf16"
    requests: _Count = 0
    tokens: Size = 0  # of all requests together
    kv_len: _Count = 0  # of one request, with its new tokens, and before any pooling
    heads: _Heads = 0  # value heads for the delta rule; streams for HcPre and HcPost
    kv_heads: _Heads = 0
    head_dim: _Count = 0
    topk: _Count = 0  # the keys or the experts that a token chooses
    window: _Count = 0  # or a convolution's taps
    ratio: _Count = 0  # the tokens that are pooled into one entry
    hidden: _Count = 0  # or a convolution's channels
    inter: _Count = 0
    experts: _Count = 0  # on all ranks
    ep: _Count = 0
    busy_experts: _Count = 0  # on the slowest rank
    ranks: _Count = 0
    buffer_bytes: Size = 0  # the output of an all-gather, and the input of the others

    @property
    def value_bytes(self) -> float:
        """Return the size of a key or of a weight."""
        return (_WEIGHT_BITS.get(self.dtype) or dtype_bits(self.dtype)) / 8

    @property
    def batch(self) -> int:
        return self.requests or 1

    @property
    def entries(self) -> float:
        """Return the keys of one request, after pooling."""
        return self.kv_len / (self.ratio or 1)

    @property
    def pairs(self) -> float:
        """Return the pairs of a query and an entry that a causal mask leaves."""
        queries = min(self.tokens / self.batch, self.kv_len)
        return self.tokens * (self.kv_len - (queries - 1) / 2) / (self.ratio or 1)

    @property
    def chosen(self) -> float:
        """Return the entries that the last query attends to."""
        return min(self.topk, self.entries)
