"""The one rule for whether an order of requests reaches a server of vllm-ascend, and why not."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.attention.order.dealing import Dealer
from tilefwk.kinds.attention.order.order_requests import dealer_for


class Release(NamedTuple):
    has_older_runner: bool = True  # as its default; it keeps its batch from step to step
    masks_decodes: bool = True  # else a step of single tokens has mask mode 0, and another path
    # Under async scheduling, the older runner moves a hybrid's accepted drafts twice in a swap.
    misplaces_states: bool = False


RELEASES = {
    "0.23": Release(),
    "0.24": Release(misplaces_states=True),
    "0.25": Release(misplaces_states=True),
    "0.26": Release(misplaces_states=True),
    "0.27": Release(misplaces_states=True),
    "0.28": Release(),
    "0.29": Release(),
    "0.30": Release(),
    "0.35": Release(has_older_runner=False, masks_decodes=False),
}


@dataclass(frozen=True)
class ServedAttention:
    """The attention calls of one rank of a server. The defaults are those of a plain one."""

    chip: str | Chip
    release: str  # of vllm-ascend, as in 0.23
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: str = "bf16"
    windows: tuple[int | None, ...] = (None,)  # of its attention layers; None for a full one
    is_latent: bool = False
    is_hybrid: bool = False
    has_sinks: bool = False
    has_other_kernel: bool = False  # sparse attention, or another backend
    generates: bool = True  # with a decoder alone, and no pooling
    kv_cache_dtype: str = "auto"
    context_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1  # ranks that take their steps together, as only those of experts do
    draft_tokens: int = 0
    async_scheduling: bool = True
    asks_for_newer_runner: bool = False  # VLLM_USE_V2_MODEL_RUNNER
    is_batch_invariant: bool = False  # VLLM_BATCH_INVARIANT
    graph_mode: str = "NONE"
    capture_sizes: tuple[int, ...] = ()  # ascending
    additional_config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_older_runner(self) -> bool:
        return RELEASES[self.release].has_older_runner and not self.asks_for_newer_runner

    def dealer(self, *, has_prefill: bool) -> Dealer | None:
        """Gives the dealing of a step's call, or None if it goes to another kernel."""
        mask: dict[str, int | str] = {}
        if window := self.windows[0]:
            mask = {"sparse_mode": "band", "pre_token": window, "next_token": 0}
        elif not (has_prefill or self._masks_decodes):
            mask = {"sparse_mode": 0}
        heads = {"q_heads": self.q_heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return dealer_for(self.chip, self.dtype, **heads, **mask)

    def padded_decodes(self, decodes: int) -> int | None:
        """Counts the requests in the call of a decode step, or gives None for another kernel.

        Empty requests fill a full graph, and count towards the kernel's path.
        """
        q_len, sizes = 1 + self.draft_tokens, self.capture_sizes
        if "FULL" in self.graph_mode and (at := bisect_left(sizes, decodes * q_len)) < len(sizes):
            decodes = sizes[at] // q_len
        is_paged = self.graph_mode == "FULL_DECODE_ONLY" and q_len == 1 and not self.windows[0]
        paged_sizes = self.additional_config.get("pa_shape_list") if is_paged else None
        return None if decodes in (paged_sizes or ()) else decodes

    def why_unordered(self) -> str:
        """Says why no order reaches this server, as a clause. It is empty if one does."""
        if self.release not in RELEASES:
            return f"the plugin knows vllm-ascend 0.23 to 0.30 and 0.35, and not {self.release}"
        is_drafting_ahead = self.draft_tokens > 0 and self.async_scheduling
        misplaces_states = RELEASES[self.release].misplaces_states and self.has_older_runner
        obstacles = {
            "MLA": self.is_latent,
            "no attention layer": not self.windows,
            "an encoder or pooling": not self.generates,
            "a quantised KV cache": self.kv_cache_dtype not in ("auto", "bfloat16", "float16"),
            "another attention kernel": self.has_other_kernel or self._enables("hamming_sparse"),
            "attention sinks": self.has_sinks,
            "windows that differ by layer": len(set(self.windows)) > 1,
            "context parallelism": self.context_parallel > 1,
            "VLLM_BATCH_INVARIANT, which replaces the kernel": self.is_batch_invariant,
            "xlite, which replaces the runner": self._enables("xlite_graph_config"),
            f"linear layers, drafts and async scheduling, which {self.release} cannot reorder": (
                self.is_hybrid and is_drafting_ahead and misplaces_states
            ),
            # A masked call's seats do not depend on its padding, but a packed call's do.
            "data parallelism and full graphs, where another rank's batch decides the padding": (
                self.data_parallel > 1 and "FULL" in self.graph_mode and not self._masks_decodes
            ),
        }
        if obstacle := next((name for name, holds in obstacles.items() if holds), None):
            return f"the model runs with {obstacle}"
        try:
            if self.dealer(has_prefill=False):
                return ""
        except InputError as error:
            return error.problem
        chip = self.chip if isinstance(self.chip, str) else self.chip.name
        heads = f"{self.dtype} heads of {self.head_dim}"
        return f"the kernel for {heads} on {chip} does not deal its work by position"

    @property
    def _masks_decodes(self) -> bool:
        return RELEASES[self.release].masks_decodes or self.draft_tokens > 0 or any(self.windows)

    def _enables(self, feature: str) -> bool:
        section = self.additional_config.get(feature)
        return isinstance(section, Mapping) and bool(section.get("enabled"))
