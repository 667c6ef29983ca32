"""A tuned result, and the checksummed container in which it is stored and moved."""

import json
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.key import MEASURED, SIMULATED, FunctionKey, canonical_json

CONTAINER_VERSION = 2
_MAGIC = b"TFWK"
_PREFIX = struct.Struct("<4sI5I")  # magic, version; lengths of the manifest and the four blobs
_CHECKSUM_BYTES = 16
_LARGEST_AMOUNT = 1e100  # so that no sum of times overflows
_NUMBER = (int, float)
_HASH = re.compile("[0-9a-f]{16}")
_KEY = ("problem", "time_source", "family_hash")
# What the manifest holds beside the key, by JSON type.
_MANIFEST = {
    "name": str,
    "config": dict,
    "sizes": list,
    "tiling": dict,
    "is_default": bool,
    "time_us": float,
    "default_us": float,
    "bound_us": float,
    "baseline_key": str,
    "gain_range": list,
}
_OPTIONAL = {  # unless empty
    "stand_in": dict,
    "note": str,
    "is_unchecked": bool,
    "operator": str,
    "outline": list,
    "outline_of": str,
    "references_us": dict,
}


@dataclass(frozen=True)
class Entry:
    key: FunctionKey
    value: CacheValue
    name: str
    config: dict[str, Any]  # the AutoFuse settings that were not at their defaults
    sizes: list[float]  # see Op.sizes
    tiling: dict[str, int | str]
    is_default: bool
    time_us: float
    default_us: float
    bound_us: float
    baseline_key: str  # of the settings under which `default_us` holds
    gain_range: list[float] = field(default_factory=list)  # least and most; empty if measured
    stand_in: dict[str, int | str] = field(default_factory=dict)
    """The tiling that `default_us` was measured at, where the default one failed to run."""
    note: str = ""  # what a reader must know of how it was measured
    is_unchecked: bool = False  # it won on a device, and nothing judged its output
    operator: str = ""  # as the op gave it, which its key may simplify or leave out
    outline: list[Any] = field(default_factory=list)
    """The simulation's `Outline`. Without one, as before format 3, a report simulates the bytes."""
    references_us: dict[str, float] = field(default_factory=dict)  # stored with the outline
    outline_of: str = ""  # the `simulation_digest` of what was simulated

    def __post_init__(self) -> None:
        times_us = self.time_us, self.default_us, self.bound_us, *self.references_us.values()
        if not _are_amounts((*times_us, *self.sizes)):
            raise DamagedEntryError("a time or a size is negative or not finite")
        if list(map(type, self.outline)) not in ([], [str, str, int]):
            raise DamagedEntryError("the outline of its simulation cannot be read")
        gains = self.gain_range
        if len(gains) not in (0, 2) or not (_are_amounts(gains) and all(gains)):
            raise DamagedEntryError("the range of the gain is not two positive numbers")

    @property
    def kind(self) -> str:
        return str(self.key.fields()["op"]["kind"])

    @property
    def recommends(self) -> bool:
        """Whether it speaks for its tiling. A simulated default only says that none was faster."""
        return bool(self.tiling) and not (self.is_default and self.key.timing == SIMULATED)

    @property
    def has_outline(self) -> bool:
        """Whether it holds all that reports show of the simulation of these very blobs."""
        return bool(self.outline) and self.outline_of == simulation_digest(self.value, self.time_us)

    def to_bytes(self) -> bytes:
        manifest = {"key": {name: getattr(self.key, name) for name in _KEY}} | {
            name: json_type(getattr(self, name)) for name, json_type in _MANIFEST.items()
        }
        manifest |= {name: getattr(self, name) for name in _OPTIONAL if getattr(self, name)}
        value = self.value
        parts = (
            canonical_json(manifest).encode(),
            value.header,
            value.topo,
            value.bins,
            value.ready,
        )
        body = _PREFIX.pack(_MAGIC, CONTAINER_VERSION, *map(len, parts)) + b"".join(parts)
        return body + _checksum(body)

    @classmethod
    def from_bytes(cls, data: object) -> "Entry":
        if not isinstance(data, bytes) or len(data) < _PREFIX.size + _CHECKSUM_BYTES:
            raise DamagedEntryError("the stored bytes are cut short")
        body = data[:-_CHECKSUM_BYTES]
        if _checksum(body) != data[-_CHECKSUM_BYTES:]:
            raise DamagedEntryError("the stored bytes fail their checksum")
        magic, version, *lengths = _PREFIX.unpack_from(body)
        if (magic, version) != (_MAGIC, CONTAINER_VERSION):
            age = "an older" if version < CONTAINER_VERSION else "a newer"
            raise DamagedEntryError(f"container version {version} is of {age} tilefwk")
        offsets = list(accumulate(lengths, initial=_PREFIX.size))
        if offsets[-1] != len(body):
            raise DamagedEntryError("the container does not match its own lengths")
        manifest, *blobs = (body[start:end] for start, end in pairwise(offsets))
        key, fields = _read_manifest(manifest)
        return cls(key, CacheValue(*blobs), **fields)


def simulation_digest(value: CacheValue, time_us: float) -> str:
    """Tie a simulated time to its programs, so that neither can be replaced alone."""
    return blake2b(value.bins + struct.pack("<d", time_us), digest_size=8).hexdigest()


def _checksum(body: bytes) -> bytes:
    return blake2b(body, digest_size=_CHECKSUM_BYTES).digest()


def _are_amounts(values: Iterable[object]) -> bool:
    return all(isinstance(each, _NUMBER) and 0 <= each <= _LARGEST_AMOUNT for each in values)


def _read_manifest(text: bytes) -> tuple[FunctionKey, dict[str, Any]]:
    """A checksum shows that the bytes are as written, not that their writer was right."""
    try:
        manifest = json.loads(text.decode())
        key = FunctionKey(*itemgetter(*_KEY)(manifest["key"]))
        fields = {name: manifest[name] for name in _MANIFEST}
        fields |= {
            name: make(manifest[name]) for name, make in _OPTIONAL.items() if name in manifest
        }
        is_typed = _is_key(key) and _are_typed(fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedEntryError("the manifest cannot be read") from None
    if not is_typed:
        raise DamagedEntryError("a field of the manifest has the wrong type")
    return key, fields


def _is_key(key: FunctionKey) -> bool:
    problem = key.fields()
    texts = (key.time_source, problem["op"]["kind"], problem["chip"]["name"])
    return (
        all(isinstance(text, str) for text in texts)
        and isinstance(problem["settings"], dict)
        and key.timing in (MEASURED, SIMULATED)
        and _HASH.fullmatch(key.family_hash) is not None
    )


def _are_typed(fields: dict[str, Any]) -> bool:
    if not all(map(isinstance, map(fields.get, _MANIFEST), _MANIFEST.values())):
        return False
    values = [*fields["tiling"].values(), *fields.get("stand_in", {}).values()]
    types = set(map(type, values))
    if fields["config"] or float in types:
        canonical_json([fields["config"], values])  # refuses NaN
    return types <= {int, bool, float, str}
