"""The attention op: heads, a length for each request, and a mask."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, field_validator, model_validator
from typing_extensions import Self

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_BATCH, MAX_ELEMENTS, MAX_HEADS, MAX_SEQUENCE_TOKENS
from tilefwk.kinds.batches import Lengths, Mode, SparseMode, per_request, settled_lengths
from tilefwk.kinds.record import Dtype, Op
from tilefwk.split import UNLIMITED_TOKENS

LATENT_DIM, ROPE_DIM = 512, 64  # MLA's head: a latent part and a rotary one
MAX_HEAD_DIM = 512  # eight rows of it fill the flash-decode accumulators
DECODE_TOKENS = 16  # the vendor tiles longer queries as prefill
LAYOUTS = ("BSND", "BSH", "BNSD", "TND", "NTD", "SBH")


def _parse_layout(given: object) -> str:
    layout = str(given).strip().upper()
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {str(given)[:40]!r}", suggest(layout, LAYOUTS))
    return layout


def _parse_operator(given: object) -> str:
    if (operator := str(given).strip().lower()) not in ("", "own"):
        fix = "write `own` for a kernel of your own, or leave it out for the stock one"
        raise InputError(f"unknown operator {str(given)[:40]!r}", fix)
    return operator


Heads = Annotated[StrictInt, Field(ge=1, le=MAX_HEADS)]
HeadDim = Annotated[StrictInt, Field(ge=1, le=LATENT_DIM + ROPE_DIM)]
Tokens = Annotated[StrictInt, Field(ge=0, le=MAX_SEQUENCE_TOKENS)]


class AttentionOp(Op):
    """Lengths are per request, never cumulative; equal ones are kept as a single number."""

    kind: ClassVar[str] = "attention"
    size_fields: ClassVar[frozenset[str]] = frozenset({"batch", "q_lens", "kv_lens"})
    has_plain_sizes: ClassVar[bool] = True
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset({"operator"})

    dtype: Dtype = "bf16"
    layout: Annotated[str, BeforeValidator(_parse_layout)] = "BSND"
    q_heads: Heads
    kv_heads: Heads = 0  # left out: q_heads, or 1 for MLA
    head_dim: HeadDim
    head_dim_v: HeadDim = 0  # left out: head_dim without MLA's rotary part
    batch: Annotated[StrictInt, Field(ge=1, le=MAX_BATCH)] = 0  # left out: as many as the lengths
    q_lens: Lengths
    kv_lens: Lengths
    sparse_mode: Mode = 0
    pre_token: StrictInt | None = None  # None: unlimited
    next_token: StrictInt | None = None
    prefix: Tokens = 0  # keys that all requests share, ahead of their own
    page_size: Tokens = 0  # 0: contiguous
    training: StrictBool = False  # FlashAttentionScore; implied by `backward` and by layout SBH
    backward: StrictBool = False
    operator: Annotated[str, BeforeValidator(_parse_operator)] = ""  # `own`, else the stock one

    @field_validator("tiling", mode="before")
    @classmethod
    def _join_order(cls, given: object) -> object:
        """An order may be pinned as the list that a report gives."""
        if isinstance(given, dict) and isinstance(given.get("order"), list | tuple):
            return given | {"order": ",".join(map(str, given["order"]))}
        return given

    @model_validator(mode="after")
    def _normalise(self) -> Self:
        is_latent = self.head_dim == LATENT_DIM + ROPE_DIM
        self.__dict__.update(  # the record is frozen once it has been built
            kv_heads=self.kv_heads or (1 if is_latent else self.q_heads),
            head_dim_v=self.head_dim_v or min(self.head_dim, LATENT_DIM),
            training=self.training or self.backward or self.layout == "SBH",
            **settled_lengths(self.batch, {"q_lens": self.q_lens, "kv_lens": self.kv_lens}),
            **_normal_tokens(self),
        )
        _check_heads(self)
        _check_sizes(self)
        return self

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.q_heads // self.kv_heads

    @property
    def is_latent(self) -> bool:
        return self.head_dim == LATENT_DIM + ROPE_DIM

    @property
    def is_packed(self) -> bool:
        """Whether requests lie end to end, without padding."""
        return self.layout in ("TND", "NTD")

    @property
    def is_masked(self) -> bool:
        return bool(self.sparse_mode) or self.pre_token is not None or self.next_token is not None

    @property
    def macs_per_pair(self) -> int:
        """Count the MACs of one query and one key: two products forward, five backward."""
        if self.backward:
            return 3 * self.head_dim + 2 * self.head_dim_v
        return self.head_dim + self.head_dim_v

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return per_request(self.q_lens, self.batch)

    @property
    def key_lengths(self) -> tuple[int, ...]:
        """Return each request's number of keys, without the prefix."""
        return per_request(self.kv_lens, self.batch)

    @property
    def tokens(self) -> tuple[int, int]:
        """The look-back and look-ahead that the vendor's host passes to the kernel."""
        if self.sparse_mode not in (SparseMode.DEFAULT_MASK, SparseMode.ALL_MASK, SparseMode.BAND):
            return UNLIMITED_TOKENS, 0
        return (
            UNLIMITED_TOKENS if self.pre_token is None else self.pre_token,
            UNLIMITED_TOKENS if self.next_token is None else self.next_token,
        )

    def identity(self) -> dict[str, Any]:
        """Keep the operator only in TND, the one layout in which it can change the template."""
        fields = super().identity()
        if not (self.operator and self.layout == "TND"):
            del fields["operator"]
        return fields

    def summary(self) -> str:
        name = "MLA" if self.is_latent else "Attention"
        return (
            f"{name}{'Grad' if self.backward else ''} {self.dtype} "
            f"{self.q_heads}/{self.kv_heads}x{self.head_dim} "
            f"b{self.batch} q{_span(self.q_lens)} kv{_span(self.kv_lens)}"
        )

    def size_meanings(self) -> dict[str, str]:
        return {
            "requests": "batch",
            "total_queries": "the sum of q_lens",
            "longest_query": "the largest of q_lens",
            "total_keys": "the sum of kv_lens",
            "longest_keys": "the largest of kv_lens",
            "prefill_keys": f"the sum of kv_lens over requests of over {DECODE_TOKENS} queries",
        }

    def sizes(self) -> tuple[float, ...]:
        """Requests; total and longest queries and keys; and how much of the work is prefill."""
        q_lens, keys, prefill_keys = self.q_lens, self.key_lengths, 0
        if isinstance(q_lens, int):
            queries, longest = q_lens * self.batch, q_lens
        else:
            queries, longest = sum(q_lens), max(q_lens)
        if longest > DECODE_TOKENS:
            pairs = zip(self.query_lengths, keys, strict=True)
            prefill_keys = sum(k for q, k in pairs if q > DECODE_TOKENS)
        figures = (self.batch, queries, longest, sum(keys), max(keys), prefill_keys)
        return tuple([float(figure or 1) for figure in figures])


def _span(lengths: int | tuple[int, ...]) -> str:
    return str(lengths) if isinstance(lengths, int) else f"{min(lengths)}-{max(lengths)}"


def _normal_tokens(op: AttentionOp) -> dict[str, int | None]:
    tokens: dict[str, int | None] = {}
    if op.pre_token is None and op.next_token is None:
        return tokens
    mode = SparseMode(op.sparse_mode)
    for name, given in (("pre_token", op.pre_token), ("next_token", op.next_token)):
        if given is None or given >= UNLIMITED_TOKENS:
            tokens[name] = None
        elif mode in (SparseMode.DEFAULT_MASK, SparseMode.BAND):
            tokens[name] = max(given, -UNLIMITED_TOKENS)
        elif (name, given) == ("next_token", 0) and mode is not SparseMode.ALL_MASK:
            tokens[name] = None  # what a causal mode means anyway
        else:
            fix = "remove it, or use sparse_mode 4 (band) for a sliding window"
            raise InputError(f"sparse_mode {mode.value} takes no {name}", fix, name)
    return tokens


def _check_heads(op: AttentionOp) -> None:
    if op.dtype not in ("fp16", "bf16"):
        raise InputError(f"attention in {op.dtype} is not modelled", "use fp16 or bf16", "dtype")
    if op.q_heads % op.kv_heads:
        problem = f"{op.q_heads} query heads cannot share {op.kv_heads} KV heads evenly"
        raise InputError(problem, "make q_heads a multiple of kv_heads", "kv_heads")
    if op.is_latent and op.head_dim_v != LATENT_DIM:
        raise InputError("head_dim 576 is MLA", f"give head_dim_v {LATENT_DIM}", "head_dim_v")
    if not op.is_latent and max(op.head_dim, op.head_dim_v) > MAX_HEAD_DIM:
        fix = f"keep head sizes within {MAX_HEAD_DIM}, or use 576 with head_dim_v 512 for MLA"
        raise InputError("the head is too wide for the kernel", fix, "head_dim")
    for name in ("page_size", "prefix"):
        if op.training and getattr(op, name):
            fix = "remove it; `training`, `backward` and layout SBH all mean a training kernel"
            raise InputError(f"the training kernels take no {name}", fix, name)


def _check_sizes(op: AttentionOp) -> None:
    width = max(op.head_dim, op.head_dim_v)
    for name, lengths, heads in (
        ("q_lens", op.query_lengths, op.q_heads),
        ("kv_lens", op.key_lengths, op.kv_heads),
    ):
        if sum(lengths) * heads * width > MAX_ELEMENTS:
            problem = f"these lengths make a tensor of more than {MAX_ELEMENTS} elements"
            raise InputError(problem, "give one length a request, not cumulative ones", name)
