"""The function hash: a digest of a canonical text that holds all that changes the answer."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any

from tilefwk.base.caching import cached_property

MEASURED = "measured"
SIMULATED = "simulated"
UNTIMED = "untimed"  # a plan that has neither a cost model nor a measurement; never in a key

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
_hasher = partial(blake2b, digest_size=8)


def digest(text: str) -> str:
    """64 bits, like the vendor's hash, as 16 hex digits: half the values overflow a SQL integer."""
    return _hasher(text.encode("utf-8", "surrogatepass")).hexdigest()


def digests(head: str, middles: Iterable[bytes], tail: str) -> Iterator[str]:
    """Yield the digest of each text that these make up. Their common head is hashed once."""
    begun, ending = (
        _hasher(head.encode(errors="surrogatepass")),
        tail.encode(errors="surrogatepass"),
    )
    for middle in middles:
        whole = begun.copy()
        whole.update(middle + ending)
        yield whole.hexdigest()


def timing_of(time_source: str) -> str:
    """`simulated` or `measured`."""
    return time_source.partition(":")[0]


@dataclass(unsafe_hash=True)  # never changed; a frozen one takes four times as long to build
class FunctionKey:
    """The canonical text is stored too, so a collision is a miss and a miss can be explained."""

    problem: str  # canonical JSON of the chip, the op and the settings that bind it
    time_source: str  # `simulated:` and the model's fingerprint, or `measured:` and the toolchain
    family_hash: str = field(compare=False)  # shared by the ops that may lend each other a tiling
    measured_problem: str = field(default="", compare=False)  # where that differs; never stored

    @property
    def canonical(self) -> str:
        return f"{self.problem}\n{self.time_source}"

    @cached_property
    def hash(self) -> str:
        return digest(self.canonical)

    @property
    def problem_hash(self) -> str:
        """The same under every cost model, calibration and toolchain."""
        return digest(self.problem)

    @property
    def timing(self) -> str:
        return timing_of(self.time_source)

    def fields(self) -> Mapping[str, Any]:
        """Return `chip`, `op` and `settings`, decoded. Callers share them, so change nothing."""
        return _decoded(self.problem)


_decoded: Callable[[str], Mapping[str, Any]] = lru_cache(8)(json.loads)  # a check asks many times
