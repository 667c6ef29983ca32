"""Whether a model fits a chip's device memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Memory:
    """For one chip and the largest step. Activations and a server's workspace come on top."""

    weights_bytes: int
    kv_bytes: int
    capacity_bytes: int
    bytes_by_parallel_size: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Weights and KV cache together under options such as `--tp 8`, the fewest chips first."""

    @property
    def fits(self) -> bool:
        return self.weights_bytes + self.kv_bytes <= self.capacity_bytes

    @property
    def text(self) -> str:
        return (
            f"{_gigabytes(self.weights_bytes)} of weights and {_gigabytes(self.kv_bytes)} of KV "
            f"cache, on a chip that has {_gigabytes(self.capacity_bytes)}"
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.fits:
            return ()
        fixes = (
            f"The least parallel size that fits is `{options}`, with {_gigabytes(size)} a chip: "
            "give that to `tilefwk import`"
            for options, size in self.bytes_by_parallel_size.items()
            if size <= self.capacity_bytes
        )
        none = "No parallel size is enough: quantise it, or lower the batch size or context length"
        return (f"The model does not fit: {self.text}. {next(fixes, none)}.",)

    def to_json(self) -> dict[str, int | bool]:
        names = ("weights_bytes", "kv_bytes", "capacity_bytes", "fits")
        return {name: getattr(self, name) for name in names}


def _gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB"
