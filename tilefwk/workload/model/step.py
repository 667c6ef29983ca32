"""One forward pass on one chip, as it is put together: its ops, its memory, and what it skips."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilefwk.base.arithmetic import round_up
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.workload.model.architecture import Architecture
from tilefwk.workload.model.quantisation import Scheme
from tilefwk.workload.model.serving_shape import Batch, Deployment

PAGE_SIZE = 128  # vLLM Ascend's block size
VALUE_BYTES = 2  # of all that is not quantised
_A2_NODE_CHIPS = 8


def share(total: int, chips: int, what: str, parallelism: str = "tensor") -> int:
    if total % chips:
        problem = f"{chips} chips cannot share {total} {what} evenly"
        raise InputError(problem, f"change the {parallelism}-parallel size")
    return total // chips


class Cache(NamedTuple):
    """What one layer keeps for each request."""

    token_bytes: float = 0
    reach: int = 0  # pages beyond so many tokens before a query are given back; 0: none are
    state_bytes: int = 0
    pooled: int = 0  # it keeps only the tokens that fill no whole group of so many

    def request_bytes(self, tokens: int, q_len: int) -> int:
        kept = min(tokens, self.reach + q_len - 1) if self.reach else tokens
        slots = tokens % self.pooled if self.pooled else round_up(kept, PAGE_SIZE)
        return round(slots * self.token_bytes) + self.state_bytes


@dataclass
class Step:
    model: Architecture
    serving: Deployment
    chip: Chip
    batch: Batch

    # Of the layers that are being added. A draft layer runs more often than it is held.
    runs: int = 1
    held: int = 1
    prefix: str = ""
    schemes: Mapping[str, Scheme] = field(default_factory=dict)

    ops: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and fields, as JSON
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason
    caches: Counter[Cache] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)  # where the ops differ from the config
    weights_bytes: int = 0

    @property
    def tokens(self) -> int:
        return self.batch.tokens

    @property
    def chips(self) -> int:
        return self.serving.tensor_parallel

    @property
    def heads(self) -> int:
        return share(self.model.heads, self.chips, "query heads")

    @property
    def longest_decode(self) -> int:
        return 1 + self.serving.draft_tokens

    def add(self, kind: str, name: str, times: int = 1, **own: Any) -> None:
        fields = json.dumps({"kind": kind, "dtype": self.model.dtype, **own})
        self.ops[self.prefix + name, fields] += times * self.runs

    def fixed(self, name: str, op: str, guess: str = "", **own: Any) -> None:
        """Add an op without a tiling. `guess` says why its form is only borrowed."""
        assumed = [f"the time of {name.split(' kv')[0]} is a guess: {guess}"] * bool(guess)
        self.add("fixed", name, op=op, assumed=assumed, **own)

    def collective(self, name: str, op: str, values: int, ranks: int = 0) -> None:
        """Add an exchange of 16-bit values among the tensor-parallel ranks, or among `ranks`."""
        if ranks > 1 and self.chip.family == "A2" and self.serving.chips > _A2_NODE_CHIPS:
            self.skip(name, "no timing of it is published for the A2 across nodes")
        elif (ranks := ranks or self.chips) > 1:
            self.fixed(name, op, ranks=ranks, buffer_bytes=values * VALUE_BYTES)

    def all_reduce(self) -> None:
        self.collective("all-reduce", "AllReduce", self.tokens * self.model.hidden)

    def vector(self, name: str, op: str, *inputs: list[int], **more: Any) -> None:
        self.add("vector", name, op=op, inputs=inputs, **more)

    def norm(self, name: str, *shape: int, op: str = "RmsNorm", **more: Any) -> None:
        self.vector(name, op, [self.tokens, *shape], [shape[-1]], **more)

    def rotary(self, name: str, heads: int, dim: int) -> None:
        shape, angles = [1, self.tokens, heads, dim], [1, self.tokens, 1, dim]
        self.vector(f"{name}_rotary", "RotaryPositionEmbedding", shape, angles, angles)

    def gate(self, width: int, gate_width: int = 0) -> None:
        """Multiply `width` columns by the sigmoid of as many, or of one for each head."""
        groups = gate_width or width
        gate = [self.tokens, groups, 1] if gate_width else [self.tokens, width]
        output = [self.tokens, groups, width // groups] if gate_width else gate
        self.vector("output gate", "Sigmoid", gate)
        self.vector("gated output", "Mul", output, gate)

    def hold(self, values: int, bits: float = 8 * VALUE_BYTES) -> None:
        self.weights_bytes += self.held * round(values * bits / 8)

    def matmul(
        self, name: str, m: int, n: int, k: int, *, bits: float = 8 * VALUE_BYTES, **more: Any
    ) -> None:
        """Multiply by weights of so many bits each."""
        self.hold((len(more.get("group_tokens", ())) or more.get("batch", 1)) * n * k, bits)
        self.add("matmul", name, **{"m": m, "n": n, "k": k, "trans_b": True, **more})

    def linear(
        self, name: str, m: int, n: int, k: int, *, is_quantised: bool = False, **more: Any
    ) -> None:
        """Multiply by weights that may be quantised. `is_quantised` says that the input is."""
        scheme, dtype = self.schemes[name], self.model.dtype
        if scheme.note:
            self.notes[scheme.note] = None
            more["assumed"] = [*more.get("assumed", ()), scheme.note]
        if scheme.activations and not is_quantised:
            self.vector(f"{name} quant", "DynamicQuant", [m, k], out_dtype=scheme.activations)
        if scheme.weights:
            more |= {"dtype": [scheme.activations or dtype, scheme.weights], "out_dtype": dtype}
            more |= {"bits": dtype_bits(scheme.weights) + scheme.scale_bits}
        if scheme.activations == "int8":
            more |= {"weight_format": "FRACTAL_NZ", "trans_b": False}
        self.matmul(name, m, n, k, **more)

    def cache(self, name: str, width: int, reach: int = 0, ratio: int = 1) -> None:
        """Write and keep `width` 16-bit values for every `ratio` tokens."""
        self.keep(Cache(width * VALUE_BYTES / ratio, reach))
        self.vector(name, "CacheWrite", [max(self.tokens // ratio, 1) * width])

    def keep(self, cache: Cache) -> None:
        self.caches[cache] += self.held

    def skip(self, op: str, reason: str, times: int = 1) -> None:
        self.skipped[op, reason] += times * self.runs
