"""One forward pass on one chip, as it is put together: its ops, its memory, and what it skips."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.errors import InputError
from tilefwk.workload.model.architecture import Architecture
from tilefwk.workload.model.quantisation import Scheme
from tilefwk.workload.model.serving_shape import ServingShape

Fields = dict[str, Any]

PAGE_SIZE = 128  # vLLM Ascend's block size
VALUE_BYTES = 2  # of all that is not quantised


def share(total: int, chips: int, what: str, parallelism: str = "tensor") -> int:
    if total % chips:
        problem = f"{chips} chips cannot share {total} {what} evenly"
        raise InputError(problem, f"change the {parallelism}-parallel size")
    return total // chips


@dataclass
class Step:
    model: Architecture
    serving: ServingShape
    name: str
    batch: int
    q_len: int
    context: int

    # Of the layers that are being added: how many they are, and their schemes by op.
    layers: int = 1
    schemes: Mapping[str, Scheme] = field(default_factory=dict)

    ops: dict[str, Fields] = field(default_factory=dict)  # as the fields of a workload file
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason
    notes: list[str] = field(default_factory=list)  # where the ops differ from the config
    weights_bytes: int = 0
    kv_bytes: int = 0

    @property
    def tokens(self) -> int:
        return self.batch * self.q_len

    @property
    def chips(self) -> int:
        return self.serving.tensor_parallel

    @property
    def heads(self) -> int:
        return share(self.model.heads, self.chips, "query heads")

    def add(self, kind: str, name: str, times: int = 1, **own: Any) -> None:
        fields = {"kind": kind, "name": f"{self.name} {name}", "dtype": self.model.dtype, **own}
        self.ops.setdefault(repr(fields), fields | {"count": 0})["count"] += times * self.layers

    def vector(self, name: str, op: str, *inputs: list[int], **more: Any) -> None:
        self.add("vector", name, op=op, inputs=list(inputs), **more)

    def norm(self, name: str, *shape: int, op: str = "RmsNorm", **more: Any) -> None:
        self.vector(name, op, [self.tokens, *shape], [shape[-1]], **more)

    def rotary(self, name: str, heads: int, dim: int) -> None:
        shape, angles = [1, self.tokens, heads, dim], [1, self.tokens, 1, dim]
        self.vector(f"{name}_rotary", "RotaryPositionEmbedding", shape, angles, angles)

    def matmul(
        self, name: str, m: int, n: int, k: int, *, bits: float = 8 * VALUE_BYTES, **more: Any
    ) -> None:
        """By weights of so many bits each."""
        matrices = len(more.get("group_tokens", ())) or more.get("batch", 1)
        self.weights_bytes += self.layers * round(matrices * n * k * bits / 8)
        self.add("matmul", name, **{"m": m, "n": n, "k": k, "trans_b": True, **more})

    def linear(
        self, name: str, m: int, n: int, k: int, *, is_quantised: bool = False, **more: Any
    ) -> None:
        """A matmul by weights that may be quantised. `is_quantised` says that its input is."""
        scheme, dtype = self.schemes[name], self.model.dtype
        if scheme.note:
            self.notes.append(scheme.note)
            more["assumed"] = [*more.get("assumed", ()), scheme.note]
        if scheme.activations and not is_quantised:
            self.vector(f"{name} quant", "DynamicQuant", [m, k], out_dtype=scheme.activations)
        if scheme.weights:
            more |= {"dtype": [scheme.activations or dtype, scheme.weights], "out_dtype": dtype}
            more |= {"bits": dtype_bits(scheme.weights) + scheme.scale_bits}
        if scheme.activations == "int8":
            more |= {"weight_format": "FRACTAL_NZ", "trans_b": False}
        self.matmul(name, m, n, k, **more)

    def cache(self, name: str, width: int, reach: int = 0) -> None:
        """Writes `width` values for each token. Pages beyond a query's `reach` are given back."""
        kept = min(self.context, reach + self.q_len - 1) if reach else self.context
        slots = self.batch * ceil_div(kept, PAGE_SIZE) * PAGE_SIZE
        self.kv_bytes += self.layers * slots * width * VALUE_BYTES
        self.vector(name, "CacheWrite", [self.tokens * width])

    def skip(self, op: str, reason: str, times: int = 1) -> None:
        self.skipped[op, reason] += times * self.layers
