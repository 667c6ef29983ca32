"""How a model is deployed and which requests it runs, of which its config says nothing."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import compress

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH, MAX_SEQUENCE_TOKENS

MAX_CHIPS = 4096
_MAX_DRAFT_TOKENS = 64
_MAX_CHOICES = 64  # of batch sizes, and of context lengths


@dataclass(frozen=True)
class Deployment:
    tensor_parallel: int = 1
    expert_parallel: int = 1  # the ranks that share the experts; 1: each has a slice of them all
    w8a8: bool = False  # int8 weights, and activations quantised for each token
    _: KW_ONLY
    data_parallel: int = 1  # ranks with batches of their own, which are taken to be alike
    draft_tokens: int = 0
    draft_layer: bool = True  # False where the host drafts, as by n-grams
    fused_moe: bool = False  # vLLM Ascend's `enable_fused_mc2`
    dispatch_tokens: int = 512  # the largest step for which dispatch and combine have buffers

    def __post_init__(self) -> None:
        _require_within("tensor-parallel size", [self.tensor_parallel], MAX_CHIPS)
        _require_within("expert-parallel size", [self.expert_parallel], MAX_CHIPS)
        _require_within("data-parallel size", [self.data_parallel], MAX_CHIPS)
        _require_within("number of draft tokens", [self.draft_tokens], _MAX_DRAFT_TOKENS, 0)
        if self.chips % self.tensor_parallel or self.chips % self.expert_parallel:
            problem = "the tensor-parallel and expert-parallel sizes do not share the same chips"
            raise InputError(problem, "make one a multiple of the other")

    @property
    def chips(self) -> int:
        """Return the ranks that run a layer of experts together."""
        return max(self.tensor_parallel * self.data_parallel, self.expert_parallel)


@dataclass(frozen=True)
class ServingShape(Deployment):
    batch_sizes: tuple[int, ...] = (1, 32)  # of decode steps
    context_lengths: tuple[int, ...] = (4096,)

    def __post_init__(self) -> None:
        _require_within("batch size", self.batch_sizes, MAX_BATCH)
        _require_within("context length", self.context_lengths, MAX_SEQUENCE_TOKENS)
        super().__post_init__()


@dataclass(frozen=True)
class Batch:
    """The requests of one step, in the order in which they are served."""

    q_lens: tuple[int, ...]  # a decode has 1, and one more for each draft token
    kv_lens: tuple[int, ...]  # with the step's own tokens
    padded_tokens: int = 0  # the size of the graph that runs it; 0: none

    @property
    def tokens(self) -> int:
        return max(sum(self.q_lens), self.padded_tokens)

    @property
    def effective_kv_len(self) -> int:
        """Return the length at which equal requests would pair as many queries and keys."""
        tokens, lengths = sum(self.q_lens), zip(self.q_lens, self.kv_lens, strict=True)
        pairs = sum(q_len * (kv_len - (q_len - 1) / 2) for q_len, kv_len in lengths)
        return max(round(pairs / tokens + (tokens / len(self.q_lens) - 1) / 2), 1)

    def parts(self, longest_decode: int) -> tuple["Batch | None", "Batch | None"]:
        """Return the decodes and the prefills, for layers that run a kernel for each."""
        if max(self.q_lens) <= longest_decode:
            return self, None
        is_decode = [q_len <= longest_decode for q_len in self.q_lens]
        return self._only(is_decode), self._only([not each for each in is_decode])

    def _only(self, kept: list[bool]) -> "Batch | None":
        q_lens, kv_lens = (tuple(compress(each, kept)) for each in (self.q_lens, self.kv_lens))
        return Batch(q_lens, kv_lens) if q_lens else None


def _require_within(name: str, values: Sequence[int], largest: int, least: int = 1) -> None:
    if not 1 <= len(values) <= _MAX_CHOICES:
        raise InputError(f"there are {len(values)} {name}s", f"give 1 to {_MAX_CHOICES}")
    for value in values:
        if type(value) is not int or not least <= value <= largest:
            fix = f"give a whole number from {least} to {largest}"
            raise InputError(f"the {name} cannot be {value!r}", fix)
