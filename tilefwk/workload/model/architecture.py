"""The figures of a decoder model, layer by layer."""

from dataclasses import dataclass
from typing import Literal

from tilefwk.workload.model.families import PLAIN, ModelFamily


@dataclass(frozen=True)
class Sparse:
    """Each query attends to the keys that an indexer chooses."""

    heads: int  # of the indexer; 0: this layer uses the choice of an earlier one
    head_dim: int
    keys: int  # that it chooses
    block: int = 0  # each KV head chooses whole blocks of so many keys; 0: single keys


@dataclass(frozen=True)
class GroupedQuery:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rotary_dim: int  # 0: the layer has no rotary embedding
    qkv_bias: bool
    qk_norm: bool
    gate: Literal["", "value", "head"]  # a gate on the output has one number for each of these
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
    has_rotary: bool
    is_gated: bool
    sparse: Sparse | None


@dataclass(frozen=True)
class Compressed:
    """DeepSeek-V4's attention: one head that is key and value, over a window and pooled entries."""

    q_rank: int
    head_dim: int
    rope_dim: int
    output_groups: int
    output_rank: int
    window: int
    ratio: int  # the tokens in a pooled entry; 0: the layer has none
    sparse: Sparse | None  # None: it attends to all pooled entries


@dataclass(frozen=True)
class Linear:
    """Linear attention, which keeps a state for each request in place of a KV cache."""

    form: Literal["delta", "kimi", "lightning", "mamba"]
    key_heads: int  # Mamba's groups
    value_heads: int
    key_dim: int  # Mamba's state size
    value_dim: int
    convolution: int  # its taps; 0: none
    state_value_bytes: int = 4
    has_narrow_gate: bool = False  # the output's gate is projected through `key_dim` columns


@dataclass(frozen=True)
class Unknown:
    name: str  # as `layer_types` has it


Attention = GroupedQuery | Latent | Compressed | Linear | Unknown


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate: int
    shared_intermediate: int  # of all shared experts together; 0: none
    latent: int  # the narrower width at which the routed experts work; 0: the model's own
    has_fp32_router: bool


@dataclass(frozen=True)
class Layer:
    attention: Attention | None  # None in a model whose layers are single blocks
    intermediate: int  # of the dense MLP; 0: none
    experts: Experts | None


@dataclass(frozen=True)
class Architecture:
    family: ModelFamily
    dtype: str
    hidden: int
    heads: int
    layers: tuple[Layer, ...]
    activation: str  # a vector op. Only those that end in Glu have a gate
    mlp_bias: bool
    streams: int  # of the residual, which hyper-connections mix; 0: the usual single one
    vocabulary: int  # 0: not stated
    longest_context: int  # 0: not stated
    is_tied: bool  # the embedding and `lm_head` share their weights
    layer_input: int  # the width of an embedding that each layer has for itself; 0: none
    layer_vocabulary: int
    draft_layers: int  # for multi-token prediction, which a server runs only if asked to
    draft: Layer  # one of those; for a model without any, a dense layer such as EAGLE's
    other_parts: tuple[str, ...]
    why_unread: str = ""  # if set, no figure here is the model's

    @classmethod
    def unread(cls, reason: str) -> "Architecture":
        """Return a stand-in without layers, for which a server's settings can still be resolved."""
        return cls(
            family=PLAIN,
            dtype="bf16",
            hidden=1,
            heads=0,
            layers=(),
            activation="SwiGlu",
            mlp_bias=False,
            streams=0,
            vocabulary=0,
            longest_context=0,
            is_tied=True,
            layer_input=0,
            layer_vocabulary=0,
            draft_layers=0,
            draft=Layer(None, 0, None),
            other_parts=(),
            why_unread=reason,
        )

    @property
    def experts(self) -> Experts | None:
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @property
    def kv_heads(self) -> int:
        """Return those of the first layer that has its own; latent attention has one."""
        shapes = (layer.attention for layer in self.layers)
        return next((each.kv_heads for each in shapes if isinstance(each, GroupedQuery)), 1)

    @property
    def is_hybrid(self) -> bool:
        """Return whether some layers keep a state."""
        return any(isinstance(layer.attention, Linear) for layer in self.layers)

    @property
    def is_latent(self) -> bool:
        return any(isinstance(layer.attention, Latent | Compressed) for layer in self.layers)
