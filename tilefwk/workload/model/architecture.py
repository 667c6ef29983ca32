"""The figures of a decoder model, layer by layer."""

from dataclasses import dataclass

from tilefwk.workload.model.families import Family


@dataclass(frozen=True)
class Sparse:
    """Each query attends to the keys that an indexer chooses."""

    heads: int  # of the indexer; 0: this layer uses the choice of an earlier one
    head_dim: int


@dataclass(frozen=True)
class GroupedQuery:
    kv_heads: int
    head_dim: int
    rotary_dim: int  # 0: the layer has no rotary embedding
    qkv_bias: bool
    qk_norm: bool
    gated: bool  # the query projection also gives a gate for the output
    projected: int  # 2: keys and values; 1: keys that serve as values; 0: an earlier layer's cache
    window: int  # 0: none
    chunk: int  # a query sees only the keys of its own chunk of so many tokens; 0: none
    sparse: Sparse | None


@dataclass(frozen=True)
class Latent:
    """DeepSeek's MLA."""

    q_rank: int  # 0: queries are projected in one step
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    sparse: Sparse | None


@dataclass(frozen=True)
class Linear:
    """Linear attention, which keeps a state for each request in place of a KV cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int  # the taps ahead of a gated delta rule; 0: MiniMax's lightning attention


@dataclass(frozen=True)
class Unknown:
    name: str  # as `layer_types` has it


Attention = GroupedQuery | Latent | Linear | Unknown


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate: int
    shared_intermediate: int  # of all shared experts together; 0: none


@dataclass(frozen=True)
class Layer:
    attention: Attention
    intermediate: int  # of the dense MLP; 0: none
    experts: Experts | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    dtype: str
    hidden: int
    heads: int
    layers: tuple[Layer, ...]
    mlp_bias: bool
    vocabulary: int  # 0: not stated
    is_tied: bool  # the embedding and `lm_head` share their weights
    layer_input: int  # the width of an embedding that each layer has for itself; 0: none
    layer_vocabulary: int
    draft_layers: int  # for multi-token prediction, which a server runs only if asked to
    other_parts: tuple[str, ...]

    @property
    def experts(self) -> Experts | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)
