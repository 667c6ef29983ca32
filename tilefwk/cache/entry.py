"""A tuned result, and the checksummed container in which it is stored and moved."""

import json
import math
import struct
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any

from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.key import FunctionKey, canonical_json
from tilefwk.errors import DamagedEntryError

CONTAINER_VERSION = 1
_MAGIC = b"TFWK"
_PREFIX = struct.Struct("<4sI5I")  # magic, version; lengths of the manifest and the four blobs
_CHECKSUM_BYTES = 16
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

    def to_bytes(self) -> bytes:
        manifest = {"key": vars(self.key)} | {
            name: json_type(getattr(self, name)) for name, json_type in _MANIFEST.items()
        }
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
            raise DamagedEntryError(f"container version {version} needs a newer tilefwk")
        offsets = list(accumulate(lengths, initial=_PREFIX.size))
        if offsets[-1] != len(body):
            raise DamagedEntryError("the container does not match its own lengths")
        manifest, *blobs = (body[start:end] for start, end in pairwise(offsets))
        key, fields = _read_manifest(manifest)
        return cls(key, CacheValue(*blobs), **fields)


def _checksum(body: bytes) -> bytes:
    return blake2b(body, digest_size=_CHECKSUM_BYTES).digest()


def _read_manifest(text: bytes) -> tuple[FunctionKey, dict[str, Any]]:
    try:
        manifest = json.loads(text)
        key = FunctionKey(**manifest["key"])
        fields = {name: manifest[name] for name in _MANIFEST}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedEntryError("the manifest cannot be read") from None
    typed = all(isinstance(fields[name], json_type) for name, json_type in _MANIFEST.items())
    if not typed or not all(isinstance(part, str) for part in vars(key).values()):
        raise DamagedEntryError("a field of the manifest has the wrong type")
    if not all(0 <= fields[name] < math.inf for name in ("time_us", "default_us", "bound_us")):
        raise DamagedEntryError("a stored time is negative or not finite")
    gains = fields["gain_range"]
    are_gains = all(isinstance(gain, float) and 0 < gain < math.inf for gain in gains)
    if len(gains) not in (0, 2) or not are_gains:
        raise DamagedEntryError("the stored range of the gain is not two positive numbers")
    return key, fields
